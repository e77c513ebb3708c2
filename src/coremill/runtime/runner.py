"""Run a manifest's plans, one step at a time."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from coremill.engines.base import Engine, Executable, Observer, State
from coremill.errors import BundleChangedError, CoremillError
from coremill.formats.manifest import Call, Manifest, Port, StateEntry, roles
from coremill.formats.manifest.recipes import (
    window_plan,
)
from coremill.formats.mil import DataType
from coremill.formats.opening import open_bundle
from coremill.formats.tensors import Array
from coremill.runtime.feeders import feed
from coremill.runtime.ladder import LoadedFunctions, resized, take_over
from coremill.runtime.padding import Narrowed, without_padding
from coremill.runtime.step import Step
from coremill.runtime.tables import Tables
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils.snapshot import Snapshot, files_of

UNKNOWN_LOGIT = -1e9  # below any that fp16 holds
_WEIGHT_SUFFIXES = (".bin", ".safetensors")
_CHANGED = "changed after the bundle was opened. Open the bundle again.", BundleChangedError


@dataclass
class HostState:
    """One sequence's KV caches and recurrent states: all that lasts from one step to the next."""

    arrays: dict[str, Array] = field(default_factory=dict)
    states: dict[tuple[StateEntry, ...], State] = field(default_factory=dict)
    functions: object = None  # keeps the functions of its context length loaded


@dataclass(frozen=True)
class Hooks:
    """Callbacks that observe a runner's steps, ops and function calls."""

    on_step: Callable[[str, Step, HostState], None] | None = None  # before a plan runs
    on_op: Observer | None = None
    on_call: Callable[[Call, Mapping[str, Array], Mapping[str, Array]], None] | None = None  # inputs, outputs


@dataclass(frozen=True)
class Outcome:
    """The values of one plan run, by role."""

    values: dict[roles.Role, Array]
    vocabulary: int = 0

    @property
    def logits(self) -> Array | None:
        """The logits as float32 [rows, vocabulary], perhaps with padding rows. None if the plan gives none.

        An argmax head gives only the best of each piece. The rest are `UNKNOWN_LOGIT`, so a greedy choice holds.
        """
        for role, indices in self.values.items():
            if isinstance(role, roles.ArgmaxIndex):
                return self._spread(np.array(role.firsts), indices.reshape(-1).astype(np.int64))
        pieces = {role.first: value for role, value in self.values.items() if isinstance(role, roles.Logits)}
        rows = [pieces[first].reshape(-1, pieces[first].shape[-1]) for first in sorted(pieces)]
        return np.concatenate(rows, axis=1, dtype=np.float32) if rows else None

    def _spread(self, firsts: Array, indices: Array) -> Array:
        sizes = np.diff(firsts, append=self.vocabulary)
        if len(indices) != len(sizes) or ((indices < 0) | (indices >= sizes)).any():
            raise CoremillError(
                f"The head's argmax is {indices.tolist()}, which does not fit pieces of {sizes.tolist()} rows. "
                "Check that the bundle's files belong together."
            )
        logits = np.full((1, self.vocabulary), UNKNOWN_LOGIT, np.float32)
        logits[0, firsts + indices] = self.values[roles.ArgmaxValue()].reshape(-1)
        return logits

    def result(self, key: str) -> Array:
        """Return the output whose role is `Result(key)`."""
        return self.values[roles.Result(key)]


def _in_port_form(values: Array, port: Port) -> Array:
    if (shape := port.shape_holding(values.size)) is None:
        raise CoremillError(f"Port {port.name} is {list(port.shape)}, but its value is {list(values.shape)}.")
    with np.errstate(over="ignore"):  # an overflow is the model's, and is reported with the logits
        return values.reshape(shape).astype(DataType(port.type).numpy, copy=False)


def _append(cache: Array, rows: Array, step: Step) -> None:
    """Write a step's keys or values, without padding, to a KV cache. One that is too short wraps as a ring."""
    slots = cache.shape[-2]
    kept = np.arange(max(0, step.valid - slots), step.valid)
    with np.errstate(over="ignore"):
        cache[..., (step.slot + kept) % slots, :] = rows[..., kept, :]


@dataclass
class _LazyParts:
    """The parts of a bundle that are loaded on first use, under a lock."""

    functions: LoadedFunctions
    tokenizer: Tokenizer | None = None
    narrowed: weakref.WeakKeyDictionary[Executable, dict[int, Narrowed | None]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    lock: threading.RLock = field(default_factory=threading.RLock)


class Runner:
    """An open bundle on an engine. It raises `BundleChangedError` if its files change while it is open."""

    def __init__(self, folder: Path, manifest: Manifest, engine: Engine) -> None:
        self.folder = folder.resolve()
        self.manifest = manifest
        self.engine = engine
        names = [*(each.path for each in manifest.packages), *manifest.table_files]
        files = [file for name in names for file in files_of(self.folder / name)]
        self._weights = Snapshot((file for file in files if file.suffix in _WEIGHT_SUFFIXES), *_CHANGED)
        listed = [name for name in manifest.files if name.endswith(".json") and "/" not in name]
        others = (self.folder / name for name in (manifest.text.tokenizer, *listed) if name)
        watched = [file for file in files if file.name != "Manifest.json"]
        self._files = Snapshot([*watched, *others], *_CHANGED)
        self._is_ladder = bool(manifest.ladder_phases)
        self._hooks = Hooks()
        self._loaded = _LazyParts(LoadedFunctions(manifest))
        with self.reading():
            self.tables = Tables.of_bundle(self.folder, manifest)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Guard a read of the bundle's files. If they changed, that error replaces any other, as its cause."""
        with self._loaded.lock:
            self._files.require_same()
            try:
                yield
            finally:
                self._files.require_same()

    @property
    def tokenizer(self) -> Tokenizer:
        """The bundle's tokenizer, loaded on first use."""
        with self._loaded.lock:
            if self._loaded.tokenizer is None:
                with self.reading():
                    tokenizer = Tokenizer(self.folder, self.manifest)
                self._loaded.tokenizer = tokenizer
            return self._loaded.tokenizer

    def open_route(self, route: str) -> "Runner":
        """Open one of the bundles that this one holds, on the same engine."""
        with self.reading():
            return Runner(*open_bundle(self.folder / route), self.engine)

    def with_hooks(self, hooks: Hooks) -> "Runner":
        """Return a runner that shares this one's loaded functions and tables, and reports to `hooks`."""
        other = copy.copy(self)
        other._hooks = hooks
        return other

    def executable(self, call: Call) -> Executable:
        """Return the function that `call` names, loading it on first use."""

        def load() -> Executable:
            with self.reading():
                return self.engine.load(self.folder / call.package, call.function)

        with self._loaded.lock:
            return self._loaded.functions.get(call, load)

    def substitute(self, call: Call, executable: Executable) -> None:
        """Run a package from outside the bundle in the place of `call`."""
        self._loaded.functions.group(call)[call] = executable

    def _narrowed(self, plan: str, step: Step) -> tuple[Step, dict[Call, Narrowed]]:
        """Leave out most of a decode step's padding, if the engine can and nobody watches its rows."""
        listed, rows = self.manifest.plans[plan], 1 << (step.valid - 1).bit_length()
        if (
            (listed.phase or plan) != "decode"
            or rows >= step.width
            or self._hooks.on_op
            or self._hooks.on_call
        ):
            return step, {}
        found, executables = {}, {call: self.executable(call) for call in listed.calls}
        if not any(executable.rows_cost_time for executable in executables.values()):
            return step, {}
        for call, executable in executables.items():
            with self._loaded.lock:
                known = self._loaded.narrowed.setdefault(executable, {})
                if rows not in known:
                    known[rows] = without_padding(self.manifest.function(call), executable, step.width, rows)
            if (narrowed := known[rows]) is None:
                return step, {}
            found[call] = narrowed
        return Step(step.tokens.cut(0, rows), step.valid, step.slot), found

    def run(self, plan: str, step: Step, state: HostState | None = None) -> Outcome:
        """Run a plan's calls on one step, update the caches in `state`, and return the outputs."""
        state, hooks = state or HostState(), self._hooks
        self._weights.require_not_overwritten()
        if hooks.on_step:
            hooks.on_step(plan, step, state)
        values: dict[roles.Role, Array] = {}
        with self._loaded.lock:  # before loading, so that the previous length's functions are freed first
            state.functions = [self._loaded.functions.group(call) for call in self.manifest.plans[plan].calls]
        step, narrowed = self._narrowed(plan, step)
        for call in self.manifest.plans[plan].calls:
            function, executable = narrowed.get(call) or (self.manifest.function(call), self.executable(call))
            inputs = {port.name: self._input(port, step, state, values) for port in function.inputs}
            if function.states and function.states not in state.states:
                take_over(state.states, function.states, executable.make_state())
            outputs = executable.run(inputs, state.states.get(function.states), hooks.on_op)
            if hooks.on_call:
                hooks.on_call(call, inputs, outputs)
            for port in function.outputs:
                if port.name not in outputs:
                    raise CoremillError(
                        f"{call.package} lacks the manifest's output {port.name}. Convert again."
                    )
                values[port.role] = outputs[port.name]
                if isinstance(port.role, roles.Memory):
                    state.arrays[port.role.key] = outputs[port.name]
        for role, rows in values.items():
            if isinstance(role, roles.NewRows) and role.key in state.arrays:
                _append(state.arrays[role.key], rows, step)
            elif isinstance(role, roles.NewColumns):
                state.arrays[role.key][..., step.slot : step.slot + step.valid] = rows[..., : step.valid]
        return Outcome(values, self.manifest.vocabulary)

    def run_encoder(self, plan: str, given: Mapping[str, Array]) -> dict[str, Array]:
        """Run an encoder, and return the decoder's inputs from it, already cast and shaped for their ports."""
        outcome = self.run(plan, Step.of_inputs(given))
        ports = self.manifest.inputs("decode")
        keyed = {port.role.key: port for port in ports if isinstance(port.role, roles.Given)}
        return {key: _in_port_form(outcome.result(key), port) for key, port in keyed.items()}

    def _input(self, port: Port, step: Step, state: HostState, values: dict[roles.Role, Array]) -> Array:
        if isinstance(port.role, roles.Memory):
            kept = state.arrays.get(port.role.key)
            if kept is not None and self._is_ladder and kept.size != math.prod(port.shape):
                kept = resized(kept, port.shape[-2])
            if kept is None:
                kept = np.zeros(port.shape, DataType(port.type).numpy)
            kept = state.arrays[port.role.key] = _in_port_form(kept, port)
            return kept
        if port.role not in values:
            values[port.role] = feed(port, step, self.tables)
        return _in_port_form(values[port.role], port)


def window_of(rows: Array, start: int, size: int) -> Array:
    """Return `size` rows from `start` on, with zeros for those that are out of range."""
    window = np.zeros((size, *rows.shape[1:]), np.float32)
    inside = rows[max(start, 0) : start + size]
    window[max(-start, 0) :][: len(inside)] = inside
    return window


def run_window(runner: Runner, name: str, size: int, inputs: Mapping[str, Array], result: str) -> Array:
    """Run the plan `name` at window size `size`, and return one result as float32, without its batch axis."""
    plan = window_plan(name, size)
    runner.manifest.plan(plan)  # raises if the bundle lacks it
    return np.asarray(runner.run(plan, Step.of_inputs(inputs)).result(result)[0], np.float32)

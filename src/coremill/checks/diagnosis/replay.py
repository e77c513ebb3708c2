"""Run a host's steps ourselves, and compare what went between the packages."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from coremill.checks.diagnosis.fault import ROUNDING_LIMIT, Fault, wrong_table, wrong_vectors
from coremill.checks.diagnosis.steps import HostCall, HostStep
from coremill.checks.metrics import worst_row_error
from coremill.formats.manifest import Call, Port, roles
from coremill.formats.tensors import Array
from coremill.runtime.runner import Hooks, HostState, Runner
from coremill.runtime.step import Step

Values = dict[tuple[int, str, str], Array]  # by the call's number, "in" or "out", and the port's name

# Ways to lose the state, each as the key under which a host would keep one for its nth step.
_UNSHARED: dict[str, Callable[[int, HostStep], Hashable]] = {
    "prefill and decode each had a state of their own": lambda number, step: step.phase,
    "the cache was not copied to the next length of the ladder": lambda number, step: step.context,
    "each call had a new state": lambda number, step: number,
}


@dataclass(frozen=True)
class _Seen:
    """A value that the host recorded, and that no rule gives without running the model."""

    call: int
    side: str
    port: Port
    values: Array


_VECTORS = roles.Embeddings, roles.ExtraEmbeddings


def _seen(step: HostStep) -> Iterator[_Seen]:
    computed = (roles.Link, roles.Memory, roles.NewRows, roles.TableRows, roles.Given, *_VECTORS)
    for call in (*step.calls, *step.head):
        yield from (
            _Seen(call.number, "in", p, v) for p, v in call.inputs.items() if isinstance(p.role, computed)
        )
        yield from (_Seen(call.number, "out", p, v) for p, v in call.outputs.items())


def _piece_held(seen: _Seen, ours: Values, valid: int) -> str | None:
    """Return the name of the output of ours that `seen` holds, or None."""
    for (_, side, name), piece in ours.items():
        if side == "out" and piece.shape[:-1] == seen.values.shape[:-1]:
            size = min(piece.shape[-1], seen.values.shape[-1])
            if worst_row_error(seen.values[..., :valid, :size], piece[..., :valid, :size]) < ROUNDING_LIMIT:
                return name
    return None


def joined_logits(
    step: HostStep, values: Callable[[HostCall, Port], Array | None], valid: int
) -> Array | None:
    """Join the pieces of the logits after the step's last real token. None unless every piece is there."""
    pieces = {
        port.role.first: values(call, port)
        for call in (*step.calls, *step.head)
        for port in call.function.outputs
        if isinstance(port.role, roles.Logits)
    }
    rows = [
        piece.reshape(-1, piece.shape[-1])[:valid][-1]
        for _, piece in sorted(pieces.items())
        if piece is not None
    ]
    return np.concatenate(rows) if rows and len(rows) == len(pieces) else None


class Replay:
    """Runs a host's steps on our own engine, and compares the values that it recorded."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._memory = HostState()
        self._history: list[tuple[HostStep, Step]] = []
        outputs = runner.manifest.outputs("decode")
        self._by_slot = {port.role.key for port in outputs if isinstance(port.role, roles.NewRows)}

    def follow(self, host: HostStep, step: Step) -> Array | None:
        """Run one step and raise a `Fault` if the host's values differ. Return our logits, if it asked for any."""
        if not step.slot and self._history:  # starting again, as after a warm-up
            self._memory = HostState()
            self._history = []
        ours = self._run(host, step, self._memory)
        for seen in _seen(host):
            if (error := self._departure(seen, ours, step)) > ROUNDING_LIMIT:
                raise self._explain(seen, error, ours, host, step)
        kept = [HostCall(c.number, c.call, c.function, {}, {}) for c in (*host.calls, *host.head)]
        count = len(host.calls)
        self._history.append((replace(host, calls=kept[:count], head=kept[count:]), step))
        return self._logits(host, step, ours)

    def unshared(self, fits: Callable[[Array], bool]) -> Fault | None:
        """Return a fault if losing the state in a known way gives logits that `fits` accepts, for the last step."""
        *earlier, (host, step) = self._history
        for way, values in self._without_sharing(earlier, host, step):
            if (logits := self._logits(host, step, values)) is not None and fits(logits):
                return self._not_shared(way, host)
        return None

    @staticmethod
    def _logits(host: HostStep, step: Step, values: Values) -> Array | None:
        return joined_logits(host, lambda call, port: values[call.number, "out", port.name], step.valid)

    def _run(self, host: HostStep, step: Step, memory: HostState) -> Values:
        values: Values = {}
        numbers = {call.call: call.number for call in (*host.calls, *host.head)}

        def keep(call: Call, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
            for side, arrays in (("in", inputs), ("out", outputs)) if call in numbers else ():
                # Copies, as the step's new rows are then written into its caches.
                values.update({(numbers[call], side, name): array.copy() for name, array in arrays.items()})

        outcome = self._runner.with_hooks(Hooks(on_call=keep)).run(host.plan, step, memory)
        for call in host.head if host.phase != "decode" else ():
            (port,) = call.function.inputs
            rows = outcome.values[port.role]
            inputs = {port.name: rows if port.shape_holding(rows.size) else rows[..., [step.valid - 1], :]}
            keep(call.call, inputs, self._runner.executable(call.call).run(inputs))
        return values

    def _departure(self, seen: _Seen, values: Values, step: Step) -> float:
        role, ours = seen.port.role, values[seen.call, seen.side, seen.port.name]
        if ours.size != seen.values.size:
            return np.inf
        theirs, ours = seen.values, ours.reshape(seen.values.shape)
        is_recurrent = isinstance(role, roles.Memory) and role.key not in self._by_slot
        if isinstance(role, roles.Given) or is_recurrent:
            return worst_row_error(theirs.reshape(-1), ours.reshape(-1))
        real = step.valid
        if isinstance(role, roles.Memory):  # the mask hides the slots from this step's on
            real = step.slot if seen.side == "in" else step.slot + step.valid
        return worst_row_error(theirs[..., :real, :], ours[..., :real, :])

    def _without_sharing(
        self, earlier: list[tuple[HostStep, Step]], host: HostStep, step: Step
    ) -> Iterator[tuple[str, Values]]:
        for way, key in _UNSHARED.items():
            if len({key(number, pair[0]) for number, pair in enumerate([*earlier, (host, step)])}) == 1:
                continue
            memories: dict[Hashable, HostState] = {}
            for number, pair in enumerate([*earlier, (host, step)]):
                values = self._run(*pair, memories.setdefault(key(number, pair[0]), HostState()))
            yield way, values

    @staticmethod
    def _not_shared(way: str, host: HostStep) -> Fault:
        first = next((call for call in host.calls if call.function.states), host.calls[0])
        message = f"The state is not shared: the results are those that come if {way}. Make one, and pass it to all."
        return Fault("state_not_shared", first.number, message)

    def _explain(self, seen: _Seen, error: float, ours: Values, host: HostStep, step: Step) -> Fault:
        name, role = seen.port.name, seen.port.role
        if isinstance(role, roles.Memory) and seen.side == "in":
            if not step.slot:
                message = f"The state was not reset: {name} must start as zeros."
                return Fault("state_not_reset", seen.call, message, name)
            message = f"The state is not shared between steps: {name} is not what the earlier steps left."
            return Fault("state_not_shared", seen.call, message, name)
        if isinstance(role, roles.Logits) and (other := _piece_held(seen, ours, step.valid)):
            message = f"The logits pieces are out of order: {name} holds {other}. Order them by number."
            return Fault("logits_order", seen.call, message, name)
        if isinstance(role, _VECTORS) and step.tokens.vectors:
            return wrong_vectors(seen.call, name)
        if isinstance(role, roles.TableRows):
            return wrong_table(self._runner.manifest.tables[role.table], seen.call, name)
        for way, values in self._without_sharing(self._history, host, step):
            if self._departure(seen, values, step) < min(ROUNDING_LIMIT, error / 2):
                return self._not_shared(way, host)
        amount = f"by {error:.0%}" if np.isfinite(error) else "and is not finite or has another size"
        if seen.side == "in":
            message = f"The input {name} differs from ours {amount}. It must be passed on unchanged from its source."
            return Fault("input", seen.call, message, name)
        stateful = any(call.function.states for call in host.calls if call.number == seen.call)
        if stateful and not step.slot:
            hint = "a state that was not reset, "
        else:
            hint = "a state that something else wrote to, " * stateful
        message = (
            f"The inputs are right, but the output {name} differs from ours {amount}. Look for {hint}other weights, "
            "an array read without its strides or as another type, or a fault of the compute unit."
        )
        return Fault("output", seen.call, message, name)

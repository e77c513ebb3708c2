"""Work out a manifest's packages and plans from the ports that ANEMLL's packages declare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from coremill.errors import warn
from coremill.formats.anemll.meta import META_NAME, Meta
from coremill.formats.contracts import DeclaredFunction, hidden_states, index_inputs, update_mask
from coremill.formats.coreml.reader import read_program
from coremill.formats.manifest import Call, FunctionEntry, PackageEntry, Plan, Port, roles
from coremill.formats.mil.views import argument

# `prefill_rotate` is never called. Its sliding layers take the first columns of the causal mask, which are all
# open by then, so each token of a block would see the ones after it.
_INFER, _ROTATE, _PREFILL = "infer", "infer_rotate", "prefill"
_RING = "kv_cache_local"  # ends the name of the sliding layers' state
_ARGMAX = {"argmax_idx", "argmax_val"}

_Functions = dict[str, tuple[str, DeclaredFunction]]  # by ANEMLL's name for each, with its package


@dataclass(frozen=True)
class Contract:
    """The packages, plans and sizes that an ANEMLL bundle's ports declare. `context` is the part of `slots` in use."""

    packages: tuple[PackageEntry, ...]
    plans: dict[str, Plan]
    slots: int
    context: int
    vocabulary: int


def _open(folder: Path, package: str) -> _Functions:
    """Read a package's functions. The default one stands for `infer`, unless it has another of those names."""
    program = read_program(folder / package, needs_weights=False)
    known = (_INFER, _ROTATE, _PREFILL)
    names = {_INFER: program.default_function} | {name: name for name in known if name in program.functions}
    return {
        key: (package, DeclaredFunction(folder / package, program.functions[name]))
        for key, name in names.items()
    }


def _embeddings(declared: DeclaredFunction, batches: Sequence[int], width: int) -> FunctionEntry:
    declared.require_inputs(["input_ids"])
    ids = declared.port(declared.function.inputs[0], roles.TokenIds(), *((1, n) for n in batches))
    rows = declared.port(
        declared.only_output("hidden_states"), roles.HIDDEN_STATE, *((1, n, width) for n in batches)
    )
    return declared.entry([ids], [rows])


def _piece_sizes(declared: DeclaredFunction, meta: Meta, count: int) -> Sequence[int]:
    """Return the rows of each piece of an argmax head: from its ops if each piece has one, or else as stated."""
    reduced = [argument(op) for op in declared.function.operations if op.type == "reduce_argmax"]
    if len(reduced) == count and all(each and each.type.is_static for each in reduced):
        return [each.type.size for each in reduced if each]
    if len(meta.head_sizes) == count:
        return meta.head_sizes
    if meta.vocabulary and meta.vocabulary >= count:
        return [meta.vocabulary // count + (piece < meta.vocabulary % count) for piece in range(count)]
    raise declared.refusal(
        f"has an argmax of {count} pieces, for which {META_NAME} has no lm_head_chunk_sizes"
    )


def _head_outputs(declared: DeclaredFunction, meta: Meta) -> tuple[list[Port], int]:
    """Return the ports of the logits or of their argmax, and the size of the vocabulary."""
    outputs = {each.name: each for each in declared.function.outputs if each.type.is_static}
    if outputs.keys() != _ARGMAX:
        pieces = declared.logits()
        return pieces, sum(math.prod(port.shape) for port in pieces)
    shape = outputs["argmax_idx"].type.static_shape
    *firsts, vocabulary = accumulate(_piece_sizes(declared, meta, math.prod(shape)), initial=0)
    indices = declared.port(outputs["argmax_idx"], roles.ArgmaxIndex(tuple(firsts)), shape)
    return [indices, declared.port(outputs["argmax_val"], roles.ArgmaxValue(), shape)], vocabulary


def _layer_inputs(declared: DeclaredFunction, first: Port, keys: int) -> tuple[Port, ...]:
    tokens = first.shape[1]
    inputs = declared.inputs([first, *index_inputs(tokens, keys)], [update_mask(tokens, keys)])
    if not declared.function.states:
        raise declared.refusal("declares no state for its keys and values")
    return inputs


def _placeholders(declared: DeclaredFunction, usual: tuple[int, ...]) -> list[Port]:
    """Return the outputs of the function that ends a prefill step, which mean nothing."""
    return [
        declared.port(each, roles.Unused(), each.type.static_shape if each.type.is_static else usual)
        for each in declared.function.outputs
    ]


def _window(chunks: Sequence[_Functions]) -> int | None:
    """Return the slots of the sliding layers' own cache, if they have one."""
    states = (state for chunk in chunks for state in chunk[_INFER][1].function.states)
    return next((state.type.static_shape[-2] for state in states if state.name.endswith(_RING)), None)


def _slots(chunks: Sequence[_Functions], keys: int) -> int:
    """Return the tokens that the caches hold. A mask is wider if the window is."""
    states = (state for chunk in chunks for state in chunk[_INFER][1].function.states)
    shapes = (state.type.static_shape for state in states if not state.name.endswith(_RING))
    return min([keys, *(shape[-2] for shape in shapes if len(shape) > 1)])


class _Reader:
    """Checks the functions that a step calls, and collects their entries by package."""

    def __init__(self, folder: Path, meta: Meta, models: Sequence[str], rotating: Sequence[str]) -> None:
        self._meta = meta
        opened = [_open(folder, name) for name in models]
        self.is_monolithic = not meta.head
        self.chunks = opened if self.is_monolithic else opened[1:-1]
        self._embeddings, self._head = opened[0][_INFER], opened[-1][_INFER]
        for chunk, name in zip(self.chunks, rotating, strict=False):
            second = _open(folder, name)
            if _ROTATE not in second:
                raise second[_INFER][1].refusal(f"has no {_ROTATE!r} beside it")
            chunk[_ROTATE] = second[_ROTATE]
        first = self.chunks[0][_INFER][1]
        self.keys = first.shape("causal_mask")[-1]
        self._width = 1 if self.is_monolithic else first.shape("hidden_states")[-1]
        head_outputs, self.vocabulary = _head_outputs(self._head[1], meta)
        self.gives_argmax = isinstance(head_outputs[0].role, roles.ArgmaxIndex)
        self.entries: dict[str, dict[str, FunctionEntry]] = {name: {} for name in (*models, *rotating)}

    def has(self, name: str) -> bool:
        """Return whether every chunk has the function `name`."""
        return all(name in chunk for chunk in self.chunks)

    def _call(self, package: str, entry: FunctionEntry) -> Call:
        self.entries[package][entry.name] = entry
        return Call(package, entry.name)

    def _layers(self, chunk: _Functions, name: str, tokens: int) -> Call:
        package, declared = chunk[name]
        hidden = hidden_states(tokens, self._width)
        ids = Port("input_ids", "int32", (1, tokens), roles.TokenIds())
        inputs = _layer_inputs(declared, ids if self.is_monolithic else hidden, self.keys)
        if name == _PREFILL and chunk is self.chunks[-1]:
            outputs = _placeholders(declared, hidden.shape)
        elif self.is_monolithic:
            outputs, _ = _head_outputs(declared, self._meta)
        else:
            outputs = [declared.port(declared.only_output("output_hidden_states"), hidden.role, hidden.shape)]
        entry, infer = declared.entry(inputs, outputs), chunk[_INFER][1]
        if entry.states != infer.entry((), ()).states:
            raise declared.refusal(f"declares other states than {infer.function.name!r}")
        return self._call(package, entry)

    def calls(self, name: str, tokens: int, batches: Sequence[int]) -> tuple[Call, ...]:
        """Return the calls of a step of `tokens` through the function `name`. `batches` are the widths of all steps."""
        calls = [self._layers(chunk, name, tokens) for chunk in self.chunks]
        if not self.is_monolithic:
            package, declared = self._embeddings
            calls.insert(0, self._call(package, _embeddings(declared, batches, self._width)))
        if not (self.is_monolithic or name == _PREFILL):
            package, declared = self._head
            inputs = declared.inputs([hidden_states(1, self._width)])
            calls.append(self._call(package, declared.entry(inputs, _head_outputs(declared, self._meta)[0])))
        return tuple(calls)


def read_contract(folder: Path, meta: Meta, models: Sequence[str], rotating: Sequence[str]) -> Contract:
    """Check the packages against ANEMLL's contract. `models` and `rotating` are the files for those of `meta`."""
    reader = _Reader(folder, meta, models, rotating)
    slots, ring = _slots(reader.chunks, reader.keys), _window(reader.chunks)
    window = min(ring or meta.window or slots, slots)
    rotates = window < slots and ring is not None and reader.has(_ROTATE)
    if window < slots and not rotates:
        warn(
            f"The model has a sliding_window of {window}, but its packages cannot slide it. "
            f"So the context is {window} tokens, and not {slots}."
        )
    # The forms that came with 0.3.5 follow its hosts: full blocks, and none unless meta.yaml vouches for them.
    is_new_form = reader.is_monolithic or reader.gives_argmax or ring is not None
    batch = None
    if reader.has(_PREFILL) and (meta.places_blocks or not is_new_form):
        batch = reader.chunks[0][_PREFILL][1].shape("position_ids")[0]
    batches = sorted({1, batch or 1})

    filling = reader.calls(_INFER, 1, batches)
    plans = {"decode": Plan(1, filling)}
    if rotates:
        plans = {
            "decode": Plan(1, reader.calls(_ROTATE, 1, batches)),
            f"decode_{window}": Plan(1, filling, context=window, phase="decode"),
        }
    if batch:
        calls = reader.calls(_PREFILL, batch, batches)
        plans["prefill"] = Plan(batch, calls, context=window, full_blocks=is_new_form)
    packages = tuple(
        PackageEntry(name, tuple(each.values())) for name, each in reader.entries.items() if each
    )
    return Contract(packages, plans, slots, slots if rotates else window, reader.vocabulary)

"""KV caches. Attention hands over new keys and values, and never asks which kind it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from coremill.builder.graph import Tensor, concat
from coremill.builder.graph.state import StateVariable
from coremill.builder.layers.context import KVSpec, KVWindow
from coremill.builder.layers.decoder import Decoder
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.ports import Ports
from coremill.errors import UnsupportedError
from coremill.formats.manifest.roles import MaskSpan, Memory, NewRows, WriteIndex, WriteMask
from coremill.formats.mil import DataType


class Cache(Protocol):
    """The interface of every kind of KV cache."""

    @property
    def span(self) -> MaskSpan:
        """Which keys `update` returns."""

    def update(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take the new keys and values, and return those to attend over."""


class NoCache:
    """No cache: the tokens of one call see only each other."""

    span: MaskSpan = "block"

    def update(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new keys and values alone."""
        return keys, values


class ExportOnlyCache:
    """The tokens of one call see only each other, and their keys and values are kept for the layout to output."""

    span: MaskSpan = "block"

    def __init__(self) -> None:
        self.rows: dict[KVSpec, tuple[Tensor, Tensor]] = {}

    def update(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Keep the new keys and values, and return them alone."""
        self.rows[spec] = keys, values
        return keys, values


def row_keys(spec: KVSpec) -> tuple[str, str]:
    """Return the role keys of a layer's keys and values."""
    return f"keys_{spec.layer}", f"values_{spec.layer}"


def export_rows(ports: Ports, spec: KVSpec, keys: Tensor, values: Tensor) -> None:
    """Output a layer's new keys and values, unless they already are ports (G11: no two ports share a tensor)."""
    for key, rows in zip(row_keys(spec), (keys, values), strict=True):
        if NewRows(key) not in ports.inputs.keys() | ports.outputs.keys():
            ports.output(f"new_{key}", NewRows(key), rows)


def import_rows(ports: Ports, spec: KVSpec) -> tuple[Tensor, Tensor]:
    """Declare inputs for the new keys and values of a layer in an earlier chunk."""
    shape = (1, spec.num_kv_heads, ports.tokens, spec.head_dim)
    keys, values = (ports.input(f"new_{key}", NewRows(key), shape) for key in row_keys(spec))
    return keys, values


def after_history(
    ports: Ports, spec: KVSpec, context: int, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the keys and values that the host sends, followed by the new ones."""
    shape = (1, spec.num_kv_heads, context, spec.head_dim)
    past_keys, past_values = (ports.input(f"past_{k}", Memory(k), shape) for k in row_keys(spec))
    # N11: one softmax over the history and the new block; split in two, it leaves the Neural Engine.
    return concat([past_keys, keys], 2), concat([past_values, values], 2)


class ReadOnlyCache:
    """The cache is a read-only input. The function returns the new rows, and the host stores them.

    A cache in `rings` is a ring buffer of that many rows.
    """

    span: MaskSpan = "cache+block"

    def __init__(self, ports: Ports, context: int, rings: Mapping[KVSpec, int] | None = None) -> None:
        self._ports = ports
        self._context = context
        self._rings = rings or {}

    def update(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Output the new keys and values, and return them after the host's."""
        export_rows(self._ports, spec, keys, values)
        return after_history(self._ports, spec, self._rings.get(spec, self._context), keys, values)


def sliding_caches(decoder: Decoder) -> dict[KVSpec, int]:
    """Return the window of each cache that needs only that many rows.

    Layers with the same window share a mask, so all of their caches qualify or none.
    """
    uses = decoder.needs(KVWindow)
    mixed = {use.window for use in uses if sum(other.spec == use.spec for other in uses) > 1}
    return {use.spec: use.window for use in uses if use.window and use.window not in mixed}


_STATE_ALIGNMENT = 32  # S2: a state's last axis must be a multiple of this


@dataclass(frozen=True)
class StateRows:
    """The rows that hold one layer in a state of shape (rows, num_kv_heads, context, head_dim)."""

    state: StateVariable
    key_row: int
    value_row: int


def stack(state: StateVariable, specs: Sequence[KVSpec]) -> dict[KVSpec, StateRows]:
    """Assign the rows of a state to layers: all keys, then all values."""
    return {spec: StateRows(state, row, len(specs) + row) for row, spec in enumerate(specs)}


def one_padded_state(
    ports: Ports, name: str, specs: Sequence[KVSpec], context: int
) -> dict[KVSpec, StateRows]:
    """Declare one state for all layers, padded to the largest of them. One state is safest (S3, S4)."""
    if not specs:
        return {}
    heads = max(m.num_kv_heads for m in specs)
    width = max(m.head_dim for m in specs)
    shape = (2 * len(specs), heads, context, width + -width % _STATE_ALIGNMENT)
    return stack(ports.state(name, shape), specs)


class SlicedStateCache:
    """The cache is a Core ML state that `slice_update` writes at an index."""

    span: MaskSpan = "cache"

    def __init__(self, ports: Ports, rows: Mapping[KVSpec, StateRows]) -> None:
        self._ports = ports
        self._rows = rows

    def update(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write the new keys and values at the write index, and return the layer's whole cache."""
        where, graph = self._rows[spec], self._ports.graph
        slot = self._ports.input("write_index", WriteIndex(), (1,), DataType.INT32)
        for row, new in ((where.key_row, keys), (where.value_row, values)):
            where.state.write_rows(new.pad(3, where.state.shape[3]), row, slot)

        def layer(row: int) -> Tensor:
            stored = where.state.value.slice(0, row, row + 1)
            stored = stored.slice(1, 0, spec.num_kv_heads).slice(3, 0, spec.head_dim)
            return graph.forms.from_state(stored).cast(graph.dtype)

        return layer(where.key_row), layer(where.value_row)


class BlendedStateCache:
    """The cache is Core ML states that a one-hot mask writes, so that the graph indexes nothing.

    For one token a call. Each layer has a state for keys and one for values: (1, num_kv_heads, context, head_dim).
    """

    span: MaskSpan = "cache"

    def __init__(
        self, ports: Ports, context: int, states: Mapping[KVSpec, tuple[StateVariable, StateVariable]]
    ) -> None:
        self._states = states
        self._written = ports.input("update_mask", WriteMask(), (1, 1, context, 1))
        self._kept = -self._written + 1

    def _blend(self, state: StateVariable, row: Tensor) -> Tensor:
        # Each slot is times exactly 0 or 1. Adding new - old instead would round.
        state.write(state.value.cast(row.dtype) * self._kept + row * self._written)
        return state.value.cast(row.dtype)

    def update(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Blend the new keys and values into the states, and return the layer's whole cache."""
        key_state, value_state = self._states[spec]
        return self._blend(key_state, keys), self._blend(value_state, values)


STATE_NAME = "model_model_kv_cache_0"


def whole_model_cache(bundle: BundleBuilder, ports: Ports, layout: str) -> SlicedStateCache:
    """Declare one state of [2 * layers, heads, context, head_dim], with all layers' keys and then their values."""
    decoder = bundle.decoder
    specs = decoder.needs(KVSpec)
    if len(specs) != len(decoder.blocks) or len({(m.num_kv_heads, m.head_dim) for m in specs}) != 1:
        raise UnsupportedError(
            f"The {layout} layout needs every layer to keep its own keys and values, all of one shape, "
            f'and the layers of {bundle.source.model} do not. Use `layout="native"`.'
        )
    shape = (2 * len(specs), specs[0].num_kv_heads, bundle.context, specs[0].head_dim)
    return SlicedStateCache(ports, stack(ports.state(STATE_NAME, shape), specs))

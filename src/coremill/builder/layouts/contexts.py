"""The surroundings of the blocks in one function: whatever they ask for becomes a port."""

from collections.abc import Collection, Mapping
from types import MappingProxyType

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import EncoderKV, KVSpec, RecurrentState, Table
from coremill.builder.layers.linear import to_channels
from coremill.builder.layers.rotary import Rotary
from coremill.builder.layouts.bundle import POSITION_TABLES, TOKEN_TABLES, BundleBuilder
from coremill.builder.layouts.caches import Cache, export_rows, import_rows
from coremill.builder.layouts.ports import Ports
from coremill.errors import OptionError
from coremill.formats.manifest import roles
from coremill.formats.manifest.recipes import ALIGNMENT, ENCODED
from coremill.formats.mil import DataType
from coremill.formats.tensors import LazyTensor


def encoder_keys(source: EncoderKV) -> tuple[str, str]:
    """Return the role keys of a layer's cross-attention keys and values."""
    return f"encoder_keys_{source.layer}", f"encoder_values_{source.layer}"


def check_positions(table: Table, context: int) -> None:
    """Refuse a context that is longer than a table of learned positions."""
    if context > (learned := table.rows.shape[0]):
        raise OptionError(
            f"`context` is {context}, but this model has learned only {learned} positions.", "context"
        )


class PortContext:
    """A `LayerContext` of ports. `wanted_later` names the KV caches that a later chunk attends over."""

    # The slots of the KV caches under each window's mask, where they are not as many as the context.
    slots: Mapping[int | None, int] = MappingProxyType({})

    def __init__(
        self, bundle: BundleBuilder, ports: Ports, cache: Cache, wanted_later: Collection[KVSpec] = ()
    ) -> None:
        self.bundle = bundle
        self.ports = ports
        self.cache = cache
        self._wanted_later = wanted_later
        self._attended: dict[KVSpec, tuple[Tensor, Tensor]] = {}
        self._rows: dict[str, Tensor] = {}

    def _table_input(self, table: Table, role: roles.Role, file: str = TOKEN_TABLES) -> Tensor:
        if table.name not in self._rows:
            self.bundle.add_table(table, file)
            shape = (1, self.ports.tokens, table.rows.shape[1])
            self._rows[table.name] = to_channels(self.ports.input(table.name, role, shape))
        return self._rows[table.name]

    def embeddings(self) -> Tensor:
        """Declare the input for the input embeddings."""
        return self._table_input(self.bundle.decoder.embedding, roles.Embeddings())

    def extra_embeddings(self, index: int) -> Tensor:
        """Declare the input for a further vector of each token."""
        shape = (1, self.ports.tokens, self.bundle.decoder.hidden_size)
        return to_channels(self.ports.input(f"extra_embeddings_{index}", roles.ExtraEmbeddings(index), shape))

    def rows(self, table: Table) -> Tensor:
        """Declare the input for each token's row of `table`."""
        return self._table_input(table, roles.TableRows(table.name))

    def position_rows(self, table: Table) -> Tensor:
        """Declare the input for each position's row of `table`."""
        check_positions(table, self.bundle.context)
        return self._table_input(table, roles.RotaryRows(table.name), POSITION_TABLES)

    def encoder_kv(self, source: EncoderKV) -> tuple[Tensor, Tensor]:
        """Declare inputs for the cross-attention keys and values, which the encoder makes once for each window."""
        shape = (1, source.k.weight.shape[0] // source.head_dim, source.vectors, source.head_dim)
        keys, values = (self.ports.input(key, roles.Given(key), shape) for key in encoder_keys(source))
        return keys, values

    def show_alignment(self, source: EncoderKV, weights: Tensor) -> None:
        """Output a layer's alignment weights as a result."""
        key = f"{ALIGNMENT}_{source.layer}"
        self.ports.output(key, roles.Result(key), weights)

    def rotary(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Declare the inputs for RoPE's cosines and sines."""
        shape = (1, 1, self.ports.tokens, rotary.dim)
        cos, sin = (
            self.ports.input(table, roles.RotaryRows(table, rotary.axes * 2), shape)
            for table in self.bundle.rotary_tables(rotary)
        )
        return cos, sin

    def mask(self, window: int | None) -> Tensor:
        """Declare the input for the attention mask of layers with this window."""
        context = self.bundle.context
        tokens = self.ports.tokens
        span = self.cache.span
        if window is not None and window >= context:
            window = None
        if self.bundle.decoder.bidirectional:
            span = "both_ways"
        history = self.slots.get(window, self.slots.get(None, context))
        keys = {"cache": history, "cache+block": history + tokens}.get(span, tokens)
        name = "mask" if window is None else f"mask_window_{window}"
        return self.ports.input(name, roles.Mask(span, window), (1, 1, tokens, keys))

    def valid(self) -> Tensor | None:
        """Declare the input that marks real tokens. A call for one token has none."""
        tokens = self.ports.tokens
        return None if tokens == 1 else self.ports.input("valid", roles.Valid(), (1, 1, 1, tokens))

    def update_cache(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Update the KV cache, and output the new rows too if a later chunk needs them."""
        if spec in self._wanted_later:  # S8: the new rows cross to the next chunk, never a slice of a state
            export_rows(self.ports, spec, keys, values)
        self._attended[spec] = self.cache.update(spec, keys, values)
        return self._attended[spec]

    def shared_kv(self, spec: KVSpec) -> tuple[Tensor, Tensor]:
        """Return an earlier layer's keys and values, through inputs if it is in an earlier chunk."""
        return self._attended.get(spec) or self.update_cache(spec, *import_rows(self.ports, spec))

    def read_recurrent(self, spec: RecurrentState) -> Tensor:
        """Declare the input for a recurrent state, which the host keeps."""
        key = f"{spec.kind}_{spec.layer}"
        return self.ports.input(key, roles.Memory(key), spec.shape)

    def write_recurrent(self, spec: RecurrentState, value: Tensor) -> None:
        """Output a recurrent state for the host to keep."""
        key = f"{spec.kind}_{spec.layer}"
        if spec.scale != 1:
            self.bundle.settings.memory_scales[key] = spec.scale
        self.ports.output(f"new_{key}", roles.Memory(key), value.reshape(*spec.shape))


class ProjectingContext(PortContext):
    """A context that takes the encoder's output, and projects the keys and values from it in every call."""

    def encoder_kv(self, source: EncoderKV) -> tuple[Tensor, Tensor]:
        """Declare the input for the encoder's output, and project it."""
        shape = (1, source.k.weight.shape[1], 1, source.vectors)
        return source.of(self.ports.input(ENCODED, roles.Given(ENCODED), shape))


class IndexedContext(PortContext):
    """A context that takes position ids, and gathers RoPE's rows from constant tables in the graph."""

    def __init__(
        self, bundle: BundleBuilder, ports: Ports, cache: Cache, wanted_later: Collection[KVSpec] = ()
    ) -> None:
        super().__init__(bundle, ports, cache, wanted_later)
        self._angles: dict[Rotary, tuple[Tensor, Tensor]] = {}

    def positions(self) -> Tensor:
        """Declare the input for the position ids, int32 [T]."""
        return self.ports.input("position_ids", roles.Positions(), (self.ports.tokens,), DataType.INT32)

    def slot(self) -> Tensor:
        """Declare the input for the first token's cache slot, int32 [1]."""
        return self.ports.input("current_pos", roles.WriteIndex(), (1,), DataType.INT32)

    def angle_tables(self, rotary: Rotary, *shape: int) -> list[Tensor]:
        """Return RoPE's cosine and sine tables as constants of `shape`."""
        tables = zip(("cosines", "sines"), rotary.tables(self.bundle.context), strict=True)
        return [
            self.ports.graph.weight(LazyTensor.of(f"{name} of {rotary}", t), *shape) for name, t in tables
        ]

    def gather_angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Gather the cosines and sines at the position ids."""
        tables = self.angle_tables(rotary, self.bundle.context, rotary.dim)
        cos, sin = (table.gather(self.positions()).reshape(1, 1, self.ports.tokens, -1) for table in tables)
        return cos, sin

    def rotary(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines, gathered once for all layers."""
        if rotary not in self._angles:
            self._angles[rotary] = self.gather_angles(rotary)
        return self._angles[rotary]

"""What a block can ask of its surroundings. A block knows no port name, context length or cache style."""

from dataclasses import dataclass
from typing import Protocol

from coremill.builder.graph import Tensor
from coremill.builder.graph.forms import split_heads
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.rotary import Rotary
from coremill.formats.tensors import LazyTensor, Shape


@dataclass(frozen=True)
class Table:
    """A matrix that stays on the host, which sends its rows times `scale`."""

    name: str
    rows: LazyTensor
    scale: float = 1.0


@dataclass(frozen=True)
class KVSpec:
    """The keys and values that `layer` makes, in the KV cache, each (1, num_kv_heads, tokens, head_dim)."""

    layer: int
    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class RecurrentState:
    """A tensor that passes from one step to the next, starting at zero."""

    kind: str
    layer: int
    shape: Shape
    scale: float = 1.0  # it holds the model's values times this, to keep them in fp16's range


@dataclass(frozen=True, eq=False)
class EncoderKV:
    """The keys and values that `layer` makes of an encoder's `vectors`, each (1, heads, vectors, head_dim)."""

    layer: int
    k: Linear
    v: Linear
    head_dim: int
    vectors: int

    def of(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Project the encoder's output to this layer's keys and values."""
        keys = split_heads(self.k(encoded), self.head_dim).unscaled()
        return keys, split_heads(self.v(encoded), self.head_dim).unscaled()


@dataclass(frozen=True)
class KVWindow:
    """A layer attends over the last `window` keys of `spec`, or over all."""

    spec: KVSpec
    window: int | None


Need = KVSpec | KVWindow | RecurrentState | Rotary | EncoderKV


class LayerContext(Protocol):
    """The inputs and caches that a block can ask for. The layout decides where they come from."""

    def embeddings(self) -> Tensor:
        """Return the input embeddings."""

    def extra_embeddings(self, index: int) -> Tensor:
        """Return the vector that a task gives each token as its `index`-th beside its embedding, from 1, or zeros."""

    def rows(self, table: Table) -> Tensor:
        """Return each token's row of `table`, as (1, width, 1, T)."""

    def position_rows(self, table: Table) -> Tensor:
        """Return each position's row of `table`, as (1, width, 1, T)."""

    def encoder_kv(self, source: EncoderKV) -> tuple[Tensor, Tensor]:
        """Return the cross-attention keys and values of the encoder's output."""

    def show_alignment(self, source: EncoderKV, weights: Tensor) -> None:
        """Output the alignment heads' cross-attention weights, (1, heads, T, vectors), times `WEIGHT_SUM`."""

    def rotary(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines, each (1, 1, T, rotary width)."""

    def mask(self, window: int | None) -> Tensor:
        """Return the additive attention mask, (1, 1, T, keys), for the keys that `update_cache` returns."""

    def valid(self) -> Tensor | None:
        """Return (1, 1, 1, T) with 1 for real tokens and 0 for the padding after them, or None if none can be
        padding.
        """

    def update_cache(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new keys and values to the KV cache, and return those to attend over."""

    def shared_kv(self, spec: KVSpec) -> tuple[Tensor, Tensor]:
        """Return the keys and values that an earlier layer attended over."""

    def read_recurrent(self, spec: RecurrentState) -> Tensor:
        """Return the recurrent state that the previous step left."""

    def write_recurrent(self, spec: RecurrentState, value: Tensor) -> None:
        """Leave a recurrent state for the next step."""

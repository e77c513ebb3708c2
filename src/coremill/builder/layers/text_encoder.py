"""Encoder blocks as the layers of a stack that takes tokens."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext, Need
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderBlock
from coremill.formats.tensors import LazyTensor


@dataclass(frozen=True)
class TextEncoderLayer:
    block: EncoderBlock

    @property
    def needs(self) -> tuple[Need, ...]:
        return ()

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        return self.block(x, ctx.mask(None), None)


@dataclass(frozen=True)
class FirstTextEncoderLayer(TextEncoderLayer):
    """Its input first gets each position's row, and a norm. A pass starts at 0, so the rows are constants."""

    positions: LazyTensor  # [positions, width]
    norm: Layer

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        _, width, _, tokens = x.shape
        rows = self.positions.rows(0, tokens)
        channels = LazyTensor(
            f"{rows.name}.T", (width, tokens), lambda start, stop: rows.read().T[start:stop]
        )
        return super().__call__(self.norm(x + x.graph.weight(channels, *x.shape)), ctx)

"""Read Qwen3-VL: Qwen3 with M-RoPE, and Qwen3.5's tower, which also adds to the first layers' outputs (deepstack)."""

from dataclasses import dataclass, replace

from coremill.builder.checkpoint import Checkpoint
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import LayerContext
from coremill.builder.layers.decoder import PreNormBlock
from coremill.builder.layers.network import Network
from coremill.builder.layers.rotation import ResidualRotation
from coremill.builder.options import ConvertOptions
from coremill.errors import UnsupportedError
from coremill.pipelines.text.build.qwen import read_text_model
from coremill.pipelines.text.build.rotary import read_three_axis_rotary, rope_section
from coremill.pipelines.vision.build.qwen3_5 import read_encoder

_IDS = {"image_token_id": 151655, "vision_start_token_id": 151652, "vision_end_token_id": 151653}


@dataclass(frozen=True)
class _DeepstackBlock(PreNormBlock):
    """A block whose input first gains one of the tower's deepstack features, at each of a picture's tokens."""

    index: int
    rotation: ResidualRotation | None = None

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        features = ctx.extra_embeddings(self.index)
        return super().__call__(x + (self.rotation(features) if self.rotation else features), ctx)

    def rotated(self, rotation: ResidualRotation) -> PreNormBlock | None:
        block = super().rotated(rotation)
        own = replace(rotation, name=f"deepstack_{self.index}")
        return block and _DeepstackBlock(**vars(block), index=self.index, rotation=own)


def read(checkpoint: Checkpoint) -> Network:
    """Read a Qwen3-VL checkpoint, with its vision tower if it has one."""
    config = checkpoint.config.with_defaults(**_IDS)
    text = config.text_section().with_defaults(rope_theta=5e5)
    rotary = read_three_axis_rotary(rope_section(text), text.size("head_dim", 128), [24, 20, 20])
    network = read_text_model(text, checkpoint.weights, rotary)
    encoder = read_encoder(replace(checkpoint, config=config), deepstack=[8, 16, 24])
    if encoder is None:
        return network
    assert network.decoder
    blocks = list(network.decoder.blocks)
    if encoder.recipe.deepstack >= len(blocks):
        raise UnsupportedError(f"{config.file} needs more layers than deepstack_visual_indexes has entries.")
    for layer in range(1, encoder.recipe.deepstack + 1):
        blocks[layer] = _DeepstackBlock(**vars(blocks[layer]), index=layer)
    decoder = replace(network.decoder, blocks=tuple(blocks))
    return replace(network, decoder=decoder, components=(encoder,), preferences=ConvertOptions(context=4096))

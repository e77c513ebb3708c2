"""The layers of Kanade's decoder, from codec indices and a voice to a mel spectrogram."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coremill.builder.graph import Tensor, concat
from coremill.builder.layers.convolution import Conv1d, Upsampling, stretched
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderAttention, EncoderBlock, Rotation, additive_mask
from coremill.builder.layers.linear import Linear, to_channels, to_rows
from coremill.builder.layers.mlp import silu
from coremill.builder.layers.network import DeclareInput
from coremill.builder.layers.norms import LayerNorm
from coremill.formats.manifest.recipes import SPEAKER
from coremill.formats.tensors import LazyTensor

LONGEST_REACH = 64  # of one layer's attention. Every window is a multiple of it


def _with_neighbours(x: Tensor, block: int) -> Tensor:
    """Put each block between its neighbours: (1, heads, T, width) to (heads, T / block, 3 * block, width)."""
    _, heads, length, width = x.shape
    blocks = x.between_zeros(2, block, block).reshape(heads, -1, block, width)
    return concat([blocks.slice(1, first, first + length // block) for first in range(3)], 2)


class LocalAttention(EncoderAttention):
    """Sliding-window attention in blocks, whose cost is linear in the length."""

    def rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Apply RoPE to adjacent pairs of channels."""
        cos, sin = rotation
        quarter_turn = np.kron(np.eye(x.shape[3] // 2), [[0, 1], [-1, 0]])
        return x * cos + x.matmul(x.graph.constant(quarter_turn)) * sin

    def mixed(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Attend within neighbouring blocks. `mask` is (1, T / block, block, 3 * block)."""
        assert mask
        k, v = (_with_neighbours(x, mask.shape[2]) for x in (k, v))
        scores = q.reshape(self.heads, -1, mask.shape[2], q.shape[3]).matmul(k, transpose_y=True).unscaled()
        return (scores + mask).apply("softmax", axis=-1).matmul(v).reshape(*q.shape)


@dataclass(frozen=True)
class ConditionedNorm:
    """Adaptive LayerNorm (adaLN): the voice sets its shift and scale, and the gate on its branch if it has one."""

    project: Linear
    width: int
    epsilon: float

    def given(self, condition: Tensor) -> tuple[Layer, list[Tensor]]:
        """Return the norm for a condition, and a list that holds its gate, if any."""
        values = self.project(condition)
        shift, scale, *gate = values.split(1, *[self.width] * (values.shape[1] // self.width))
        return lambda x: x.normalize(1, self.epsilon) * (scale + 1) + shift, gate


@dataclass(frozen=True)
class ConditionedBlock:
    """A transformer block whose norms and residual gates depend on the voice (adaLN-Zero)."""

    attention_norm: ConditionedNorm
    attention: EncoderAttention
    mlp_norm: ConditionedNorm
    mlp: Layer

    def __call__(self, x: Tensor, mask: Tensor, rotation: Rotation, condition: Tensor) -> Tensor:
        norm, (gate,) = self.attention_norm.given(condition)
        x = self.attention(norm(x), mask, rotation) * gate + x
        norm, (gate,) = self.mlp_norm.given(condition)
        return self.mlp(norm(x)) * gate + x


@dataclass(frozen=True)
class Neighbourhood:
    """A sliding attention window, in which each position sees `reach` others on either side."""

    reach: int
    head_dim: int
    rope_theta: float

    def mask(self, valid: Tensor) -> Tensor:
        """Return the additive mask for `LocalAttention`, which also hides padding."""
        block = max(8, 1 << (self.reach - 1).bit_length())
        distances = np.arange(-block, 2 * block) - np.arange(block)[:, None]
        keys = _with_neighbours(valid.reshape(1, 1, -1, 1), block).reshape(1, -1, 1, 3 * block)
        return additive_mask(keys * valid.graph.constant(np.abs(distances) <= self.reach))

    def rotation(self, valid: Tensor) -> Rotation:
        """Return RoPE's cos and sin. Only distances count, so every window starts at position 0."""
        frequencies = self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        angles = np.outer(np.arange(valid.shape[3]), frequencies.repeat(2))
        name, shape = f"rotary {self.rope_theta}", (1, 1, *angles.shape)
        cos, sin = (LazyTensor.of(f"{name} {turn.__name__}", turn(angles)) for turn in (np.cos, np.sin))
        return valid.graph.weight(cos, *shape), valid.graph.weight(sin, *shape)


@dataclass(frozen=True)
class MelDecoder:
    """The codec's decoder: a transformer over indices, upsampling, a transformer conditioned on the voice, a postnet.

    Padding changes nothing: its keys are masked, and its frames are zero before each convolution.
    """

    embed: Linear
    prenet: Sequence[EncoderBlock]
    prenet_sees: Neighbourhood
    prenet_norm: LayerNorm
    upsample: Upsampling
    blocks: Sequence[ConditionedBlock]
    blocks_see: Neighbourhood
    norm: ConditionedNorm
    output: Linear
    postnet: Sequence[tuple[Conv1d, LayerNorm]]

    @property
    def voice_width(self) -> int:
        """The length of a speaker vector."""
        return self.norm.project.weight.shape[1]

    @property
    def reach(self) -> int:
        """How many indices on either side can change an index's frames."""
        frames = len(self.blocks) * self.blocks_see.reach
        frames += sum(conv.weight.shape[2] // 2 for conv, _ in self.postnet)
        return len(self.prenet) * self.prenet_sees.reach + -(-frames // self.upsample.stride)

    def __call__(self, given: DeclareInput, size: int) -> dict[str, Tensor]:
        digits = given("digits", (1, size, self.embed.weight.shape[1]))
        valid = given("valid", (1, size)).reshape(1, 1, 1, size)
        condition = silu(to_channels(given(SPEAKER, (1, self.voice_width))))
        graph, x = valid.graph, self.embed(to_channels(digits))

        around = self.prenet_sees.mask(valid), self.prenet_sees.rotation(valid)
        for number, first in enumerate(self.prenet):
            with graph.scope(f"prenet_{number}"):
                x = first(x, *around)
        x, valid = self.upsample(self.prenet_norm(x)), stretched(valid, self.upsample.stride)
        around = self.blocks_see.mask(valid), self.blocks_see.rotation(valid)
        for number, second in enumerate(self.blocks):
            with graph.scope(f"block_{number}"):
                x = second(x, *around, condition)
        x = mel = self.output(self.norm.given(condition)[0](x))
        for number, (conv, norm) in enumerate(self.postnet):
            x = norm(conv((x.apply("tanh") if number else x) * valid))
        return {"mel": to_rows(x + mel)}

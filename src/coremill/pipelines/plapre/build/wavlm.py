"""The speaker encoder: the first layers of a WavLM Base, as transformers saves it, and Kanade's head on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coremill.builder.checkpoint import Config, Weights
from coremill.builder.checkpoint.shards import open_tensors
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.graph import Tensor, concat
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.encoder_block import EncoderBlock, PostNormBlock, additive_mask
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import Mlp, gelu
from coremill.builder.layers.network import DeclareInput
from coremill.builder.layers.norms import LayerNorm
from coremill.builder.readers import BlockNames, read_encoder_blocks, read_layer_norm, read_linear
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.pipelines.plapre.build.weight_norm import read_normed
from coremill.utils.hub import Location

KERNELS, STRIDES = (10, 3, 3, 3, 3, 2, 2), (5, 2, 2, 2, 2, 2, 2)  # of the front's convolutions
RATE, HOP, SPAN = 16000, 320, 400  # of the front's frames
# At 24 kHz, a row gives the first convolution's steps of one frame, with the resampler's margins.
LEAD, ROW = 10, 509
# The first convolution's steps: a frame's own, and those that it takes from the next.
_STEPS, _SHARED_STEPS = 64, 15
# N8: lifts a quiet recording, and the norm's epsilon, clear of fp16's subnormals. The norm cancels it.
_GAIN = 8
_VARIANCES = 1e-4, 1e4

_NAMES = BlockNames(
    norms=("layer_norm", "final_layer_norm"),
    mlp=("feed_forward.intermediate_dense", "feed_forward.output_dense"),
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.out_proj",
)
_GATE_ROWS = 8


def _resampled(rows: Tensor) -> Tensor:
    """Resample from 24 to 16 kHz with torchaudio's default filter: a Hann-windowed sinc of six zero crossings."""
    cutoff = 0.99 * 2 / 3
    crossings = np.clip(cutoff * (np.arange(-LEAD, LEAD + 3) - np.array([[0], [1.5]])), -6, 6)
    taps = (cutoff * np.sinc(crossings) * np.cos(crossings * np.pi / 12) ** 2).round(12)
    weight = LazyTensor.of("resampler", (_GAIN * taps[:, None]).astype(np.float32))
    phases = Conv1d(weight, None, Part.EXACT, stride=3, padding=(0, 0))(rows)
    return phases.transpose(0, 2, 3, 1).reshape(1, 1, rows.shape[2], -1)


def _mean(x: Tensor) -> Tensor:
    return x.rearranged("reduce_mean", (*x.shape[:2], 1, 1), axes=[2, 3], keep_dims=True)


@dataclass(frozen=True)
class WaveFront:
    """WavLM's convolutional feature extractor. Each frame is a row of its own, which keeps every axis short (G6)."""

    convs: Sequence[Conv1d]
    over_time: LayerNorm

    def _normalized(self, x: Tensor, valid: Tensor) -> Tensor:
        """Normalise over time, without padding. `layer_norm` takes the variance, which would underflow in fp16."""
        graph = x.graph
        norm = self.over_time
        own = valid.reshape(1, 1, -1, 1)
        shared = own.between_zeros(2, 1, 0) * graph.constant(np.arange(_STEPS) < _SHARED_STEPS)
        counts = shared.combine("maximum", own.between_zeros(2, 0, 1))
        share = _mean(counts)
        root = share.apply("sqrt")
        mean = _mean(x * counts.combine("real_div", share))
        centred = (x - mean) * counts.combine("real_div", root)
        normal = centred.apply("layer_norm", axes=[2, 3], epsilon=norm.epsilon * _GAIN**2)
        gain, bias = (graph.weight(each, 1, x.shape[1], 1, 1) for each in (norm.weight, norm.bias))
        return normal * (gain * root) + bias

    def __call__(self, rows: Tensor, valid: Tensor) -> Tensor:
        """Turn samples, (1, 1, frames + 1, ROW), into features, (1, channels, 1, frames)."""
        frames = valid.shape[3]
        x = gelu(self._normalized(self.convs[0](_resampled(rows)).unscaled(), valid))
        x = concat([x.slice(2, 0, frames), x.slice(2, 1, frames + 1).slice(3, 0, _SHARED_STEPS)], 3)
        for conv in self.convs[1:]:
            x = gelu(conv(x))
        return x.reshape(1, -1, 1, frames)


@dataclass(frozen=True)
class RelativeBias:
    """A relative position bias in T5's buckets: exact for near keys, and coarser up to `max_distance`."""

    table: LazyTensor  # [buckets, heads]
    max_distance: int

    def _by_distance(self, frames: int) -> Array:
        distances, half = np.arange(1 - frames, frames), self.table.shape[0] // 2
        sizes, exact = np.abs(distances), half // 2
        shares = np.log(np.maximum(sizes, exact) / exact) / math.log(self.max_distance / exact)
        far = np.minimum(exact + (shares * (half - exact)).astype(int), half - 1)
        buckets = np.where(sizes < exact, sizes, far) + half * (distances > 0)
        return np.asarray(self.table.floats()[buckets].T)

    def __call__(self, valid: Tensor) -> Tensor:
        """Return the bias as (1, heads, frames, frames)."""
        graph = valid.graph
        frames = valid.shape[3]
        heads = self.table.shape[1]
        shape = (heads, 2 * frames - 1)
        table = LazyTensor(self.table.name, shape, lambda start, stop: self._by_distance(frames)[start:stop])
        keys = graph.constant(np.arange(frames) + frames - 1, DataType.INT32)
        queries = graph.constant(np.arange(frames)[:, None], DataType.INT32)
        return graph.weight(table, 1, *shape).gather(keys - queries, 2)


@dataclass(frozen=True)
class GatedBlock:
    """A WavLM block, in which each query gates the relative bias by its head's part of the input."""

    block: EncoderBlock
    gate: Linear
    gain: LazyTensor

    def __call__(self, x: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        _, heads, frames, _ = bias.shape
        sums = self.gate(x.reshape(heads, -1, 1, frames)).reshape(heads, 2, -1, frames).sum(2)
        first, second = (half.reshape(1, heads, frames, 1) for half in sums.apply("sigmoid").split(1, 1, 1))
        gate = first * (second * x.graph.weight(self.gain, 1, heads, 1, 1) - 1) + 2
        return self.block(x, bias * gate + mask, None)


@dataclass(frozen=True)
class WavLm:
    """WavLM's feature extractor, convolutional positions and first transformer blocks."""

    front: WaveFront
    front_norm: LayerNorm
    project: Linear
    positions: Conv1d
    norm: LayerNorm
    bias: RelativeBias
    blocks: Sequence[GatedBlock]

    def __call__(self, rows: Tensor, valid: Tensor) -> list[Tensor]:
        """Return each block's output."""
        x = self.project(self.front_norm(self.front(rows, valid))) * valid
        x = self.norm(gelu(self.positions(x)) + x)
        bias = self.bias(valid)
        mask = additive_mask(valid)
        outputs = []
        for number, block in enumerate(self.blocks):
            with x.graph.scope(f"block_{number}"):
                x = block(x, bias, mask)
                outputs.append(x)
        return outputs


@dataclass(frozen=True)
class ConvNextBlock:
    """A ConvNeXt block: a depthwise convolution, a norm and an MLP, with a layer scale."""

    conv: Conv1d
    norm: LayerNorm
    mlp: Mlp
    gain: LazyTensor

    def __call__(self, x: Tensor, valid: Tensor) -> Tensor:
        return self.mlp(self.norm(self.conv(x * valid))) * x.graph.weight(self.gain, 1, x.shape[1], 1, 1) + x


@dataclass(frozen=True)
class VoiceEncoder:
    """The speaker encoder: WavLM features, ConvNeXt blocks and attentive statistics pooling."""

    features: WavLm
    layers: Sequence[int]  # those whose outputs are averaged, from 0
    embed: Conv1d
    embed_norm: LayerNorm
    blocks: Sequence[ConvNextBlock]
    final_norm: LayerNorm
    score: Mlp
    project: Linear
    norm: LayerNorm

    def __call__(self, given: DeclareInput, size: int) -> dict[str, Tensor]:
        rows = given("samples", (1, size + 1, ROW)).reshape(1, 1, size + 1, ROW)
        valid = given("valid", (1, size)).reshape(1, 1, 1, size)
        outputs = self.features(rows, valid)
        first, *others = (outputs[layer] for layer in self.layers)
        x = self.embed_norm(self.embed(sum(others, first) * (valid * (1 / len(self.layers)))))
        for block in self.blocks:
            x = block(x, valid)
        x = self.final_norm(x)
        weights = (self.score(x).unscaled() + additive_mask(valid)).apply("softmax", axis=-1)
        mean = (weights * x).sum(3)
        centred = x - mean  # first, as E[x²] - E[x]² would cancel in fp16
        variance = (weights * centred * centred).sum(3).apply("clip", alpha=_VARIANCES[0], beta=_VARIANCES[1])
        return {"vector": self.norm(self.project(concat([mean, variance.apply("sqrt")], 1))).reshape(1, -1)}


def _read_config(location: Location, layers: int) -> Config:
    path = location.folder / "config.json"
    if not path.exists():
        raise CoremillError(
            f"{location.name} has no config.json. As `speaker_encoder`, give a WavLM as transformers saves it."
        )
    config = Config.read(path)
    config.choice("model_type", ["wavlm"])
    config.choice("feat_extract_norm", ["group"], "group")
    config.refuse("do_stable_layer_norm", "WavLM Large's order of norms")
    config.refuse("conv_bias", "biases in the first convolutions")
    for key in ("hidden_act", "feat_extract_activation"):
        config.choice(key, ["gelu"], "gelu")
    for key, wanted in (("conv_kernel", list(KERNELS)), ("conv_stride", list(STRIDES))):
        if config.numbers(key, wanted) != wanted:
            raise UnsupportedError(f"{config.describe(key)} must be {wanted}, as in WavLM Base.")
    if len(config.numbers("conv_dim")) != len(KERNELS):
        raise CoremillError(f"{config.describe('conv_dim')} must have {len(KERNELS)} sizes.")
    if config.layer_count() < layers:
        raise CoremillError(
            f"The codec reads layer {layers} of {location.name}, which has {config.layer_count()}."
        )
    return config


def _front(weights: Weights, widths: list[int]) -> WaveFront:
    convs = [
        Conv1d(
            weights.take(f"{n}.conv.weight", widths[n], widths[n - 1] if n else 1, kernel),
            part=Part.FINE if n else Part.EXACT,
            stride=stride,
            padding=(0, 0),
        )
        for n, (kernel, stride) in enumerate(zip(KERNELS, STRIDES, strict=True))
    ]
    return WaveFront(convs, read_layer_norm(weights / "0.layer_norm", widths[0], 1e-5))


def read_wavlm(location: Location, layers: int) -> WavLm:
    """Read the first `layers` layers of a WavLM checkpoint."""
    config = _read_config(location, layers)
    tensors = by_plain_name(open_tensors(location), location.name, lambda name: name.removeprefix("wavlm."))
    weights, widths = Weights(tensors, location.name), [int(width) for width in config.numbers("conv_dim")]
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    epsilon, stack = config.number("layer_norm_eps", 1e-5), weights / "encoder.layers"
    blocks = read_encoder_blocks(
        stack,
        _NAMES,
        count=layers,
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        num_heads=heads,
        activation=gelu,
        epsilon=epsilon,
        kind=PostNormBlock,
        part=Part.FINE,
    )

    def gated(number: int) -> GatedBlock:
        attention = stack / number / "attention"
        gate = read_linear(
            attention / "gru_rel_pos_linear", _GATE_ROWS, hidden_size // heads, bias=True, part=Part.EXACT
        )
        gain = attention.take("gru_rel_pos_const", 1, heads, 1, 1)
        return GatedBlock(blocks[number], gate, gain)

    positions, projection = weights / "encoder.pos_conv_embed.conv", weights / "feature_projection"
    group = hidden_size // config.size("num_conv_pos_embedding_groups", 16)
    kernel = read_normed(positions, hidden_size, group, config.size("num_conv_pos_embeddings", 128), axis=2)
    table = stack.take("0.attention.rel_attn_embed.weight", config.integer("num_buckets", 320, 4), heads)
    model = WavLm(
        _front(weights / "feature_extractor.conv_layers", widths),
        read_layer_norm(projection / "layer_norm", widths[-1], epsilon),
        read_linear(projection / "projection", hidden_size, widths[-1], bias=True, part=Part.FINE),
        Conv1d(kernel, positions.take("bias", hidden_size), Part.FINE),
        read_layer_norm(weights / "encoder.layer_norm", hidden_size, epsilon),
        RelativeBias(table, config.integer("max_bucket_distance", 800, table.shape[0] // 4 + 1)),
        [gated(number) for number in range(layers)],
    )
    stack.ignore(*(f"{number}.*" for number in range(layers, config.layer_count())))
    weights.ignore("masked_spec_embed")
    weights.check_no_unused()
    return model

"""Whisper's encoder, its packages, and the decoder blocks that cross-attend to it."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor, concat
from coremill.builder.graph.forms import join_heads, split_heads
from coremill.builder.layers.context import EncoderKV, LayerContext, Need, Table
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.decoder import Layer, Mixer
from coremill.builder.layers.encoder_block import WEIGHT_SUM, EncoderBlock, attention_weights, with_positions
from coremill.builder.layers.linear import Linear, to_channels, to_rows
from coremill.builder.layers.mlp import gelu
from coremill.builder.layers.network import DeclareInput
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.chunks import MAX_CHUNK_LAYERS, fill_packages
from coremill.builder.layouts.contexts import encoder_keys
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.formats.manifest import Plan, roles
from coremill.formats.manifest.recipes import AUDIO, ENCODED
from coremill.formats.tensors import LazyTensor
from coremill.pipelines.whisper.recipe import WhisperRecipe
from coremill.transcription.detector.build import add_detector


@dataclass(frozen=True)
class WhisperEncoder:
    """Whisper's audio encoder: two convolutions, learned positions and transformer blocks."""

    convolutions: tuple[Conv1d, ...]
    positions: LazyTensor
    blocks: tuple[EncoderBlock, ...]
    norm: Layer
    recipe: WhisperRecipe
    name: str = AUDIO
    tables: tuple[Table, ...] = ()

    def add_to(self, bundle: BundleBuilder, options: ConvertOptions) -> None:
        """Add the encoder in packages that are small enough for a phone."""
        _add_packages(bundle, self)

    def embed(self, given: DeclareInput) -> Tensor:
        """Turn the log-mel input into the first block's input."""
        x = given("features", (1, self.recipe.mel_bands, 1, self.recipe.window_frames))
        for convolution in self.convolutions:
            x = gelu(convolution(x))
        return with_positions(x, self.positions)

    def run(self, x: Tensor, layers: range) -> Tensor:
        """Apply a range of the blocks."""
        for layer in layers:
            with x.graph.scope(f"block_{layer}"):
                x = self.blocks[layer](x, None, None)
        return x

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        return {ENCODED: self.norm(self.run(self.embed(given), range(len(self.blocks))))}


@dataclass(frozen=True)
class CrossAttention:
    """Attention from the decoder's tokens to the encoder's output."""

    q: Linear
    kv: EncoderKV
    output: Linear
    alignment_heads: tuple[int, ...] = ()  # those that follow the time at which a token is spoken

    @property
    def needs(self) -> tuple[Need, ...]:
        """The encoder's keys and values for this layer."""
        return (self.kv,)

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        keys, values = ctx.encoder_kv(self.kv)
        queries = split_heads(self.q(x), self.kv.head_dim) * self.kv.head_dim**-0.5
        weights = attention_weights(queries, keys, None)
        if self.alignment_heads:
            ctx.show_alignment(self.kv, concat([weights.slice(1, h, h + 1) for h in self.alignment_heads], 1))
        return self.output(join_heads(weights.matmul(values) * (1 / WEIGHT_SUM)))


@dataclass(frozen=True)
class CrossBlock:
    """Pre-norm self-attention, cross-attention and feed-forward. The first block adds learned `positions`."""

    mixers: tuple[tuple[Layer, Mixer], ...]  # each with its norm
    mlp_norm: Layer
    mlp: Layer
    positions: Table | None = None

    @property
    def needs(self) -> tuple[Need, ...]:
        """What its two attention layers need from the layout."""
        return tuple(need for _, mixer in self.mixers for need in mixer.needs)

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        if self.positions:
            x = x + ctx.position_rows(self.positions)
        for norm, mixer in self.mixers:
            x = mixer(norm(x), ctx) + x
        return self.mlp(self.mlp_norm(x)) + x


def _build(bundle: BundleBuilder, encoder: WhisperEncoder, layers: range) -> Ports:
    ports = bundle.function("main", tokens=1)
    with ports.graph.scope(encoder.name):
        if layers.start:
            x = to_channels(ports.input("hidden", roles.HIDDEN_STATE, (1, *encoder.positions.shape)))
        else:
            x = encoder.embed(lambda key, shape: ports.input(key, roles.Given(key), shape))
        x = encoder.run(x, layers)
        if layers.stop < len(encoder.blocks):
            ports.output("next_hidden", roles.HIDDEN_STATE, to_rows(x))
            return ports
        encoded = encoder.norm(x)
        for source in bundle.decoder.needs(EncoderKV):
            for key, value in zip(encoder_keys(source), source.of(encoded), strict=True):
                ports.output(key, roles.Result(key), value)
    return ports


def _add_packages(bundle: BundleBuilder, encoder: WhisperEncoder) -> None:
    alone = (_build(bundle, encoder, range(n, n + 1)).graph.finish() for n in range(len(encoder.blocks)))
    sizes = [sum(constant.type.byte_count for constant in set(function.constants())) for function in alone]
    runs = fill_packages(sizes, MAX_CHUNK_LAYERS)
    stems = [encoder.name] if len(runs) == 1 else [f"{encoder.name}_{n + 1}" for n in range(len(runs))]
    calls = (
        bundle.add_package(f"{stem}.mlpackage", _build(bundle, encoder, layers))[0]
        for stem, layers in zip(stems, runs, strict=True)
    )
    bundle.plans[encoder.name] = Plan(1, tuple(calls))
    bundle.recipe = encoder.recipe
    add_detector(bundle)

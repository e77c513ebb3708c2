"""Read Qwen3-ASR, the base of Mega-ASR: an audio encoder and a Qwen3 decoder, in either checkpoint layout."""

from dataclasses import dataclass, replace

import numpy as np

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import Table
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderBlock, run_blocks
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import Mlp, gelu
from coremill.builder.layers.network import DeclareInput, Network
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.components import add_component
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import (
    BlockNames,
    read_activation,
    read_conv,
    read_encoder_blocks,
    read_layer_norm,
    read_linear,
)
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest.recipes import AUDIO
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor
from coremill.pipelines.qwen3_asr.build.aligner import read_time_head
from coremill.pipelines.qwen3_asr.recipe import FEATURES, FRAMES_PER_VECTOR, PROMPT, Qwen3AsrRecipe
from coremill.pipelines.text.build import qwen
from coremill.transcription.detector.build import add_detector

_EPSILON = 1e-5
_KERNEL = (3, 3)
_NAMES = BlockNames(("self_attn_layer_norm", "final_layer_norm"), ("fc1", "fc2"))
_LONGEST_TIMESCALE = 1e4


def _sinusoids(width: int, steps: int) -> LazyTensor:
    """Return sinusoidal position embeddings as [width, steps]: sines, then cosines."""
    angles = np.outer(np.geomspace(1, 1 / _LONGEST_TIMESCALE, width // 2), np.arange(steps))
    return LazyTensor.of("(audio sinusoids)", np.vstack([np.sin(angles), np.cos(angles)]).astype(np.float32))


@dataclass(frozen=True)
class ConvSubsample:
    """A 3x3 convolution that halves both the bands and the frames."""

    weight: LazyTensor
    bias: LazyTensor

    def __call__(self, x: Tensor) -> Tensor:
        return gelu(x.conv(self.weight, self.bias, Part.EXACT, stride=2, padding=1))


@dataclass(frozen=True)
class AudioEncoder:
    """Qwen3-ASR's audio encoder. Attention never leaves a window, so one window's graph serves any length."""

    subsample: tuple[ConvSubsample, ...]
    embed: Linear
    blocks: tuple[EncoderBlock, ...]
    norm: Layer
    project: Layer
    recipe: Qwen3AsrRecipe
    name: str = AUDIO
    tables: tuple[Table, ...] = ()

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        chunks = self.recipe.window_chunks
        x = given("features", (chunks, 1, self.recipe.mel_bands, self.recipe.chunk_frames))
        for conv in self.subsample:  # the chunks are a batch, so that none sees its neighbour
            x = conv(x)
        width, steps = self.embed.weight.shape[0], x.shape[3]
        x = self.embed(x.reshape(chunks, -1, 1, steps))
        x = x + x.graph.weight(_sinusoids(width, steps), 1, width, 1, steps)
        x = x.transpose(2, 1, 0, 3).reshape(1, width, 1, chunks * steps)
        x = run_blocks(self.blocks, x, given("mask", (1, 1, 1, chunks * steps)))
        return {"vectors": self.project(self.norm(x))}

    def add_to(self, bundle: BundleBuilder, options: ConvertOptions) -> None:
        """Add the encoder's package, and the voice detector that chooses its sound."""
        add_component(bundle, self)
        add_detector(bundle)


def own_name(name: str) -> str:
    """Rename the projector's tensors, which the original release keeps inside the audio tower."""
    return name.replace("audio_tower.proj", "multi_modal_projector.linear_")


def _read_subsample(weights: Weights, rows: int, channels: int) -> ConvSubsample:
    return ConvSubsample(read_conv(weights, rows, channels, *_KERNEL), weights.take("bias", rows))


def _read_recipe(outer: Config, config: Config) -> Qwen3AsrRecipe:
    chunk = 2 * config.size("n_window")
    chunks = config.integer("n_window_infer", least=chunk) // chunk
    return Qwen3AsrRecipe(
        outer.integer("audio_token_id", 151676),
        config.size("num_mel_bins"),
        chunk,
        chunks,
        FRAMES_PER_VECTOR,
        FEATURES,
        PROMPT,
    )


def _read_encoder(outer: Config, all_weights: Weights, text_width: int) -> AudioEncoder:
    config, weights = outer.section("audio_config"), all_weights / "audio_tower"
    width, inner, heads = map(config.size, ("d_model", "encoder_ffn_dim", "encoder_attention_heads"))
    if width % heads or width % 2:
        raise CoremillError(f"{config.describe('d_model')} must be even, and a multiple of {heads} heads.")
    recipe, channels = _read_recipe(outer, config), config.size("downsample_hidden_size")
    activation = read_activation(config, "activation_function", "gelu")

    blocks = read_encoder_blocks(
        weights / "layers",
        _NAMES,
        count=config.layer_count("encoder_layers"),
        hidden_size=width,
        intermediate_size=inner,
        num_heads=heads,
        activation=activation,
        epsilon=_EPSILON,
    )
    return AudioEncoder(
        tuple(_read_subsample(weights / f"conv2d{n}", channels, channels if n > 1 else 1) for n in (1, 2, 3)),
        read_linear(weights / "conv_out", width, channels * -(-recipe.mel_bands // recipe.frames_per_vector)),
        blocks,
        read_layer_norm(weights / "ln_post", width, _EPSILON),
        Mlp(
            read_linear(all_weights / "multi_modal_projector.linear_1", width, width, True),
            read_linear(all_weights / "multi_modal_projector.linear_2", text_width, width, True),
            activation,
        ),
        recipe,
    )


def read(checkpoint: Checkpoint) -> Network:
    """Read a checkpoint of Qwen3-ASR, or of its forced aligner."""
    config, weights = checkpoint.config, checkpoint.weights
    if config.has("thinker_config"):  # the original release
        config = config.section("thinker_config")
    config.section("text_config")  # without it there are no sizes
    text = config.text_section().with_defaults(tie_word_embeddings=True)
    encoder = _read_encoder(config, weights, text.size("hidden_size"))
    fitted = ConvertOptions(fit_range=True)  # N1: its norms and attention are reported to overflow fp16
    if "forced_aligner" not in config.text("model_type", "") and not weights.has("score.weight"):
        network = qwen.read_text_model(text, weights)
        return replace(network, components=(encoder,), preferences=fitted)
    if checkpoint.options.given.get("layout", "aligner") != "aligner":
        raise UnsupportedError(
            f"{checkpoint.location.name} is Qwen3's forced aligner, which generates no tokens. Leave out `layout`."
        )
    head = read_time_head(checkpoint, config, text.size("hidden_size"))
    others = {name: tensor for name, tensor in weights.tensors.items() if name != "lm_head.weight"}
    decoder = qwen.read_text_model(
        text.with_values(tie_word_embeddings=True), replace(weights, tensors=others)
    ).decoder
    return Network(decoder, (head,), (encoder,), ConvertOptions(layout="aligner").over(fitted))

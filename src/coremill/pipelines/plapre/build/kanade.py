"""Read the Kanade codec's decoder and speaker head, with the vocoder and the WavLM that they work with."""

import math
from collections.abc import Mapping

from coremill.builder.checkpoint import Config, Weights
from coremill.builder.checkpoint.shards import open_tensors
from coremill.builder.layers.convolution import Conv1d, Upsampling
from coremill.builder.layers.encoder_block import EncoderBlock
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import GatedMlp, Mlp, gelu, silu
from coremill.builder.layers.network import Windowed
from coremill.builder.layers.norms import LayerNorm
from coremill.builder.readers import read_layer_norm, read_linear
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.mil.weights import Part
from coremill.pipelines.plapre.build import hift
from coremill.pipelines.plapre.build.mel_decoder import (
    LONGEST_REACH,
    ConditionedBlock,
    ConditionedNorm,
    LocalAttention,
    MelDecoder,
    Neighbourhood,
)
from coremill.pipelines.plapre.build.wavlm import (
    HOP,
    LEAD,
    RATE,
    ROW,
    SPAN,
    ConvNextBlock,
    VoiceEncoder,
    read_wavlm,
)
from coremill.pipelines.plapre.recipe import (
    CODEC,
    CODEC_CONFIG,
    SPEAKER_ENCODER,
    VOCODER,
    VOICE,
    CodecRecipe,
    PlapreRecipe,
    VoiceRecipe,
)
from coremill.utils.files import read_yaml_object
from coremill.utils.hub import Location

_WINDOWS = (64, 128, 256, 512, 1024)  # indices
_VOICE_WINDOWS = (256, 512, 1024)  # frames of 20 ms
# What turns sound into indices, and what only training uses.
_UNUSED = ("local_encoder.*", "conv_downsample.*", "local_quantizer.proj_in.*")
_FOR_TRAINING = ("ssl_feature_extractor.*", "feature_decoder.*", "conv_upsample.*")


def _read_config(location: Location) -> Config:
    path = location.folder / CODEC_CONFIG
    if not path.exists():
        raise CoremillError(
            f"{location.name} has no {CODEC_CONFIG}. As `codec`, give the Kanade codec's own checkpoint."
        )
    return Config(read_yaml_object(path), path).section("model").section("init_args")


def _part(config: Config, name: str) -> Config:
    return config.section(name).section("init_args")


def _require(config: Config, key: str, wanted: object, default: object) -> None:
    value = config.values.get(key, default)
    if value != wanted:
        raise UnsupportedError(f"{config.describe(key)} is {value!r}, and coremill builds only {wanted!r}.")


def _whole_numbers(config: Config, key: str, least: int, default: list[int] | None = None) -> list[int]:
    values = config.numbers(key, default)
    if not values or not all(type(value) is int and least <= value <= 1024 for value in values):
        raise CoremillError(f"{config.describe(key)} must list whole numbers from {least} to 1024.")
    return values


def _frames_per_code(config: Config, sample_rate: int) -> int:
    """Return the mel frames for each code, and refuse settings under which upstream would interpolate them."""
    config.choice("vocoder_name", ["hift"], "vocos")
    _require(config, "sample_rate", sample_rate, 24000)
    _require(config, "hop_length", hift.HOP, 256)
    _require(config, "padding", "same", "center")
    frames = config.integer("downsample_factor", 2, least=2)
    _require(config, "mel_upsample_factor", frames, 4)
    return frames


class _Transformer:
    def __init__(self, config: Config, weights: Weights) -> None:
        config.refuse("causal", "causal attention")
        _require(config, "use_rope", True, True)
        self.config = config
        self.weights = weights
        self.width = config.size("dim")
        self.heads = config.size("n_heads")
        self.epsilon = config.number("norm_eps", 1e-5)
        self.layers = [weights / "layers" / number for number in range(config.layer_count("n_layers"))]
        if self.width % (2 * self.heads):
            raise CoremillError(
                f"{config.describe('n_heads')} must cut {self.width} into heads of even size."
            )
        reach = config.size("window_size") // 2
        if reach > LONGEST_REACH:
            raise UnsupportedError(f"{config.describe('window_size')} is more than {2 * LONGEST_REACH + 1}.")
        self.sees = Neighbourhood(reach, self.width // self.heads, config.number("rope_theta", 500000))

    def attention(self, layer: Weights) -> LocalAttention:
        biases = [self.config.flag("qkv_bias")] * 3 + [self.config.flag("proj_bias")]
        q, k, v, output = (
            read_linear(layer / f"attention.w{name}", self.width, self.width, bias)
            for name, bias in zip("qkvo", biases, strict=True)
        )
        return LocalAttention(q, k, v, output, self.heads)

    def mlp(self, layer: Weights) -> GatedMlp:
        weights, inner = layer / "feed_forward", layer.peek("feed_forward.w1.weight").shape[0]
        gate, up = (read_linear(weights / name, inner, self.width) for name in ("w1", "w3"))
        return GatedMlp(gate, up, read_linear(weights / "w2", self.width, inner), silu)

    def norm(self, weights: Weights) -> LayerNorm:
        return read_layer_norm(weights, self.width, self.epsilon)

    def conditioned(self, weights: Weights, parts: int = 3) -> ConditionedNorm:
        rows, columns = parts * self.width, self.config.size("adanorm_condition_dim")
        project = read_linear(weights / "condition_proj.1", rows, columns, bias=True, part=Part.FINE)
        return ConditionedNorm(project, self.width, self.epsilon)


def _conv(weights: Weights, rows: int, channels: int, kernel: int, part: Part = Part.FINE) -> Conv1d:
    return Conv1d(weights.take("weight", rows, channels, kernel), weights.take("bias", rows), part)


def _postnet(config: Config, weights: Weights, bands: int) -> list[tuple[Conv1d, LayerNorm]]:
    _require(config, "use_layer_norm", True, False)
    widths = [bands, *[config.size("channels", 512)] * (config.layer_count("num_layers") - 1), bands]
    return [
        (
            _conv(weights / n / 0, rows, widths[n], config.size("kernel_size", 5)),
            read_layer_norm(weights / n / "1.norm", rows, 1e-5),
        )
        for n, rows in enumerate(widths[1:])
    ]


def _decoder(config: Config, weights: Weights, digits: int, frames: int) -> MelDecoder:
    first, second = (_Transformer(_part(config, n), weights / n) for n in ("mel_prenet", "mel_decoder"))
    _require(second.config, "use_adaln_zero", True, False)
    bands, up = second.config.size("output_dim"), weights / "mel_conv_upsample"
    return MelDecoder(
        read_linear(weights / "local_quantizer.proj_out", first.width, digits, bias=True, part=Part.EXACT),
        [
            EncoderBlock(
                first.norm(w / "attention_norm"), first.attention(w), first.norm(w / "ffn_norm"), first.mlp(w)
            )
            for w in first.layers
        ],
        first.sees,
        first.norm(first.weights / "norm"),
        Upsampling(
            up.take("weight", first.width, second.width, frames), up.take("bias", second.width), frames
        ),
        [
            ConditionedBlock(
                second.conditioned(w / "attention_norm"),
                second.attention(w),
                second.conditioned(w / "ffn_norm"),
                second.mlp(w),
            )
            for w in second.layers
        ],
        second.sees,
        second.conditioned(second.weights / "norm", parts=2),
        read_linear(second.weights / "output_proj", bands, second.width, bias=True, part=Part.EXACT),
        _postnet(_part(config, "mel_postnet"), weights / "mel_postnet.convolutions", bands),
    )


def _voice_encoder(config: Config, weights: Weights, wavlm: Location, voice_width: int) -> Windowed:
    layers = _whole_numbers(config.section("config"), "global_ssl_layers", 1, [1, 2])
    features, head = read_wavlm(wavlm, max(layers)), _part(config, "global_encoder")
    head.refuse("skip_embed", "no first convolution")
    _require(head, "use_attn_pool", True, True)
    given = features.project.weight.shape[0]
    if given != head.size("input_channels"):
        raise CoremillError(
            f"{wavlm.name} gives {given} channels, and the codec takes {head.size('input_channels')}. "
            "Use the WavLM that the codec was trained with."
        )
    width = head.size("dim")
    inner = head.size("intermediate_dim")
    scores = head.size("attention_channels", 128)
    backbone, pooling = weights / "backbone", weights / "pooling"

    def block(each: Weights) -> ConvNextBlock:
        up = read_linear(each / "pwconv1", inner, width, bias=True, part=Part.FINE)
        down = read_linear(each / "pwconv2", width, inner, bias=True, part=Part.FINE)
        conv = _conv(each / "dwconv", width, 1, 7, Part.EXACT)  # Q8
        norm = read_layer_norm(each / "norm", width, 1e-6)
        return ConvNextBlock(conv, norm, Mlp(up, down, gelu), each.take("gamma", width))

    def pointwise(name: str, rows: int, columns: int) -> Linear:
        conv = _conv(pooling / name, rows, columns, 1)
        return Linear(conv.weight.with_row_shape(columns), conv.bias, Part.EXACT)

    encoder = VoiceEncoder(
        features,
        [layer - 1 for layer in layers],
        _conv(backbone / "embed", width, given, 7),
        read_layer_norm(backbone / "norm", width, 1e-6),
        [block(backbone / "convnext" / number) for number in range(head.layer_count("num_layers"))],
        read_layer_norm(backbone / "final_layer_norm", width, 1e-6),
        Mlp(
            pointwise("attn.0", scores, width), pointwise("attn.2", width, scores), lambda x: x.apply("tanh")
        ),
        read_linear(pooling / "proj", voice_width, 2 * width, bias=True, part=Part.EXACT),
        read_layer_norm(pooling / "norm", voice_width, 1e-5),
    )
    return Windowed(
        VOICE, VoiceRecipe(_VOICE_WINDOWS, RATE, HOP, SPAN, LEAD, ROW), encoder, (CODEC, SPEAKER_ENCODER)
    )


def read_sound(sources: Mapping[str, Location], speaker: PlapreRecipe) -> tuple[Windowed, ...]:
    """Read the codec, the pitch predictor and the vocoder, and the speaker encoder if it has a source."""
    location = sources[CODEC]
    config = _read_config(location)
    frames = _frames_per_code(config.section("config"), speaker.prompt.sample_rate)
    levels = _whole_numbers(_part(config, "local_quantizer"), "levels", 2)
    if math.prod(levels) > 1 << 31:
        raise CoremillError(f"{config.describe('local_quantizer')} has more levels than an index can hold.")
    width = _part(config, "mel_decoder").size("adanorm_condition_dim")
    if width != speaker.width:
        raise CoremillError(
            f"The voices of {location.name} have {width} numbers, and the model's have {speaker.width}. "
            "Use the codec that the model was trained with."
        )
    weights = Weights(open_tensors(location), location.name, described_by=CODEC_CONFIG)
    decoder = _decoder(config, weights, len(levels), frames)
    # Past the largest window, neighbours overlap by twice the reach, so it must leave room beyond that.
    largest = -(-3 * decoder.reach // LONGEST_REACH) * LONGEST_REACH
    windows = _WINDOWS + (largest,) * (largest > _WINDOWS[-1])
    parts = [
        Windowed(CODEC, CodecRecipe(windows, decoder.reach, tuple(levels), frames), decoder, (CODEC,)),
        *hift.read_hift(sources[VOCODER], decoder.output.weight.shape[0]),
    ]
    if SPEAKER_ENCODER in sources:
        parts.append(_voice_encoder(config, weights / "global_encoder", sources[SPEAKER_ENCODER], width))
    else:
        weights.ignore("global_encoder.*")
    weights.ignore(*_UNUSED, *_FOR_TRAINING)
    weights.check_no_unused()
    return tuple(parts)

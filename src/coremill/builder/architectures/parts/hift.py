"""CosyVoice 2's HiFT vocoder. It has no config: its widths are those of its tensors, and the rest is fixed."""

import math
from dataclasses import replace

from coremill.builder.architectures.parts.weight_norm import read_normed, stored_shape
from coremill.builder.checkpoint import Weights
from coremill.builder.checkpoint.shards import open_tensors
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.layers.convolution import Conv1d, Upsampling
from coremill.builder.layers.network import Windowed
from coremill.builder.layers.vocoder import (
    BINS,
    FFT,
    PitchPredictor,
    ResidualStack,
    Snake,
    Vocoder,
    VocoderStage,
)
from coremill.builder.readers import read_linear
from coremill.errors import CoremillError
from coremill.formats.manifest.recipes import PITCH, VOCODER, PitchRecipe, VocoderRecipe
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.formats.models.plapre import VOCODER_FILE
from coremill.formats.tensors.casting import require_finite
from coremill.formats.tensors.torch_file import open_torch_file
from coremill.utils.hub import Location

HOP = 480
# For each stage: its stride and kernel, its source's kernel, and the frames of context that these need.
_STAGES = ((8, 16, 7, 16), (5, 11, 7, 4), (3, 7, 11, 2))
_KERNELS, _DILATIONS = (3, 7, 11), (1, 3, 5)
_WINDOWS = (32, 64, 96)  # G6: with its context, the largest has 15,360 steps of the STFT
_PITCH_WINDOWS = (128, 256, 512)


def _open(location: Location) -> Weights:
    if (path := location.folder / VOCODER_FILE).exists():
        tensors = open_torch_file(path)
    elif (location.folder / "model.safetensors").exists():
        tensors = open_tensors(location)
    else:
        raise CoremillError(f"{location.name} has no {VOCODER_FILE}. As `vocoder`, give HiFT's weights.")
    named = by_plain_name(tensors, location.name, lambda name: name.removeprefix("generator."))
    return Weights(named, location.name, described_by="24 kHz HiFT architecture")


def _conv(weights: Weights, rows: int, channels: int, kernel: int, part: Part = Part.FINE) -> Conv1d:
    return Conv1d(read_normed(weights, rows, channels, kernel), weights.take("bias", rows), part)


def _stack(weights: Weights, width: int, kernel: int) -> ResidualStack:
    def half(side: int, number: int, dilation: int) -> tuple[Snake, Conv1d]:
        conv = _conv(weights / f"convs{side}" / number, width, width, kernel)
        return Snake(weights.take(f"activations{side}.{number}.alpha", width)), replace(
            conv, dilation=dilation
        )

    return ResidualStack([(*half(1, n, dilation), *half(2, n, 1)) for n, dilation in enumerate(_DILATIONS)])


def _stage(weights: Weights, number: int, width: int) -> VocoderStage:
    stride, kernel, source_kernel, context = _STAGES[number]
    up, rest = weights / "ups" / number, math.prod(later[0] for later in _STAGES[number + 1 :])
    source = _conv(
        weights / "source_downs" / number, width, 2 * BINS, 2 * rest if rest > 1 else 1, Part.EXACT
    )
    stacks = weights / "resblocks"
    return VocoderStage(
        Upsampling(read_normed(up, 2 * width, width, kernel), up.take("bias", width), stride),
        replace(source, stride=rest),
        _stack(weights / "source_resblocks" / number, width, source_kernel),
        [_stack(stacks / (len(_KERNELS) * number + n), width, size) for n, size in enumerate(_KERNELS)],
        context,
    )


def _pitch(weights: Weights, bands: int) -> Windowed:
    convs, mix = weights / "f0_predictor.condnet", weights / "m_source.l_linear"
    width = stored_shape(convs / 0)[0]
    predictor = PitchPredictor(
        [_conv(convs / (2 * n), width, width if n else bands, 3, Part.EXACT) for n in range(5)],
        read_linear(weights / "f0_predictor.classifier", 1, width, bias=True, part=Part.EXACT),
    )
    harmonics, bias = mix.take("weight", 1, mix.peek("weight").shape[-1]), mix.take("bias", 1)
    for tensor in (harmonics, bias):
        require_finite(tensor.floats(), tensor.name)
    recipe = PitchRecipe(
        windows=_PITCH_WINDOWS,
        reach=predictor.reach,
        harmonics=tuple(harmonics.floats()[0].tolist()),
        bias=float(bias.floats()[0]),
        voiced_above=10,
        amplitude=0.1,
        voiced_noise=0.003,
        unvoiced_noise=0.1 / 3,
    )
    # The phase adds up every error in the pitch: fp16 would move the ninth harmonic by a cycle in half a minute.
    return Windowed(PITCH, recipe, predictor, (VOCODER,), DataType.FP32)


def read_hift(location: Location, bands: int) -> tuple[Windowed, Windowed]:
    """Its pitch predictor, and the vocoder itself."""
    weights = _open(location)
    width, stored_bands, *_ = (*stored_shape(weights / "conv_pre"), 0)
    if stored_bands != bands:
        raise CoremillError(
            f"{location.name} takes {stored_bands} mel bands, and the codec gives {bands}. "
            "Use the vocoder that the codec was trained with."
        )
    vocoder = Vocoder(
        _conv(weights / "conv_pre", width, bands, 7),
        [_stage(weights, number, width >> number + 1) for number in range(len(_STAGES))],
        _conv(weights / "conv_post", 2 * BINS, width >> len(_STAGES), 7, Part.EXACT),
    )
    pitch = _pitch(weights, bands)
    weights.check_no_unused()
    recipe = VocoderRecipe(_WINDOWS, vocoder.hop, context=vocoder.stages[0].context, reflection=FFT // 2)
    return pitch, Windowed(VOCODER, recipe, vocoder, (VOCODER,))

"""Read CosyVoice 2's HiFT vocoder. It has no config: its widths are those of its tensors, and the rest is fixed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from coremill.builder.checkpoint import Weights
from coremill.builder.checkpoint.shards import open_tensors
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.graph import Tensor, concat
from coremill.builder.layers.convolution import Conv1d, Upsampling, stretched
from coremill.builder.layers.linear import Linear, to_channels
from coremill.builder.layers.network import DeclareInput, Windowed
from coremill.builder.readers import read_linear
from coremill.errors import CoremillError
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.casting import FP16_MAX, require_finite
from coremill.formats.tensors.torch_file import open_torch_file
from coremill.pipelines.plapre.build.weight_norm import read_normed, stored_shape
from coremill.pipelines.plapre.recipe import PITCH, VOCODER, VOCODER_FILE, PitchRecipe, VocoderRecipe
from coremill.utils.hub import Location

FFT, FFT_HOP = 16, 4
BINS = FFT // 2 + 1
_LARGEST_MAGNITUDE, _LOUDEST = 100, 0.9897  # the second is 0.99, rounded down to fp16

HOP = 480
# For each stage: its stride and kernel, its source's kernel, and the frames of context that these need.
_STAGES = ((8, 16, 7, 16), (5, 11, 7, 4), (3, 7, 11, 2))
_KERNELS, _DILATIONS = (3, 7, 11), (1, 3, 5)
_WINDOWS = (32, 64, 96)  # G6: with its context, the largest has 15,360 steps of the STFT
_PITCH_WINDOWS = (128, 256, 512)


def _mel_and_valid(given: DeclareInput, frames: int, first: Conv1d) -> tuple[Tensor, Tensor]:
    mel = to_channels(given("mel", (1, frames, first.weight.shape[1])))
    return mel, given("valid", (1, frames)).reshape(1, 1, 1, frames)


@dataclass(frozen=True)
class PitchPredictor:
    """HiFT's F0 predictor, which gives each mel frame's pitch in hertz."""

    convs: Sequence[Conv1d]
    output: Linear

    @property
    def reach(self) -> int:
        """How many frames on either side can change a frame's pitch."""
        return sum(conv.weight.shape[2] // 2 for conv in self.convs)

    def __call__(self, given: DeclareInput, size: int) -> dict[str, Tensor]:
        x, valid = _mel_and_valid(given, size, self.convs[0])
        for conv in self.convs:
            x = conv(x * valid).apply("elu", alpha=1.0)
        return {"hertz": self.output(x).apply("abs").reshape(1, size)}


@dataclass(frozen=True)
class Snake:
    """The Snake activation, x + sin²(αx) / α, which keeps zero at zero."""

    alpha: LazyTensor

    def __call__(self, x: Tensor) -> Tensor:
        # Where the inverse is past fp16's range, α is so small that the whole term is negligible.
        inverse = self.alpha.map(" (inverse)", lambda a: np.clip(1 / (a + 1e-9), -FP16_MAX, FP16_MAX))
        sine = (x * x.graph.weight(self.alpha, 1, x.shape[1], 1, 1)).apply("sin")
        # In this order, as the square of a small sine would fall under fp16's range.
        return sine * x.graph.weight(inverse, 1, x.shape[1], 1, 1) * sine + x


@dataclass(frozen=True)
class ResidualStack:
    """Residual steps, each of two Snake activations and two convolutions."""

    steps: Sequence[tuple[Snake, Conv1d, Snake, Conv1d]]

    def __call__(self, x: Tensor, valid: Tensor) -> Tensor:
        """Apply the steps. `x` must be zero wherever `valid` is, and so is the result."""
        for first_snake, first, second_snake, second in self.steps:
            x = second(second_snake(first(first_snake(x)) * valid)) * valid + x
        return x


@dataclass(frozen=True)
class VocoderStage:
    """One upsampling stage. `context` is the frames that it needs on either side; later stages need fewer."""

    upsample: Upsampling
    read_source: Conv1d
    source_stack: ResidualStack
    stacks: Sequence[ResidualStack]
    context: int


def _frames(x: Tensor, first: int, count: int, of: int) -> Tensor:
    """Slice `count` of the `of` frames that `x` spans. N16: they are not cut along the last axis."""
    return x.reshape(1, x.shape[1], of, -1).slice(2, first, first + count).reshape(1, x.shape[1], 1, -1)


def _middle(x: Tensor, count: int, of: int) -> Tensor:
    return _frames(x, (of - count) // 2, count, of)


def _step_later(x: Tensor) -> Tensor:
    return x.between_zeros(3, 1, 0).slice(3, 0, x.shape[3])


def _step_earlier(x: Tensor, frames: int) -> Tensor:
    return _frames(x.between_zeros(3, x.shape[3] // frames - 1, 1), 1, frames, frames + 1)


def _fixed_conv(name: str, weight: Array, padding: tuple[int, int]) -> Conv1d:
    return Conv1d(LazyTensor.of(name, weight.astype(np.float32)), None, Part.EXACT, padding=padding)


def _fourier_convs() -> tuple[Conv1d, Conv1d, Conv1d]:
    """Return convolutions for the STFT, its inverse, and the envelope that the inverse is divided by.

    The samples of a hop are channels, which keeps every axis short (G6). A spectrum is its real rows and then
    its imaginary ones.
    """
    hann = np.hanning(FFT + 1)[:-1]
    angles = 2 * np.pi * np.outer(np.arange(BINS), np.arange(FFT)) / FFT
    waves = np.concatenate([np.cos(angles), -np.sin(angles)])
    basis = (waves * hann).round(12).reshape(2 * BINS, -1, FFT_HOP)
    shares = np.tile([1, *[2] * (BINS - 2), 1], 2)[:, None, None] / FFT
    return (
        _fixed_conv("stft", basis.transpose(0, 2, 1), (2, 1)),
        _fixed_conv("inverse stft", (basis * shares)[:, ::-1].transpose(2, 0, 1), (1, 2)),
        _fixed_conv("stft envelope", (hann**2).reshape(1, -1, FFT_HOP)[:, ::-1].transpose(2, 0, 1), (1, 2)),
    )


@dataclass(frozen=True)
class Vocoder:
    """HiFT's generator, from a mel spectrogram and a source signal to samples.

    A window with its context gives what the whole utterance would, as all outside the utterance is kept zero.
    """

    first: Conv1d
    stages: Sequence[VocoderStage]
    last: Conv1d

    @property
    def hop(self) -> int:
        """The samples that it gives for each mel frame."""
        return FFT_HOP * math.prod(stage.upsample.stride for stage in self.stages)

    def __call__(self, given: DeclareInput, size: int) -> dict[str, Tensor]:
        whole = frames = size + 2 * self.stages[0].context
        mel, valid_frames = _mel_and_valid(given, whole, self.first)
        source = given("source", (1, whole, self.hop)).reshape(1, -1, FFT_HOP)
        stft, inverse_stft, envelope = _fourier_convs()

        def valid_at(x: Tensor) -> Tensor:
            return stretched(_middle(valid_frames, frames, whole), x.shape[3] // frames)

        def one_longer(valid: Tensor) -> Tensor:
            """Extend a mask by one step, as a centred STFT has one step more than the samples have hops."""
            return valid.combine("maximum", _step_later(valid))

        spectrum = stft(to_channels(source))
        spectrum = spectrum * one_longer(valid_at(spectrum))
        x = self.first(mel * valid_frames) * valid_frames
        for number, stage in enumerate(self.stages):
            with x.graph.scope(f"stage_{number}"):
                x = _middle(x, size + 2 * stage.context, frames)
                frames = size + 2 * stage.context
                x = stage.upsample(x.apply("leaky_relu", alpha=0.1))
                valid = valid_at(x)
                x = x * valid
                if stage is self.stages[-1]:  # the utterance gains a reflected step at its start
                    is_start = (valid - _step_later(valid)).apply("relu")
                    x, valid = _step_later(x) + _step_earlier(x, frames) * is_start, one_longer(valid)
                stride, kernel = stage.read_source.stride, stage.read_source.weight.shape[2]
                read = replace(stage.read_source, padding=(stride // 2, kernel - stride - stride // 2))
                x = stage.source_stack(read(_middle(spectrum, frames, whole)) * valid, valid) + x
                first, *others = (stack(x, valid) for stack in stage.stacks)
                x = sum(others, first) * (1 / len(stage.stacks))

        logarithms, angles = self.last(x.apply("leaky_relu", alpha=0.01)).split(1, BINS, BINS)
        magnitudes = logarithms.combine("minimum", math.log(_LARGEST_MAGNITUDE)).apply("exp") * valid
        angles = angles.apply("sin")
        sound = inverse_stft(concat([magnitudes * angles.apply(part) for part in ("cos", "sin")], 1))
        sound = sound.combine("real_div", envelope(valid).combine("maximum", 0.5))  # it is 0 only in padding
        sound = _middle(sound, size, frames).apply("clip", alpha=-_LOUDEST, beta=_LOUDEST)
        return {"sound": sound.transpose(0, 3, 2, 1).reshape(1, size, self.hop)}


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
        snake = Snake(weights.take(f"activations{side}.{number}.alpha", width))
        return snake, replace(conv, dilation=dilation)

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
    """Read HiFT's pitch predictor and its vocoder, for `bands` mel bands."""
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

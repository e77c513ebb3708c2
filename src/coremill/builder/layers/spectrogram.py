"""Log-mel features inside a package. The graph must be fp32, as much of the power is below fp16's range."""

import math

import numpy as np

from coremill.builder.graph import Tensor
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.linear import Linear, to_channels
from coremill.formats.manifest.recipes import LogMel
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor
from coremill.media.log_mel import mel_filters


def _fourier(mel: LogMel, hops: int) -> Conv1d:
    """Over columns of one hop each. It gives every frequency's real part, and then the imaginary ones."""
    waves = np.fft.rfft(np.diag(np.hanning(mel.window + 1)[:-1]), axis=0)
    rows = np.pad(np.vstack([waves.real, waves.imag]), ((0, 0), (0, hops * mel.hop - mel.window)))
    kernel = rows.reshape(-1, hops, mel.hop).swapaxes(1, 2).astype(np.float32)
    return Conv1d(LazyTensor.of("(Fourier basis)", kernel), part=Part.EXACT, padding=(0, 0))


def spectrogram(samples: Tensor, bands: int, mel: LogMel) -> Tensor:
    """From a whole number of hops to (1, bands, 1, frames)."""
    assert mel.decades and not mel.last_frame
    (length,), hops, before = samples.shape, -(-mel.window // mel.hop), mel.window // 2
    added = (hops - 1) * mel.hop
    pad = {"pad": [0, 0, 0, 0, before, added - before], "mode": "reflect", "constant_val": 0.0}
    padded = samples.reshape(1, 1, length).rearranged("pad", (1, 1, length + added), **pad)
    parts = _fourier(mel, hops)(to_channels(padded.reshape(1, -1, mel.hop)))
    real, imaginary = (parts * parts).split(1, *[parts.shape[1] // 2] * 2)
    filters = LazyTensor.of(
        "(mel filters)", mel_filters(bands, mel.window, mel.sample_rate).astype(np.float32)
    )
    power = Linear(filters, part=Part.EXACT)(real + imaginary).combine("maximum", mel.floor)
    levels = power.apply("log", epsilon=1e-45) * (1 / math.log(10))
    return (levels.combine("maximum", levels.largest(3).largest(1) - mel.decades) + mel.offset) * (
        1 / mel.scale
    )

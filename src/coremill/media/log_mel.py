"""Log-mel spectrograms, with Slaney's mel filters."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from coremill.formats.manifest.recipes import LogMel
from coremill.formats.tensors import Array

# The scale is linear up to the knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)


_FRAMES_AT_ONCE = 1000


@cache
def mel_filters(bands: int, window: int, rate: int) -> Array:
    """Return the mel filter bank as [bands, frequencies], with triangles of equal area."""
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_LOG * np.log(rate / 2 / _KNEE_HERTZ), bands + 2)
    edges = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    )
    hertz, corners = np.fft.rfftfreq(window, 1 / rate), sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, corner, [0, 2 / (corner[2] - corner[0]), 0]) for corner in corners])


def log_mel(samples: Array, bands: int, mel: LogMel) -> Array:
    """Return the log-mel spectrogram of samples, as float32 [bands, frames]."""
    padded = np.pad(np.pad(samples, (0, max(0, mel.min_samples - len(samples)))), mel.window // 2, "reflect")
    frames = sliding_window_view(padded, mel.window)[:: mel.hop][: mel.frame_count(len(samples))]
    hann = np.hanning(mel.window + 1)[:-1]
    filters = mel_filters(bands, mel.window, mel.sample_rate)
    levels = np.empty((bands, len(frames)), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        power = np.abs(np.fft.rfft(frames[some] * hann)) ** 2
        levels[:, some] = np.log10(np.maximum(filters @ power.T, mel.floor))
    if mel.decades:
        np.maximum(levels, levels.max() - mel.decades, out=levels)
    return np.asarray((levels + mel.offset) / mel.scale)

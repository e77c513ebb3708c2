"""Log-mel features."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from coremill.formats.manifest.recipes import LogMel
from coremill.formats.mel_filters import mel_filters
from coremill.formats.tensors import Array

_FRAMES_AT_ONCE = 1000


def log_mel(samples: Array, bands: int, mel: LogMel) -> Array:
    """float32 [bands, frames]"""
    padded = np.pad(np.pad(samples, (0, max(0, mel.min_samples - len(samples)))), mel.window // 2, "reflect")
    frames = sliding_window_view(padded, mel.window)[:: mel.hop][: mel.frame_count(len(samples))]
    hann = np.hanning(mel.window + 1)[:-1]
    filters, levels = (
        mel_filters(bands, mel.window, mel.sample_rate),
        np.empty((bands, len(frames)), np.float32),
    )
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        power = np.abs(np.fft.rfft(frames[some] * hann)) ** 2
        levels[:, some] = np.log10(np.maximum(filters @ power.T, mel.floor))
    if mel.decades:
        np.maximum(levels, levels.max() - mel.decades, out=levels)
    return np.asarray((levels + mel.offset) / mel.scale)

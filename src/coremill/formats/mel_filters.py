"""Slaney's mel bands, for a host that computes features and for a package that does."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from coremill.formats.tensors import Array

# The scale is linear up to the knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)


@cache
def mel_filters(bands: int, window: int, rate: int) -> Array:
    """[bands, frequencies]: triangles of equal area."""
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_LOG * np.log(rate / 2 / _KNEE_HERTZ), bands + 2)
    edges = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    )
    hertz, corners = np.fft.rfftfreq(window, 1 / rate), sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, corner, [0, 2 / (corner[2] - corner[0]), 0]) for corner in corners])

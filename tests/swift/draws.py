"""Give Python the random draws of the Swift package, so that seeded results can be compared."""

import math
from unittest import mock

import numpy as np

_MASK = 2**64 - 1


class SplitMix64:
    """Stands in for numpy's generator, with the two methods that sampling and the vocoder call."""

    def __init__(self, seed=None):
        self._state = seed or 0

    def random(self):
        self._state = (self._state + 0x9E3779B97F4A7C15) & _MASK
        bits = (self._state ^ self._state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
        return ((bits ^ bits >> 31) >> 11) / 2**53

    def standard_normal(self, count):
        pairs = ((self.random(), self.random()) for _ in range(count))
        return np.array([math.sqrt(-2 * math.log(1 - u)) * math.cos(2 * math.pi * v) for u, v in pairs])


def swifts_draws():
    """Return a context in which each generator that Python makes draws what Swift's would."""
    return mock.patch.object(np.random, "default_rng", SplitMix64)

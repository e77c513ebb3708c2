"""Which language each stretch gets."""

import numpy as np
import pytest

from coremill.transcription.languages import Guess, LanguageTracker
from coremill.transcription.stretches import Stretch
from tests.support.speech import RATE


def languages(*windows, together=Guess("fr", 0.3)):  # noqa: B008
    """Each stretch is its start and end in seconds, and the model's guess."""
    tracker, found = LanguageTracker(), []
    for window in windows:
        stretches = [Stretch(0, np.empty(0), round(a * RATE), round(b * RATE)) for a, b, *_ in window]
        guesses = [Guess(*each[2:]) for each in window]
        whole = guesses[0] if len(window) == 1 else together
        for language, run in tracker.runs(stretches, guesses.__getitem__, lambda whole=whole: whole):
            found += [language] * len(run)
    return found


@pytest.mark.parametrize(("start", "expected"), [(3.4, "en"), (5, "de")])
def test_a_short_stretch_goes_with_its_nearer_neighbour(start, expected):
    window = [(0, 3, "en", 0.9), (start, start + 0.6, "ja", 1), (6, 9, "de", 0.9)]
    assert languages(window) == languages(window[:1], window[1:]) == ["en", expected, "de"]


def test_a_doubtful_stretch_keeps_the_language_of_an_earlier_window():
    windows = [(0, 3, "en", 0.9)], [(40, 50, "cy", 0.6)], [(60, 61.5, "cy", 0.9)], [(70, 71.5, "de", 0.99)]
    assert languages(*windows) == ["en", "en", "en", "de"]


def test_a_doubtful_first_guess_does_not_last():
    assert languages([(0, 0.5, "en", 1), (1, 1.5, "en", 1)], [(40, 43, "de", 0.5)]) == ["fr", "fr", "de"]
    assert languages([(0, 3, "cy", 0.5), (4, 9, "en", 0.9)]) == ["en", "en"]

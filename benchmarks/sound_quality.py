"""How close the sound is to that of Kanade's own modules, with random weights of the true shapes."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soxr

import coremill
from benchmarks.speech import save_pico
from benchmarks.support.figures import Figure
from coremill.bundle import open_runner
from coremill.formats.tensors import Array
from coremill.media import audio
from coremill.pipelines.plapre.run.sound import SoundMaker
from tests.pipelines.plapre import test_parity as parity
from tests.support.converting import convert_plain
from tests.support.sound import HOP, RATE, TRUE, save_sound, some_codes, some_voice

COUNTS, CONTROL_COUNT = (1, 65, 500), 75  # of indices


def _against_upstream(name: str, path: Path, engine: str, exact: SoundMaker) -> Iterator[Figure]:
    ours, bundle = parity.maker(path, engine), coremill.load(path, engine)
    worst = max(parity.mel_errors(ours, count, "true")[1] for count in parity.CODES[:4])
    yield Figure(f"{name}: mel, in its worst frame", 100 * worst, "%")
    worst = max(parity.voice_error(bundle, length, "true") for length in parity.SAMPLES[:2])
    yield Figure(f"{name}: voice vector", 100 * worst, "%")
    vocoded = (parity.likeness(parity.vocoded(ours, n), f"sound_{n}", "true") for n in parity.FRAMES[:3])
    yield Figure(f"{name}: sound from the same mel, 1 - correlation", 1 - min(vocoded))
    for source, leader in (("fp32's", exact), ("its own", ours)):
        found = []
        for count in COUNTS:
            mel, leading = (each.mel(some_codes(count), some_voice()) for each in (ours, leader))
            sound = ours.samples(mel, leader.source(leader.pitch(leading)))
            found.append(parity.likeness(sound, f"spoken_{count}", "true"))
        yield Figure(f"{name}: sound from indices with {source} source, 1 - correlation", 1 - min(found))


def _decibels(sound: Array) -> Array:
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    bands = mel_filter_bank(201, 80, 0, audio.RATE / 2, audio.RATE, "slaney", "slaney")
    sound = soxr.resample(sound, RATE, audio.RATE)
    return spectrogram(sound, window_function(400), 400, 160, power=2, mel_filters=bands, log_mel="dB")


def _controls(rounded: SoundMaker, exact: SoundMaker, reseeded: SoundMaker) -> Iterator[Figure]:
    """Set what fp16 does to the sound beside changes that nobody would hear."""
    mel, rounded_mel = (each.mel(some_codes(CONTROL_COUNT), some_voice()) for each in (exact, rounded))
    pitch, rounded_pitch = exact.pitch(mel), rounded.pitch(rounded_mel)
    expected, shifted = exact.samples(mel, exact.source(pitch)), pitch.copy()
    shifted[0] += 0.22 * RATE / HOP  # the phase is the pitch's sum
    yield Figure("fp16 weights: pitch error, RMS", np.sqrt(np.mean((rounded_pitch - pitch) ** 2)), "Hz")
    for name, sound in {
        "fp16 weights": rounded.samples(rounded_mel, rounded.source(rounded_pitch)),
        "The phase moved by 0.22 cycle": exact.samples(mel, exact.source(shifted)),
        "The pitch raised by 5 cents": exact.samples(mel, exact.source(pitch * 2 ** (5 / 1200))),
        "Other noise": exact.samples(mel, reseeded.source(pitch)),
    }.items():
        yield Figure(f"{name}: correlation", np.corrcoef(sound, expected)[0, 1])
        yield Figure(f"{name}: mel difference", np.abs(_decibels(sound) - _decibels(expected)).mean(), "dB")


def run(scratch: Path) -> Iterator[Figure]:
    warnings.simplefilter("ignore", coremill.CoremillWarning)  # the shortest recording has little of a voice
    model, sources = save_pico(scratch / "pico"), save_sound(scratch, TRUE)
    half, full = (
        convert_plain(model, scratch / precision, context=16, precision=precision, **sources).path
        for precision in ("fp16", "fp32")
    )
    exact = parity.maker(full)
    yield from _against_upstream("fp32 on portable", full, "portable", exact)
    for engine in ("portable", "fp16"):
        yield from _against_upstream(f"fp16 on {engine}", half, engine, exact)
    yield from _controls(parity.maker(half), exact, SoundMaker(open_runner(full, "portable"), seed=1))

"""The voice detector, held against Silero's own model, and the stretches that its probabilities become."""

import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import coremill
from benchmarks.support import recordings
from coremill.bundle import open_runner
from coremill.formats.manifest.recipes import SpeechRules
from coremill.media.audio import read_samples
from coremill.transcription.detector import BLOCK, FRAME, FRAMES
from coremill.transcription.detector.build import WEIGHTS
from coremill.transcription.detector.run import SHIPPED, VoiceDetector
from coremill.transcription.stretches import StretchFinder
from tests.support.apple import assert_apple_agrees
from tests.support.speech import RATE, clip, no_speech, room, spoken, voice
from tools.ship_detector import COPIES, write_detector

SILERO = Path(importlib.util.find_spec("silero_vad").origin).parent  # importing it sets torch's threads
RULES = SpeechRules()


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_copy_is_built_from_sileros_own_file(whisper_bundle, asr_bundle, tmp_path):
    assert WEIGHTS.read_bytes() == (SILERO / "data" / WEIGHTS.name).read_bytes()
    write_detector(tmp_path)
    for copy in COPIES:
        assert files_in(copy) == files_in(tmp_path), "Run `python -m tools.ship_detector`."
    for bundle in (whisper_bundle, asr_bundle):
        assert files_in(bundle / "detector.mlpackage/Data") == files_in(tmp_path / "detector.mlpackage/Data")
        assert "Silero Team" in (bundle / "detector_LICENSE").read_text()


@pytest.mark.slow
def test_coremltools_agrees(tmp_path):
    assert_apple_agrees(
        shutil.copytree(SHIPPED, tmp_path / "copy") / "detector.mlpackage", tmp_path / "apple"
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("engine", "mean_error"), [("portable", 0.002), ("ane-sim", 0.005)])
def test_its_decisions_are_sileros(engine, mean_error):
    """Rounding the weights moves Silero's own results by 0.001. Rounding the LSTM's steps too triples that."""
    speech = [*(voice(8, seed) for seed in range(4)), *map(read_samples, recordings.transcripts())]
    sound = np.concatenate([*speech, no_speech(24), *(each * 0.03 for each in speech[3:7]), room(2, -60)])
    blocks = sound[: len(sound) // BLOCK * BLOCK].reshape(-1, BLOCK)
    reference = torch.jit.load(SILERO / "data/silero_vad.jit")
    expected = reference.audio_forward(torch.tensor(blocks.reshape(1, -1)), RATE)[0].numpy()
    ours = np.concatenate(list(map(VoiceDetector(open_runner(SHIPPED, engine)), blocks)))
    assert 0.2 < (expected >= 0.5).mean() < 0.8
    assert ((ours >= 0.5) == (expected >= 0.5)).mean() >= 0.99 and np.abs(ours - expected).mean() < mean_error


def test_no_model_runs_where_nobody_speaks(whisper_bundle, asr_bundle):
    sound = np.concatenate([no_speech(6), clip(1), spoken(-1)])
    for bundle in (whisper_bundle, asr_bundle):
        transcript = coremill.load(bundle).transcribe(sound)
        assert (transcript.text, transcript.language, transcript.segments, transcript.duration) == (
            "",
            None,
            (),
            8,
        )


def find(probabilities, pieces=1, longest=30 * RATE, samples=None):
    """The stretches of a recording whose every sample is its own place, unless `samples` are given."""
    blocks = iter(np.pad(probabilities, (0, -len(probabilities) % FRAMES)).reshape(-1, FRAMES))
    finder = StretchFinder(lambda _: next(blocks), RULES, RULES.pause, longest)
    samples = np.arange(len(probabilities) * FRAME, dtype=np.float32) if samples is None else samples
    return list(finder.stretches(np.array_split(samples, pieces), lambda _: None))


@pytest.mark.parametrize("seed", range(5))
def test_stretches_are_those_of_sileros_own_rules(seed):
    spec = importlib.util.spec_from_file_location("silero_rules", SILERO / "utils_vad.py")
    spec.loader.exec_module(silero := importlib.util.module_from_spec(spec))
    random = np.random.default_rng(seed)
    probabilities = np.repeat(random.choice([0.1, 0.4, 0.9], 150), random.integers(1, 14, 150))
    probabilities = np.pad(probabilities, (0, 20))
    # It measures a pause to the start of a frame, and keeps only speech that is longer than its limit.
    limits = {
        "min_silence_duration_ms": (RULES.pause - FRAME) / 16,
        "min_speech_duration_ms": RULES.shortest / 16 - 1,
    }
    expected = silero.get_speech_timestamps_from_probs(probabilities.tolist(), speech_pad_ms=0, **limits)
    for pieces in (1, 97):
        found, end = find(probabilities, pieces, 120 * RATE), 0
        assert [{"start": each.onset, "end": each.offset} for each in found] == expected != []
        for each in found:
            lead = RULES.lead if each.onset > RULES.opening else each.onset
            assert (each.start, each.end) == (max(end, each.onset - lead), each.offset + RULES.trail)
            np.testing.assert_array_equal(each.samples, np.arange(each.start, end := each.end))


def test_long_speech_is_cut_at_a_brief_pause_or_else_a_quiet_point():
    probabilities, samples = np.ones(600), np.ones(600 * FRAME, np.float32)
    probabilities[50:54] = probabilities[200:204] = 0  # only the second comes late enough
    samples[13 * RATE : 13 * RATE + RATE // 10] = 0
    found = find(probabilities, longest=8 * RATE, samples=samples)
    assert [each.end for each in found] == [202 * FRAME, pytest.approx(13.05 * RATE, abs=1), len(samples)]
    np.testing.assert_array_equal(np.concatenate([each.samples for each in found]), samples)

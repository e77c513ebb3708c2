"""`speak` with a bundle's own codec: files, seeds, streaming and voices from recordings."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr

import coremill
from coremill.pipelines.plapre.run.synthesizer import UtteranceMaker
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_refused, run
from tests.support.sound import RATE, recording, some_codes

pytestmark = pytest.mark.filterwarnings("ignore:.*was cut short")

TEXT, BRIEF = "Hej du. Hej igen.", {"max_tokens": 12, "seed": 1}
FLAGS = "--max-tokens=12", "--seed=1"


@pytest.fixture(scope="module")
def bundle(sound_bundle):
    return coremill.load(sound_bundle)


@pytest.mark.slow
def test_a_seed_repeats_the_samples_and_they_are_those_of_the_codes(bundle, plapre_bundles):
    speech = bundle.speak("Hej", voice="ida", **BRIEF)
    assert speech.codes == coremill.load(plapre_bundles["native"]).speak("Hej", voice="ida", **BRIEF).codes
    np.testing.assert_array_equal(speech.audio, bundle.speak("Hej", voice="ida", **BRIEF).audio, strict=True)
    np.testing.assert_array_equal(speech.audio, bundle.synthesize(speech.codes, voice="ida", seed=1))
    for other in ({"voice": "ida", "seed": 2}, {"voice": "ida"}, {"seed": 1}):
        assert not np.allclose(speech.audio, bundle.synthesize(np.uint16(speech.codes), **other), atol=1e-4)
    assert bundle.speak("Hej", sound=False, **BRIEF).audio is None


@pytest.mark.slow
def test_a_sentence_is_heard_before_the_next_is_begun(bundle, monkeypatch):
    whole, begun, say = bundle.speak(TEXT, split_sentences=True, **BRIEF), [], UtteranceMaker._say
    monkeypatch.setattr(UtteranceMaker, "_say", lambda *given: begun.append(given[1]) or say(*given))
    stream = bundle.stream_speech(TEXT, **BRIEF)
    first = next(stream)
    assert begun == ["Hej du."] and len(first.audio) == 960 * len(first.codes)
    (second,) = stream
    assert not second.audio[:2400].any() and len(second.audio) == 2400 + 960 * len(second.codes)
    np.testing.assert_array_equal(np.concatenate([first.audio, second.audio]), whole.audio)
    with pytest.raises(coremill.CoremillError, match="empty"):
        bundle.stream_speech(" ")


@pytest.mark.slow
def test_the_command_writes_sound_or_codes_or_streams(sound_bundle, bundle, tmp_path):
    expected = bundle.speak(TEXT, split_sentences=True, **BRIEF)
    for name in ("a.wav", "a.FLAC", "a.opus", "a.json"):
        assert (
            run("speak", sound_bundle, TEXT, "-o", tmp_path / name, "--split-sentences", *FLAGS).status == 0
        )
    assert json.loads((tmp_path / "a.json").read_text()) == expected.codes
    command = [sys.executable, "-m", "coremill", "speak", sound_bundle, TEXT, "-o", "-", *FLAGS]
    piped = io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)
    for file in (tmp_path / "a.wav", tmp_path / "a.FLAC", piped):
        samples, rate = soundfile.read(file)
        assert rate == RATE
        np.testing.assert_allclose(samples, expected.audio, atol=2**-15)
    assert soundfile.info(tmp_path / "a.opus").frames == len(expected.audio)
    assert_refused(run("speak", sound_bundle, TEXT, "-o", "-", "--json"), "without --json")


@pytest.mark.parametrize("format", ["mp3", "opus"])
def test_a_lossy_file_keeps_a_voice_in_time(format):
    samples = recording(RATE)
    read, rate = soundfile.read(io.BytesIO(coremill.encode_sound(samples, RATE, format)))
    assert rate == RATE and np.corrcoef(read, samples)[0, 1] > 0.98


@pytest.mark.slow
def test_a_recording_in_any_file_gives_its_voice(sound_bundle, bundle, tmp_path):
    samples = recording(2 * RATE)
    vector, stereo = bundle.encode_voice(samples), np.outer(soxr.resample(samples, RATE, 44100), [1.5, 0.5])
    soundfile.write(tmp_path / "voice.wav", samples, RATE)
    soundfile.write(tmp_path / "voice.flac", stereo, 44100)
    soundfile.write(tmp_path / "voice.aiff", samples, RATE)
    for file in tmp_path.iterdir():
        assert np.linalg.norm(bundle.encode_voice(file) - vector) < 0.01 * np.linalg.norm(vector)
        np.testing.assert_array_equal(
            bundle.synthesize([5], speaker=file, seed=0),
            bundle.synthesize([5], speaker=bundle.encode_voice(file), seed=0),
        )
    assert run("speak", sound_bundle, "Hej", "-o", tmp_path / "a.wav", "--speaker", file, *FLAGS).status == 0
    heard = bundle.speak("Hej", speaker=bundle.encode_voice(file), **BRIEF).audio
    np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0], heard, atol=2**-15)


def test_a_quiet_recording_survives_fp16(sound_bundle, bundle):
    quiet = recording(RATE) / 30
    vector = bundle.encode_voice(quiet)
    rounded = coremill.load(sound_bundle, "ane-sim").encode_voice(quiet)
    assert np.linalg.norm(rounded - vector) < 0.02 * np.linalg.norm(vector)


@pytest.mark.slow
def test_a_recording_that_is_too_long_short_or_silent_is_named(bundle, tmp_path):
    soundfile.write(path := tmp_path / "voice.wav", samples := recording(25 * RATE), RATE)
    with pytest.warns(coremill.CoremillWarning, match="first 20.5 s"):
        np.testing.assert_allclose(
            bundle.encode_voice(path), bundle.encode_voice(samples[:491520]), atol=0.02
        )
    with pytest.warns(coremill.CoremillWarning, match="lasts 0.01 s"):
        bundle.encode_voice(samples[:240])
    for bad, cause in (
        (np.zeros(RATE), "silent"),
        (np.int16([1, 2]), "24000 Hz"),
        (np.zeros(0), "no samples"),
    ):
        with pytest.raises(coremill.CoremillError, match=cause):
            bundle.encode_voice(bad)
    path.write_bytes(b"\0\0\0\x20ftypM4A " + bytes(99))
    with pytest.raises(coremill.CoremillError, match="is damaged, or is not sound"):
        bundle.synthesize([1], speaker=path)


@pytest.mark.parametrize(
    ("codes", "cause"),
    [
        ([], "at least one"),
        ([[1]], "flat"),
        ([1.0], "whole"),
        ([[1], 2], "flat"),
        ([3, 12800], "12800.*12799"),
        ([-1], "-1"),
    ],
)
def test_bad_codes_are_refused(bundle, codes, cause):
    with pytest.raises(coremill.CoremillError, match=cause):
        bundle.synthesize(codes)


def test_a_bundle_without_a_codec_says_how_to_get_one(plapre_bundles, tiny_bundle):
    mute = coremill.load(plapre_bundles["native"])
    assert not mute.makes_sound and mute.speak("Hej", **BRIEF).audio is None
    for call in (lambda: mute.synthesize([1]), lambda: mute.stream_speech("Hej")):
        with pytest.raises(coremill.WrongTaskError, match="sound=True"):
            call()
    with pytest.raises(coremill.WrongTaskError, match="cannot speak"):
        coremill.load(tiny_bundle).synthesize([1])


def test_an_overflow_is_named_and_gives_no_sound(sound_bundle):
    with pytest.raises(coremill.CoremillError, match="codec gave NaN or infinity on the fp16 engine"):
        coremill.load(sound_bundle, "fp16").synthesize(some_codes(3), speaker=np.full(128, 6e4))


@pytest.mark.parametrize(
    ("change", "cause"), [({"reach": 512}, "twice reach"), ({"windows": [99]}, "codec_99")]
)
def test_a_damaged_recipe_is_refused(sound_bundle, tmp_path, change, cause):
    copy = shutil.copytree(sound_bundle, tmp_path / "copy")
    recipe = json.loads((copy / "coremill.json").read_text())["recipe"]
    edit_json(copy / "coremill.json", recipe=recipe | {"codec": recipe["codec"] | change})
    with pytest.raises(coremill.CoremillError, match=cause):
        coremill.load(copy).synthesize([1])

"""`coremill-swift transcribe` beside `coremill transcribe`, on files and live."""

import json
import shutil

import numpy as np
import pytest
import soxr

from benchmarks.support import recordings as clips
from coremill.media.audio import read_samples
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.mega_asr import recordings
from tests.support.speech import RATE, clip, spoken, voice
from tests.swift.comparing import assert_same, wav

pytestmark = pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")
LIVE = "--live", "--no-keep-up"


def pcm(samples, rate=RATE):
    return (soxr.resample(samples, RATE, rate).clip(-1, 1) * 32767).astype("<i2").tobytes()


def test_transcribe_with_sound_in_the_prompt(swift, original_asr, tmp_path):
    bundle = convert_plain(original_asr, tmp_path / "bundle", context=160).path
    files = [wav(tmp_path / "long.wav", clip(7.3)), wav(tmp_path / "short.wav", clip(0.01))]
    long, _ = assert_same(
        swift, "transcribe", bundle, *files, "--no-vad", "--max-tokens", 6, "--context-text", "<asr_text>"
    )
    assert len(long["segments"]) > 1
    assert_same(swift, "transcribe", bundle, files[1], "--no-vad", "--max-tokens", 6, "--language", "da")
    assert_refused(swift("transcribe", bundle, wav(tmp_path / "fast.wav", clip(1), 1000)), "1000 Hz")
    assert_refused(swift("transcribe", bundle, wav(tmp_path / "nan.wav", clip(1) * np.nan)), "NaN")


def test_a_piece_that_fills_the_context_is_halved_as_in_python(swift, original_asr, tmp_path):
    bundle = convert_plain(original_asr, tmp_path / "bundle", context=288).path
    asked = ["transcribe", bundle, wav(tmp_path / "clip.wav", clip(10)), "--no-vad", "--json"]
    ours, pythons = (
        [(each["start"], each["end"]) for each in done.json[0]["segments"]]
        for done in (swift(*asked), run(*asked))
    )
    assert ours == pythons and len(ours) == 2
    assert len(run(*asked, "--max-tokens", 1).json[0]["segments"]) == 1


def test_the_router_chooses_as_in_python(swift, mega_bundle, tmp_path):
    files = [wav(tmp_path / f"{route}.wav", samples) for route, samples in recordings().items()]
    found = assert_same(swift, "transcribe", mega_bundle, *files, "--no-vad", "--max-tokens", 4)
    assert [each["route"] for each in found] == list(recordings())
    assert_same(
        swift, "transcribe", mega_bundle, files[0], "--no-vad", "--max-tokens", 4, "--route", "adapted"
    )
    assert swift("self-test", mega_bundle).status == 0


@pytest.mark.parametrize(
    "options",
    [
        ["--no-fallback", "--word-times", "--carry-text", "--context-text", "Ada"],
        ["--no-timestamps", "--translate", "--language", "German"],
    ],
    ids=["times", "fallback"],
)
def test_transcribe_by_windows(swift, whisper_bundle, tmp_path, options):
    file = wav(tmp_path / "clip.wav", np.concatenate([clip(1.3), np.zeros(2 * RATE), clip(2.4, 1)]))
    (found,) = assert_same(
        swift, "transcribe", whisper_bundle, file, "--no-vad", "--max-tokens", 12, *options, within=0.01
    )
    assert len(found["segments"]) > 1


def test_whisper_follows_its_recipe(swift, whisper_bundle, tmp_path):
    bundle = shutil.copytree(whisper_bundle, tmp_path / "bundle")
    manifest = json.loads((bundle / "coremill.json").read_text())
    manifest["recipe"]["translates"] = True
    (bundle / "coremill.json").write_text(json.dumps(manifest))
    loud = wav(tmp_path / "loud.wav", clip(1) * 32768)
    asked = ["transcribe", bundle, loud, "--no-vad", "--max-tokens", 4, "--no-fallback", "--no-timestamps"]
    assert assert_same(swift, *asked) != assert_same(swift, *asked, "--no-translate")
    assert_refused(swift(*asked, "--context-text", "a" * 60), "this model takes 47")

    asked = ["transcribe", bundle, wav(tmp_path / "voice.wav", voice(1)), "--max-tokens", 4, "--no-fallback"]
    assert assert_same(swift, *asked)[0]["segments"]
    manifest["recipe"]["speech"]["shortest"] = 2 * RATE
    (bundle / "coremill.json").write_text(json.dumps(manifest))
    assert assert_same(swift, *asked)[0]["segments"] == []


@pytest.mark.parametrize("options", [["--word-times", "--format=srt"], ["--no-timestamps", "--format=vtt"]])
def test_whisper_hears_the_same_stretches(swift, whisper_bundle, tmp_path, options):
    files = wav(tmp_path / "a.wav", spoken(-1, 0.4, -3, 0.4, -2.5, 3)), wav(tmp_path / "tone.wav", clip(1))
    asked = "transcribe", whisper_bundle, *files, "--max-tokens", 8, "--no-fallback", *options
    speech, tone = assert_same(swift, *asked, within=0.01)
    assert len(speech["segments"]) > 2 and speech["subtitles"] and tone["segments"] == []


def test_qwen3_asr_hears_the_same_stretches_and_times_their_words(
    swift, asr_bundle, aligner_bundle, tmp_path
):
    asked = "transcribe", asr_bundle, wav(tmp_path / "a.wav", spoken(1.2, -0.6, 1.2, -3, 1)), "--word-times"
    (found,) = assert_same(swift, *asked, "--max-tokens", 24, "--aligner", aligner_bundle)
    assert len(found["segments"]) == 2 and all(each["words"] for each in found["segments"])
    assert_refused(swift(*asked), "needs an aligner")
    assert_refused(swift(*asked, "--aligner", asr_bundle), "cannot align words")


def test_live_text_is_pythons(swift, whisper_bundle, asr_bundle, mega_bundle):
    for bundle, seconds in ((whisper_bundle, 1.2), (asr_bundle, 4.6), (mega_bundle, 0.5)):
        asked = "transcribe", bundle, *LIVE, "--max-tokens", 8, "--no-fallback"
        (found,) = assert_same(swift, *asked, stdin=pcm(spoken(seconds, -1, 0.5)), within=0.01)
        assert len(found["segments"]) > 1
    assert found["route"] == "adapted"
    assert_refused(swift(*asked, stdin=b"RIFF" + bytes(40)), "bare 16-bit samples")


@pytest.fixture(scope="module")
def real_whisper(tmp_path_factory):
    if not clips.transcripts():
        pytest.skip(f"{clips.FOLDER} names no folder of recordings.")
    return convert_plain("openai/whisper-tiny", tmp_path_factory.mktemp("real") / "bundle").path


@pytest.mark.hub
def test_real_whisper_writes_pythons_text(optimised_swift, real_whisper, tmp_path):
    """The clips follow each other, so windows are packed and the language changes."""
    file = wav(tmp_path / "all.wav", np.concatenate(list(map(read_samples, clips.transcripts()))))
    asked = "transcribe", real_whisper, file, "--word-times"
    (found,) = assert_same(optimised_swift, *asked, within=0.045)  # two vectors
    assert {each["language"] for each in found["segments"]} == {"English", "German", "Spanish", "Japanese"}


@pytest.mark.hub
def test_real_whisper_writes_pythons_live_text(optimised_swift, real_whisper):
    (path,) = (path for path in clips.transcripts() if path.name.startswith("2412"))
    sound = pcm(read_samples(path)[: 8 * RATE], 44100)
    asked = "transcribe", real_whisper, *LIVE, "--sample-rate", 44100
    ours = optimised_swift(*asked, stdin=sound).out
    assert ours == run(*asked, stdin=sound).out and len(ours.splitlines()) > 1


@pytest.mark.hub
def test_real_whisper_gives_pythons_subtitles(optimised_swift, real_whisper, tmp_path):
    long = [read_samples(path) for path in clips.transcripts() if path.name.startswith(("8266", "fleurs-ja"))]
    asked = (
        "transcribe",
        real_whisper,
        wav(tmp_path / "a.wav", np.concatenate([long[0][: 13 * RATE], long[1]])),
    )
    ours = optimised_swift(*asked, "--format=srt", "--no-timestamps").out
    assert ours == run(*asked, "--format=srt", "--no-timestamps").out and ours.count("-->") > 3

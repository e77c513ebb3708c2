"""What live transcription does for any model: pieces, rates, falling behind, bad input and the command."""

import time

import numpy as np
import pytest
import soxr

import coremill
from coremill import CoremillError, Segment
from coremill.pipelines.whisper.run import WhisperSegmenter
from tests.support.commands import assert_refused, run
from tests.support.speech import RATE, spoken

SOUND = spoken(-0.5, 3, -1.5, 2)


class Echo:
    """A listener that keeps what it hears. A partial pass takes `cost` seconds on a clock of its own."""

    interval, longest = RATE // 2, 30 * RATE

    def __init__(self):
        self.passes, self.closed, self.cost, self.now = 0, [], 0, 0.0

    def revise(self, stretch):
        self.passes, self.now = self.passes + 1, self.now + self.cost
        return [], "so far"

    def close(self, stretches):
        for each in stretches:
            self.closed.append(each)
            yield Segment(each.onset / RATE, each.offset / RATE, "Said.", "English", [], "eos")


@pytest.fixture
def echo(monkeypatch):
    monkeypatch.setattr(WhisperSegmenter, "listener", lambda _: echo)
    return (echo := Echo())


@pytest.fixture(scope="module")
def bundle(whisper_bundle):
    return coremill.load(whisper_bundle)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
def test_a_stretch_is_final_soon_after_it_ends_at_any_rate(bundle, echo, rate):
    sound, live, fed, delays = soxr.resample(SOUND, RATE, rate), bundle.listen(rate), 0, []
    cuts = np.sort(np.random.default_rng(rate).integers(len(sound), size=200))
    for piece in np.split(sound, [0, *cuts]):
        fed += len(piece)
        delays += [fed / rate - segment.end for segment in live.feed(piece)]
    assert len(delays) == 1 and delays[0] < 1.1 and live.partial == "so far"
    before, transcript = live.segments, live.finish()
    assert transcript.segments[:1] == before and (transcript.text, live.partial) == ("Said. Said.", "")
    assert [time for s in transcript.segments for time in (s.start, s.end)] == pytest.approx(
        [0.5, 3.5, 5, 7], abs=0.15
    )
    assert transcript.duration == pytest.approx(7, abs=1e-3) and live.finish() == transcript


@pytest.mark.parametrize(("keep_up", "cost", "passes"), [(True, 0, 9), (True, 2, 3), (False, 2, 9)])
def test_a_slow_model_skips_partial_passes_and_loses_no_sound(
    bundle, echo, sound_is_speech, monkeypatch, keep_up, cost, passes
):
    monkeypatch.setattr(time, "perf_counter", lambda: echo.now)
    echo.cost, live = cost, bundle.listen(keep_up=keep_up)
    for piece in np.array_split(SOUND, 350):
        live.feed(piece)
    live.finish()
    assert echo.passes == passes
    heard = np.concatenate([each.samples for each in echo.closed])
    np.testing.assert_array_equal(heard[heard != 0], SOUND[SOUND != 0])


def test_integers_channels_and_loud_floats_are_the_same_sound(bundle, echo, sound_is_speech):
    whole = (SOUND / np.abs(SOUND).max() * 32767).astype(np.int16)
    for form in (whole / 32768, whole, np.stack([whole, whole], 1), whole.astype(np.float32)):
        live = bundle.listen()
        live.feed(form)
        live.finish()
        np.testing.assert_allclose(echo.closed[-1].samples, echo.closed[1].samples, atol=1e-4)


def test_bad_input_is_refused_and_loses_nothing(bundle, echo, tiny_bundle):
    live = bundle.listen()
    live.feed(SOUND[: 2 * RATE])
    for bad, cause in ((SOUND * np.nan, "NaN"), (np.zeros((2, 800)), "frames, channels"), (b"ab", "int16")):
        with pytest.raises(CoremillError, match=cause):
            live.feed(bad)
    assert live.finish().duration == 2 and len(live.segments) == 1
    with pytest.raises(CoremillError, match="has finished"):
        live.feed(SOUND)
    for option in ({"sample_rate": 0}, {"sample_rate": 44.1}, {"track": 1}, {"language": "Klingon"}):
        with pytest.raises(coremill.OptionError):
            bundle.listen(**option)
    with pytest.raises(coremill.WrongTaskError, match="cannot hear audio"):
        coremill.load(tiny_bundle).listen()


def test_an_interrupted_pass_loses_nothing(bundle, echo, monkeypatch):
    def interrupted(stretches):
        raise KeyboardInterrupt

    live = bundle.listen()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(echo, "close", interrupted)
        live.feed(SOUND)
    assert live.finish().text == "Said. Said."


def test_the_command_reads_standard_input(whisper_bundle, echo):
    data = (soxr.resample(SOUND, RATE, 48000) * 32767).astype("<i2").tobytes() + b"\0"
    asked = "transcribe", whisper_bundle, "--live", "--sample-rate=48000"
    assert run(*asked, stdin=data).out == "Said.\nSaid.\n"
    (result,) = run(*asked, "--json", "--format=srt", stdin=data).json
    assert (result["audio"], result["duration"], result["subtitles"].count("-->")) == ("-", 7, 2)
    assert (run(*asked).status, run(*asked).out) == (0, "")
    assert_refused(run(*asked, stdin=b"RIFF" + data), "bare 16-bit samples")
    assert_refused(run(*asked, "a.wav"), "not both")
    assert_refused(run("transcribe", whisper_bundle), "AUDIO")
    assert_refused(run("transcribe", whisper_bundle, "a.wav", "--sample-rate=8000"), "--live")
    assert_refused(run(*asked[:3], "--sample-rate=1"), "--sample-rate")

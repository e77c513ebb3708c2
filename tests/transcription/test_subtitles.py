"""Subtitles, as another library reads them."""

import html
from itertools import pairwise

import pysubs2
import pytest
import soundfile

import coremill
from coremill import Segment, Transcript, Word
from tests.support.chats import script
from tests.support.commands import assert_refused, run
from tests.support.speech import RATE, clip
from tests.support.whisper import END, spelled

LONG = (
    "The keeper climbed the stairs every evening, and wrote the wind and the weather in a log. Those logs are now "
    "the longest record of storms on that coast, and a student who read them all found that the worst came in March."
)


def cues(format, *segments):
    whole = tuple(Segment(start, end, text, None, [], "eos", *words) for start, end, text, *words in segments)
    return list(pysubs2.SSAFile.from_string(Transcript("", None, "eos", "", whole).subtitles(format), format))


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize(
    ("text", "columns"), [(LONG, 42), ("灯台守は毎晩、階段を上った。" * 9, 21), ("x" * 200, 42)]
)
def test_cues_are_short_in_order_and_lose_nothing(format, text, columns):
    found = cues(
        format, (3599.5, 3630, text), (3630, 3630, "Next"), (3630, 3631, " "), (3640, 3641.0004, "Last")
    )
    lines = [cue.plaintext.split("\n") for cue in found]
    assert all(len(each) <= 2 and max(map(len, each)) <= columns for each in lines)
    assert "".join("".join(cue.plaintext for cue in found).split()) == f"{text}NextLast".replace(" ", "")
    assert not any(line[0] in "、。" for each in lines for line in each)
    assert all(0 < cue.duration <= 7000 for cue in found) and all(
        a.end <= b.start for a, b in pairwise(found)
    )
    assert (found[0].start, found[-3].end, found[-1].end) == (3_599_500, 3_630_000, 3_641_000)


def test_cues_break_at_sentences_and_follow_word_times():
    starts = [0.3 * n + 5 * (n > 16) for n in range(len(LONG.split()))]
    words = tuple(Word(start, start + 0.3, text) for start, text in zip(starts, LONG.split(), strict=True))
    found = cues("srt", (0, words[-1].end, LONG, words))
    before, after = next(pair for pair in pairwise(found) if pair[1].plaintext.startswith("Those"))
    assert (before.end, after.start) == (5100, 10100)


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_text_stays_text(format):
    said = "<i>a</i> &amp; {\\an8}\n\n2\r\n00:00:05,000 --> 00:00:06,000\0 b\\Nc"
    written = Transcript("", None, "eos", "", (Segment(0, 2, said, None, [], "eos"),)).subtitles(format)
    number, times, *lines = written.removeprefix("WEBVTT\n\n").removesuffix("\n\n").split("\n")
    assert number == "1" and written.count("-->") == times.count("-->") == 1 and all(lines)
    shown = " ".join(lines)
    assert "<i>" not in shown and (format == "vtt" or "{\\" not in shown)
    shown = html.unescape(shown) if format == "vtt" else shown.replace("\u2060", "")
    assert shown.split() == said.replace("\0", "").split()


def test_the_command_writes_them(whisper_bundle, tmp_path, monkeypatch):
    soundfile.write(sound := tmp_path / "a.wav", clip(2), RATE)
    script(monkeypatch, [*spelled(0.1, " Good", 1.2, 1.3, " day", 1.9), END])
    srt = "1\n00:00:00,100 --> 00:00:01,200\nGood\n\n2\n00:00:01,300 --> 00:00:01,900\nday\n\n"
    assert run("transcribe", whisper_bundle, sound, "--no-vad", "--format=srt").out == srt
    both = run("transcribe", whisper_bundle, sound, sound, "--no-vad", "--format=vtt", "--json").json
    assert [each["subtitles"] for each in both] == ["WEBVTT\n\n" + srt.replace(",", ".")] * 2
    assert_refused(run("transcribe", whisper_bundle, sound, sound, "--format=srt"), "one file")
    with pytest.raises(coremill.OptionError, match="srt"):
        coremill.load(whisper_bundle).transcribe(sound).subtitles("ass")

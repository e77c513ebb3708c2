"""Whisper behind the voice detector: packed windows, stretches that it skips, languages, and live passes."""

import numpy as np
import pytest

import coremill
from benchmarks.support import recordings
from benchmarks.support.recordings import words_of
from coremill.checks.metrics import word_errors
from coremill.media.audio import read_samples
from coremill.pipelines.whisper.run.decoding import WindowDecoder
from coremill.pipelines.whisper.run.live import WhisperListener, final_words
from coremill.pipelines.whisper.run.reader import WindowReader
from coremill.pipelines.whisper.run.word_times import WordIds
from coremill.transcription.detector import BLOCK
from coremill.transcription.languages import Guess
from tests.support.converting import convert_plain
from tests.support.speech import RATE, clip, no_speech, room, spoken
from tests.support.whisper import FIRST_TIME, IDS, save_whisper, spelled, timed

TWO_APART = spoken(
    -4.8, 3.2, -16, 3.2, -4, sound=clip
)  # packed, they run from 0.9 to 4.1, and from 5.2 to 8.4


@pytest.fixture(scope="module")
def long_whisper(tmp_path_factory):
    """With a window of 12 s."""
    folder = tmp_path_factory.mktemp("long-whisper")
    save_whisper(folder, max_source_positions=600, vocab_size=FIRST_TIME + 601, max_target_positions=224)
    settings = folder / "generation_config.json"
    settings.write_text(settings.read_text().replace('timestamp_index": 10', 'timestamp_index": 50'))
    return coremill.load(convert_plain(folder, folder.with_name("long-whisper-bundle"), batch=16).path)


@pytest.fixture
def bundle(long_whisper, sound_is_speech):
    return long_whisper


def seconds_heard(script):
    return [round(len(each) / RATE, 1) for each in script.heard]


def test_stretches_share_a_window_and_times_stay_the_files(bundle, script):
    script.replies = [spelled(0, " The first", 4.6, 4.6, " And then", 7, 7, " more", 8.6)]
    transcript = bundle.transcribe(TWO_APART, language="en")
    assert timed(transcript) == [(4.8, 8, "The first"), (24, 25.8, "And then"), (25.8, 27.2, "more")]
    assert (seconds_heard(script), transcript.duration) == ([8.6], 31.2)


def test_words_stay_within_their_speech(bundle, script):
    script.replies = [spelled(0, " The first one", 4.6, 4.6, " and the next", 8.6)]
    segments = bundle.transcribe(TWO_APART, language="en", word_times=True).segments
    for segment, (start, end) in zip(segments, [(4.8, 8), (24, 27.2)], strict=True):
        times = [start, *(time for word in segment.words for time in (word.start, word.end)), end]
        assert len(segment.words) == 3 and times == sorted(times)


@pytest.mark.parametrize(
    ("first", "heard"),
    [
        (spelled(0, " The first", 4.2), [8.6, 4.3]),
        (spelled(0, " The first", 4.2, 4.2, " Oh", 8.6), [8.6, 4.3]),
        (spelled(0, " Oh", 1, 5, " The second", 8.6), [8.6, 4.3, 4.3]),
        (spelled(0, " The first and the second", 8.6), [8.6, 4.3, 4.3]),
    ],
    ids=["no text", "too little", "the first is skipped", "across a long pause"],
)
def test_a_stretch_without_its_own_text_is_heard_again(bundle, script, first, heard):
    again = [spelled(0.9, " The first", 4.1), spelled(0.9, " The second", 4.1)]
    script.replies = [first, *again[3 - len(heard) :]]
    assert timed(bundle.transcribe(TWO_APART, language="en")) == [
        (4.8, 8, "The first"),
        (24, 27.2, "The second"),
    ]
    assert seconds_heard(script) == heard


def test_a_long_stretch_whose_text_stops_early_is_heard_in_halves(bundle, script):
    script.replies = [
        spelled(0, " Only the start", 3),
        spelled(0, " Only the start"),
        spelled(0, " and the rest"),
    ]
    first, second = bundle.transcribe(clip(9), language="en").segments
    assert (first.start, first.end, second.end, second.text) == (0, second.start, 9, "and the rest")


def test_a_long_segment_whose_words_leave_a_stretch_out_is_heard_again(bundle, script, monkeypatch):
    aligned = coremill.Word(0, 1.2, "The"), coremill.Word(1.2, 2.4, "first"), coremill.Word(2.4, 3.2, "one")
    monkeypatch.setattr(WindowReader, "words", lambda *_: [aligned])
    script.replies = [
        spelled(0, " The first one, only", 10),
        spelled(0, " The first", 3.4),
        spelled(0, " The second", 7),
    ]
    assert bundle.transcribe(spoken(3.2, -1, 6.4, sound=clip), language="en").text == "The first The second"


def test_a_soft_stretch_is_raised_towards_the_loudest(bundle, script):
    script.replies = [spelled(0, " The first", 3.4, 3.4, " The second", 7.5)]
    bundle.transcribe(np.concatenate([clip(3.2), spoken(-3.2), clip(3.2) / 100]), language="en")
    np.testing.assert_array_equal(script.heard[0][: len(clip(3.2))], clip(3.2))
    np.testing.assert_allclose(script.heard[0][-len(clip(3.2)) :], clip(3.2) / 3, atol=1e-6)


def test_without_times_no_window_runs_across_a_long_pause(bundle, script):
    script.replies = [spelled("The first"), spelled("The second")]
    transcript = bundle.transcribe(TWO_APART, language="en", timestamps=False)
    assert timed(transcript) == [(4.8, 8, "The first"), (24, 27.2, "The second")] and len(script.heard) == 2


def test_each_language_gets_a_window_unless_one_was_set(bundle, script, monkeypatch):
    guesses = iter(["en", "de"])
    monkeypatch.setattr(WindowDecoder, "guess_language", lambda *_: Guess(next(guesses), 0.9))
    script.replies = [spelled(0, " The first", 4.2), spelled(0, " Das zweite", 4.2)]
    assert [each.language for each in bundle.transcribe(TWO_APART).segments] == ["English", "German"]
    assert [prompt[1] for prompt in script.prompts] == [IDS["en"], IDS["de"]]


def test_a_stream_gives_segments_before_the_rest_is_heard(bundle, script):
    script.replies = [spelled(0, " The first one", 7.2), spelled(0, " The second one", 8)]
    stream = bundle.stream_transcript(spoken(7, -3, 7, sound=clip), language="en")
    assert (next(stream).text, stream.text, len(script.heard)) == ("The first one", "The first one", 1)
    assert stream.result().text == "The first one The second one"


def listen(bundle, script, sound, *replies):
    """Returns what became final and the partial text after each pass, and the transcript."""
    script.replies = [spelled(each) if isinstance(each, str) else spelled(*each) for each in replies]
    live, seen = bundle.listen(language="en", keep_up=False), []
    for start in range(0, len(sound), BLOCK):
        left = len(script.replies)
        final = [segment.text for segment in live.feed(sound[start : start + BLOCK])]
        seen += [(final, live.partial)] * (len(script.replies) < left)
    transcript = live.finish()
    assert not script.replies
    return seen, transcript


def test_a_sentence_is_final_when_two_passes_agree_and_it_starts_the_later_replies(bundle, script):
    replies = (
        "Mr. Lee",
        "Mr. Lee sad.",
        "Mr. Lee sat. He",
        "Mr. Lee sat. He ate",
        " He ate it",
        " He ate it all.",
    )
    seen, transcript = listen(bundle, script, clip(2.7), *replies)
    assert seen == [
        ([], "Mr. Lee"),
        ([], "Mr. Lee sad."),
        ([], "Mr. Lee sat. He"),
        (["Mr. Lee sat."], "He ate"),
        ([], "He ate it"),
    ]
    first, second = transcript.segments
    assert transcript.text == "Mr. Lee sat. He ate it all." and (first.start, second.end) == (0, 2.7)
    assert first.end == second.start
    for prompt in script.prompts[-2:]:
        assert prompt[3:] == [IDS["notimestamps"], *spelled("Mr. Lee sat.")]


def test_the_full_stop_that_whisper_writes_at_a_short_pause_ends_no_sentence(bundle, script):
    sound = spoken(0.64, -0.384, 0.3, sound=clip)
    seen, transcript = listen(bundle, script, sound, "Wel", "Well.", (0, "Well, go.", 1.3))
    assert seen[1] == ([], "Well.") and transcript.text == "Well, go."


def test_speech_that_the_model_leaves_out_after_final_words_is_heard_alone(bundle, script, monkeypatch):
    monkeypatch.setattr(WhisperListener, "_spans", lambda *_: [(0, RATE // 2)])
    seen, transcript = listen(bundle, script, clip(1.7), "Well.", "Well.", "Well.", (), (0, "Go.", 1))
    assert seen == [([], "Well."), ([], "Well."), (["Well."], "")]
    assert transcript.text == "Well. Go." and seconds_heard(script)[-1] == 1.2


@pytest.mark.parametrize(
    ("text", "agreed", "length", "offset", "final"),
    [
        ("Go. Now", 1, 1.5, 1.5, 1),
        ("Go. Now", 0, 1.5, 1.5, 0),
        ("Go. Now", 0, 1.8, 1.8, 1),  # it has waited long enough
        ("Mr. Lee", 1, 9, 9, 0),
        ("Go now.", 2, 2.8, 2.8, 2),
        ("Go now.", 1, 2.8, 2.8, 0),
        ("Go now.", 2, 2.8, 2.3, 0),  # only a pause follows, which ends the stretch if it lasts
        ("Go, now", 1, 9, 9, 0),
        ("Go, ~now", 0, 1.8, 1.8, 1),
        ("Go, ~now", 1, 1.5, 1.5, 0),
        ("Go ~now", 1, 9, 9, 0),
        ("Go. Now. Run", 0, 2.8, 2.8, 2),
    ],
)
def test_which_words_become_final(text, agreed, length, offset, final):
    """Each word has a second. A ~ is a pause in its first 0.3 s."""
    words = [WordIds(word.lstrip("~"), at + 1, range(at, at + 1)) for at, word in enumerate(text.split())]
    spans = [((at + 0.3 * (word[0] == "~")) * RATE, (at + 1) * RATE) for at, word in enumerate(text.split())]
    assert final_words(words, spans, agreed, length * RATE, offset * RATE) == final


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    if not recordings.transcripts():
        pytest.skip(f"{recordings.FOLDER} names no folder of recordings.")
    return coremill.load(
        coremill.convert("openai/whisper-tiny", tmp_path_factory.mktemp("real") / "tiny").path
    )


@pytest.mark.hub
def test_real_whisper_keeps_a_soft_voice_and_a_second_language_and_nothing_else(real):
    said = {path.name[:9]: (read_samples(path), text) for path, text in recordings.transcripts().items()}
    (loud, first), (soft, second), (german, _) = (
        said[name] for name in ("1272-1281", "jfk.flac", "fleurs-de")
    )
    segments = real.transcribe(
        np.concatenate([no_speech(30), loud, soft * 0.03, german, room(20, -40)])
    ).segments
    english = " ".join(each.text for each in segments if each.language == "English")
    assert word_errors(words_of(english), words_of(f"{first} {second}")) <= 1
    assert "Höhle" in " ".join(each.text for each in segments if each.language == "German")
    assert segments[0].start > 30 and segments[-1].end < 30 + sum(map(len, (loud, soft, german))) / RATE


@pytest.mark.hub
def test_real_whisper_keeps_soft_speech_between_loud(real):
    clips, said = zip(*list(recordings.transcripts().items())[:3], strict=True)
    sound = np.concatenate(
        [read_samples(path) * gain for path, gain in zip(clips, (1, 0.03, 1), strict=True)]
    )
    assert recordings.word_error([real.transcribe(sound).text], [" ".join(said)]) < 8

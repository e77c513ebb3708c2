"""Qwen3-ASR behind the voice detector, on files and live."""

import numpy as np
import pytest

import coremill
from coremill.pipelines.qwen3_asr.run.decoding import PieceDecoder
from coremill.runtime.session import Session
from tests.support.speech import ASR_IDS, RATE, clip, spoken

END = ASR_IDS["<|im_end|>"]
pytestmark = pytest.mark.usefixtures("sound_is_speech")


class Script:
    """Each reply is the next text. It keeps each one's seconds of sound, and its prompt after the chat's turn."""

    def __init__(self, monkeypatch, bundle):
        self.replies, self.asked, tokenizer = [], [], bundle._runner.tokenizer
        generate, prompt = Session.generate, PieceDecoder.prompt

        def noted(decoder, samples, *given):
            tokens = prompt(decoder, samples, *given)
            opening = tokenizer.decode(tokens.ids.tolist()).partition("assistant\n")[2]
            self.asked.append((round(len(samples) / RATE, 1), opening))
            return tokens

        def scripted(session, logits, *_):
            ids = iter(tokenizer.encode(self.replies.pop(0)))
            for id, row in generate(session, logits, lambda _: next(ids, END)):
                yield id, np.float32(99) * (np.arange(len(row)) == id)

        monkeypatch.setattr(PieceDecoder, "prompt", noted)
        monkeypatch.setattr(Session, "generate", scripted)


@pytest.fixture(scope="module")
def bundle(asr_bundle):
    return coremill.load(asr_bundle)


@pytest.fixture
def script(monkeypatch, bundle):
    return Script(monkeypatch, bundle)


def timed(transcript):
    return [(round(s.start, 1), round(s.end, 1), s.language, s.text) for s in transcript.segments]


def test_a_segment_ends_at_a_long_pause_or_a_change_of_language(bundle, script, monkeypatch):
    monkeypatch.setattr(
        "coremill.pipelines.qwen3_asr.run.decoding._MOST_HEADING_TOKENS", 32
    )  # a letter is a token
    english, danish = "language English<asr_text>", "language Danish<asr_text>"
    script.replies = [english, english, danish, "The first two", "Den tredje", english, "Ja"]
    transcript = bundle.transcribe(spoken(2, -0.5, 2, -1, 2, -5, 0.5, sound=clip))
    assert timed(transcript) == [
        (0, 4.5, "English", "The first two"),
        (5.5, 7.5, "Danish", "Den tredje"),
        (12.5, 13, "Danish", "Ja"),  # too short to have a language of its own
    ]
    assert [opening for _, opening in script.asked if opening] == [english, danish, danish]


def test_stretches_with_too_little_text_are_heard_apart(bundle, script):
    script.replies = ["Oh", "The first", "The second"]
    transcript = bundle.transcribe(spoken(2, -1, 2, sound=clip), language="en")
    assert timed(transcript) == [(0, 2, "English", "The first"), (3, 5, "English", "The second")]


def test_live_passes_follow_qwens_own_method(bundle, script):
    """As `streaming_transcribe` in QwenLM/Qwen3-ASR at 7c6daf7, qwen_asr/inference/qwen3_asr.py."""
    heading = "language Chinese<asr_text>"
    script.replies = [heading + "a", heading + "one 12345", "灯台守", "台守 ok!"]
    live, partials = bundle.listen(keep_up=False), []
    for piece in np.array_split(clip(7), 7):
        assert live.feed(piece) == []
        partials.append(live.partial)
    assert partials == ["", "", "a", "a", "one 12345", "one 12345", "one 灯台守"]
    assert timed(live.finish()) == [(0, 7, "Chinese", "one 灯台守 ok!")]
    # Five tokens are taken back, or six where the fifth is within a character.
    assert script.asked == [(2, ""), (4.1, ""), (6.1, heading + "one "), (7, heading + "one 灯")]


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_mega_asr_listens_with_its_adapted_model_unless_told(mega_bundle):
    bundle, found = coremill.load(mega_bundle), {}
    for route in (None, "base"):
        live = bundle.listen(route=route, max_tokens=4, language="en")
        live.feed(clip(1))
        found[live.finish().route] = live.finish().tokens
    for route, tokens in found.items():
        assert tokens == bundle.transcribe(clip(1), route=route, max_tokens=4, language="en").tokens
    assert list(found) == ["adapted", "base"] and found["adapted"] != found["base"]

"""Whisper's decoding with no voice detector: the prompt, the rules, fallback, long recordings and word times."""

import shutil
from functools import partial
from itertools import count

import numpy as np
import pytest
import soundfile
import torch
import transformers
from transformers.generation import WhisperTimeStampLogitsProcessor
from transformers.models.whisper import generation_whisper, tokenization_whisper

import coremill
from coremill.formats.manifest.storage import read_manifest
from coremill.pipelines.whisper.recipe import LANGUAGES
from coremill.pipelines.whisper.run import word_times
from coremill.pipelines.whisper.run.decoding import WindowDecoder, WindowRules
from coremill.transcription.transcript import TranscribeOptions
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.speech import RATE, clip
from tests.support.whisper import (
    ALIGNMENT_HEADS,
    END,
    FIRST_TIME,
    IDS,
    features_of,
    reference_run,
    spelled,
    timed,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short")


@pytest.fixture(scope="module")
def transcribe(whisper_bundle):
    return partial(coremill.load(whisper_bundle).transcribe, vad=False)


@pytest.mark.parametrize(
    "asked", [{}, {"language": "German", "translate": True}, {"context_text": "Dashwood"}]
)
def test_the_tokens_are_transformers(whisper, transcribe, asked):
    folder, model = whisper
    options = {"language": "de", "task": "translate"} if "translate" in asked else {"task": "transcribe"}
    if "context_text" in asked:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        options["prompt_ids"] = tokenizer.get_prompt_ids("Dashwood", return_tensors="pt")
    features = features_of(model, clip(1.5))
    whole = model.generate(features, max_new_tokens=12, force_unique_generate_call=True, **options)[
        0
    ].tolist()
    ours = transcribe(clip(1.5), timestamps=False, max_tokens=12, fallback=False, **asked)
    assert ours.tokens == whole[-12:]
    assert ours.language == {IDS["en"]: "English", IDS["de"]: "German", IDS["ja"]: "Japanese"}[whole[-15]]
    logits = reference_run(model, clip(1.5), whole).logits[0]
    no_speech = logits[-16].softmax(-1)[IDS["nocaptions"]]
    assert ours.segments[0].no_speech_probability == pytest.approx(float(no_speech), rel=0.02)


def test_the_rules_on_times_are_transformers(whisper, whisper_bundle):
    recipe, config = read_manifest(whisper_bundle).recipe, whisper[1].generation_config
    theirs, random, kinds = WhisperTimeStampLogitsProcessor(config, 0), np.random.default_rng(0), set()
    for _ in range(20):
        rules, total = WindowRules(recipe, True), 0.0
        while len(rules.ids) < 12 and END not in rules.ids:
            logits = random.normal(size=FIRST_TIME + 101).astype(np.float32)
            logits[FIRST_TIME:] -= random.uniform(1, 4) + np.arange(101) / 100
            scores = torch.tensor(logits[None])
            scores[0, config.suppress_tokens + ([] if rules.ids else config.begin_suppress_tokens)] = -np.inf
            expected = theirs(torch.tensor([rules.ids], dtype=torch.long), scores)[0]
            np.testing.assert_array_equal(rules.allowed(logits), expected.isfinite())
            rules.accept(id := int(expected.argmax()))
            total += float(expected.log_softmax(-1)[id])
            kinds.add(tuple(each >= FIRST_TIME for each in rules.ids[-3:]))
        assert rules.total_logprob == pytest.approx(total, abs=1e-3)
    assert {(False, True, True), (True, True, False), (False, False, False)} <= kinds


@pytest.mark.parametrize("carry_text", [False, True])
def test_an_unfinished_segment_is_heard_again(transcribe, script, carry_text):
    first = spelled(0, " One", 0.5, 0.6, " two", 1.2)
    script.replies = [first + spelled(1.3, " thr"), spelled(0.1, " three", 1.9), spelled(0, " four")]
    transcript = transcribe(clip(4), language="en", context_text="<|de|>", carry_text=carry_text)
    assert timed(transcript) == [(0, 0.5, "One"), (0.6, 1.2, "two"), (1.3, 3.1, "three"), (3.2, 4, "four")]
    assert (transcript.text, transcript.duration, transcript.stop_reason) == ("One two three four", 4, "eos")
    for heard, (start, end) in zip(script.heard, [(0, 2), (1.2, 3.2), (3.2, 4)], strict=True):
        np.testing.assert_array_equal(heard, clip(4)[round(start * RATE) : round(end * RATE)])
    opening = [IDS[name] for name in ("startoftranscript", "en", "transcribe")]
    assert script.prompts[1] == [IDS["startofprev"], *spelled(" <|de|>"), *first * carry_text, *opening]


def test_without_times_windows_end_at_pauses_and_lose_nothing(transcribe, script):
    samples = clip(4.4)
    samples[round(1.5 * RATE) : round(1.6 * RATE)] = samples[round(3.0 * RATE) : round(3.1 * RATE)] = 0
    script.replies = [spelled(word) for word in "abc"]
    assert timed(transcribe(samples, timestamps=False)) == [
        (0, 1.55, "a"),
        (1.55, 3.05, "b"),
        (3.05, 4.4, "c"),
    ]
    np.testing.assert_array_equal(np.concatenate(script.heard), samples)


@pytest.mark.slow
def test_a_loop_or_a_doubt_is_tried_again_warmer(transcribe, script):
    good, loop = spelled(0, " fine", 1), spelled(0, "a" * 44, 1)
    script.replies = [loop, (good, 2), loop, good, good]
    first, second = transcribe(clip(3), carry_text=True).segments
    assert [(each.text, each.temperature) for each in (first, second)] == [("fine", 0.6), ("fine", 0)]
    assert script.prompts[-1][0] == IDS["startoftranscript"]  # text that warm is no prompt
    script.replies = [loop, *[(good, 0)] * 2, (good, 3), (good, 0), loop]
    assert transcribe(clip(1)).segments[0].temperature == 0.6  # the likeliest that does not loop
    script.replies = [loop]
    assert transcribe(clip(1), fallback=False).segments[0].compression_ratio > 2.4


def test_a_window_with_no_speech_is_skipped_only_when_the_text_is_doubtful(transcribe, script, monkeypatch):
    start = WindowDecoder._start

    def unvoiced(*given):
        session, logits = start(*given)
        return session, logits + 20 * (np.arange(len(logits)) == IDS["nocaptions"])

    monkeypatch.setattr(WindowDecoder, "_start", unvoiced)
    script.replies = [(spelled(0, " you", 1), 2), spelled(0, " sure", 1)]
    assert timed(transcribe(clip(3.5))) == [(2, 3, "sure")]


@pytest.mark.slow
def test_a_long_recording_is_read_as_it_is_needed(whisper_bundle, script):
    read = count()
    segmenter = coremill.load(whisper_bundle)._segmenter(TranscribeOptions())
    script.replies = [spelled(0, " a", 2)] * 3
    segments = segmenter.segments((clip(1) for _ in read), lambda sample: None)
    assert [next(segments).start for _ in range(3)] == [0, 2, 4] and next(read) <= 8


def test_warping_is_transformers():
    for seed, shape in enumerate([(9, 40), (30, 12), (1, 5), (4, 1)]):
        costs = np.random.default_rng(seed).normal(size=shape)
        rows, columns = generation_whisper._dynamic_time_warping(costs)
        assert word_times.warp(costs).tolist() == columns[np.diff(rows, prepend=-1) > 0].tolist()


def test_word_times_follow_transformers_attention(whisper, transcribe, script):
    said = spelled("abc (cd), 灯台。 e")
    script.replies = [said]
    (segment,) = transcribe(clip(1.4), language="ja", timestamps=False, word_times=True).segments
    attentions = reference_run(whisper[1], clip(1.4), [*script.prompts[0], *said, END]).cross_attentions
    weights = torch.stack([attentions[layer][0, head, :, :70] for layer, head in ALIGNMENT_HEADS])
    spread, mean = torch.std_mean(
        weights := weights / weights.sum(-1, keepdim=True), 1, keepdim=True, unbiased=False
    )
    likeness = generation_whisper._median_filter((weights - mean) / spread, 7).mean(0)[3:-1]
    rows, columns = generation_whisper._dynamic_time_warping(-likeness.double().numpy())
    times = columns[np.diff(rows, prepend=-1) > 0] / 50
    assert [word.text for word in segment.words] == ["abc", "(cd),", "灯", "台。", "e"]
    assert [word.start for word in segment.words] == pytest.approx(times[[0, 5, 10, 13, 19]], abs=0.021)
    assert [word.end for word in segment.words] == pytest.approx(times[[3, 7, 13, 16, 21]], abs=0.021)


def test_a_tuned_models_own_language_is_the_default(whisper, tmp_path, script):
    edit_json(
        shutil.copytree(whisper[0], tmp_path / "source") / "generation_config.json", language="japanese"
    )
    script.replies = [spelled(0, "灯", 1)] * 2
    tuned = coremill.load(convert_plain(tmp_path / "source", tmp_path / "b").path)
    assert [tuned.transcribe(clip(1), language=asked, vad=False).language for asked in (None, "de")] == [
        "Japanese",
        "German",
    ]
    assert {code: name.lower() for code, name in LANGUAGES.items()} == tokenization_whisper.LANGUAGES


def test_the_commands_flags(whisper_bundle, tmp_path, script):
    soundfile.write(sound := tmp_path / "a.wav", clip(1), RATE)
    script.replies = [spelled("Good day")]
    flags = "--translate", "--no-timestamps", "--word-times", "--language=de", "--no-vad", "--json"
    (result,) = run("transcribe", whisper_bundle, sound, *flags).json
    assert [word["text"] for word in result["segments"][0]["words"]] == ["Good", "day"]
    assert script.prompts[0][1:] == [IDS[name] for name in ("de", "translate", "notimestamps")]
    assert_refused(run("transcribe", whisper_bundle, sound, "--language=fr"), "English, German, Japanese")
    assert_refused(run("transcribe", whisper_bundle, sound, "--temperature=2"), "--temperature")

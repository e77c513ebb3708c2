"""The audio routes, with the official client and a real server process."""

from dataclasses import astuple
from functools import partial

import openai
import pytest
import soundfile
from openai.types.audio import TranscriptionTextDeltaEvent, TranscriptionTextDoneEvent, TranscriptionVerbose

import coremill
from tests.support.servers import serving
from tests.support.speech import RATE, clip, spoken, voice

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*cut short", "ignore::DeprecationWarning"),
]


@pytest.fixture(scope="module")
def client(whisper_bundle, tiny_bundle, asr_bundle, aligner_bundle):
    with serving(whisper_bundle, tiny_bundle, f"asr={asr_bundle}", aligner_bundle, "--max-body=1") as (
        url,
        _,
    ):
        yield openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=60)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    soundfile.write(path := tmp_path_factory.mktemp("sound") / "a.flac", voice(0.6), RATE)
    return path


def test_each_format_is_the_librarys_transcript(client, whisper_bundle, sound):
    bundle, asked = coremill.load(whisper_bundle), {"model": "whisper", "file": sound, "temperature": 1}
    expected = bundle.transcribe(sound, language="de", context_text="12", temperature=1, word_times=True)
    plain, create = asked | {"language": "de", "prompt": "12"}, client.audio.transcriptions.create
    assert expected.text and create(**plain).text == expected.text
    assert create(**plain, response_format="text") == f"{expected.text}\n"
    timed = plain | {"timestamp_granularities": ["word", "segment"]}
    for format in ("srt", "vtt"):
        assert create(**timed, response_format=format) == expected.subtitles(format)
    verbose = TranscriptionVerbose.model_validate(create(**timed, response_format="verbose_json").to_dict())
    assert (verbose.language, verbose.duration) == ("german", 0.6)
    assert [(s.start, s.tokens) for s in verbose.segments] == [(s.start, s.tokens) for s in expected.segments]
    assert [(w.word, w.end) for w in verbose.words] == [
        (w.text, w.end) for s in expected.segments for w in s.words
    ]
    translated = client.audio.translations.create(**asked, response_format="verbose_json")
    assert translated.segments[0].avg_logprob == pytest.approx(
        bundle.transcribe(sound, translate=True, temperature=1).segments[0].mean_logprob
    )


def test_a_stream_gives_each_segment_and_then_the_whole(client, whisper_bundle, tmp_path):
    soundfile.write(sound := tmp_path / "a.wav", spoken(1.2, -3, 1.2), RATE)
    expected = coremill.load(whisper_bundle).transcribe(sound, temperature=1)
    *deltas, done = client.audio.transcriptions.create(
        model="whisper", file=sound, temperature=1, stream=True
    )
    assert len([TranscriptionTextDeltaEvent.model_validate(each.to_dict()) for each in deltas]) > 1
    assert TranscriptionTextDoneEvent.model_validate(done.to_dict()).text == expected.text
    assert "".join(each.delta for each in deltas) == expected.text


def test_only_speech_is_heard_unless_the_detector_is_off(client, tmp_path):
    soundfile.write(sound := tmp_path / "a.wav", clip(1), RATE)
    create = partial(client.audio.transcriptions.create, model="whisper", file=sound, temperature=1)
    assert [each.to_dict() for each in create(stream=True)] == [{"type": "transcript.text.done", "text": ""}]
    assert create(extra_body={"vad": False}).text


@pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")
def test_an_aligner_that_is_served_too_times_the_words(client, asr_bundle, aligner_bundle, sound):
    aligner = coremill.load(aligner_bundle)
    (expected,) = coremill.load(asr_bundle).transcribe(sound, word_times=True, aligner=aligner).segments
    asked = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    found = client.audio.transcriptions.create(model="asr", file=sound, **asked).words
    assert found and [(w.start, w.end, w.word) for w in found] == list(map(astuple, expected.words))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"file": ("a.wav", b"Not sound at all.")}, "file"),
        ({"file": ("a.wav", b"")}, "file"),
        ({"language": "Klingon"}, "language"),
        ({"temperature": 2}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["phone"]}, "timestamp_granularities[0]"),
        ({"stream": True, "response_format": "srt"}, "response_format"),
        ({"stream": True, "language": "Klingon"}, "language"),
        ({"model": "bundle"}, "model"),
    ],
)
def test_a_bad_request_names_its_field(client, sound, change, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.audio.transcriptions.create(**{"model": "whisper", "file": sound} | change)
    assert refusal.value.param == field


def test_a_file_comes_as_data_and_within_the_limit(client, sound):
    for headers in ({}, {"Content-Type": "multipart/form-data"}):
        with pytest.raises(openai.BadRequestError, match="file"):
            body = {"model": "whisper", "file": str(sound)}
            client.post("/audio/transcriptions", body=body, cast_to=object, options={"headers": headers})
    with pytest.raises(openai.APIStatusError, match="413"):
        client.audio.transcriptions.create(model="whisper", file=("a.wav", bytes(2_000_000)))
    with pytest.raises(openai.BadRequestError, match="cannot continue a text"):
        client.completions.create(model="whisper", prompt="Hi")

"""/v1/audio/speech, through the official client and a real server process."""

import base64
import io
import json

import numpy as np
import openai
import pytest
import soundfile

import coremill
from tests.support.plapre import voice
from tests.support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*was cut short")]

TEXT, BRIEF = "Hej du. Hej igen.", {"max_tokens": 12, "seed": 1}
ASKED = {"model": "bundle", "input": TEXT, "voice": "ida", "extra_body": BRIEF}


@pytest.fixture(scope="module")
def speech(sound_bundle, plapre_bundles):
    with (
        serving(sound_bundle, plapre_bundles["native"]) as (url, _),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as client,
    ):
        yield client.audio.speech


@pytest.fixture(scope="module")
def expected(sound_bundle):
    return coremill.load(sound_bundle).speak(TEXT, voice="ida", split_sentences=True, **BRIEF)


def test_each_format_holds_the_library_s_sound(speech, expected):
    for options in ({"response_format": "wav"}, {"response_format": "flac", "voice": voice(1).tolist()}):
        samples, rate = soundfile.read(io.BytesIO(speech.create(**ASKED | options).content))
        assert rate == 24000
        np.testing.assert_allclose(samples, expected.audio, atol=2**-15)
    usual = speech.create(**ASKED | {"voice": {"id": "ida"}}, speed=1)
    assert usual.response.headers["content-type"] == "audio/mpeg"
    assert np.corrcoef(soundfile.read(io.BytesIO(usual.content))[0], expected.audio)[0, 1] > 0.5


@pytest.mark.parametrize(
    "options", [{"response_format": "pcm"}, {"response_format": "wav", "stream_format": "audio"}]
)
def test_a_stream_has_no_length_and_the_same_samples(speech, expected, options):
    with speech.with_streaming_response.create(**ASKED, **options) as response:
        assert response.headers["transfer-encoding"] == "chunked"
        data = response.read()
    bare = {"samplerate": 24000, "channels": 1, "format": "RAW", "subtype": "PCM_16", "endian": "LITTLE"}
    samples, _ = soundfile.read(io.BytesIO(data), **({} if "stream_format" in options else bare))
    np.testing.assert_allclose(samples, expected.audio, atol=2**-15)


def test_events_bring_a_sentence_each(speech, expected):
    with speech.with_streaming_response.create(
        **ASKED, response_format="pcm", stream_format="sse"
    ) as response:
        *deltas, done = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
    assert (done["type"], done["usage"]["output_tokens"]) == ("speech.audio.done", len(expected.tokens))
    for delta, utterance in zip(deltas, expected.utterances, strict=True):
        samples = np.frombuffer(base64.b64decode(delta["audio"]), "<i2") / 2**15
        np.testing.assert_allclose(samples, utterance.audio, atol=2**-15)


@pytest.mark.parametrize(
    ("change", "field", "cause"),
    [
        ({"voice": "alloy"}, "voice", "tor, ida"),
        ({"voice": "speakers.json"}, "voice", "no voice 'speakers.json'"),
        ({"voice": [1.0]}, "voice", "128 numbers"),
        ({"input": " ", "response_format": "pcm"}, "input", "empty"),
        ({"input": "ord " * 40}, "input", "context of 96"),
        ({"input": "a" * 4097}, "input", "4096"),
        ({"response_format": "aac"}, "response_format", "mp3, opus"),
        ({"speed": 2}, "speed", "not supported"),
        ({"instructions": "Whisper"}, "instructions", "not supported"),
        ({"extra_body": {"seed": -1}}, "seed", "-1"),
        ({"model": "native"}, "model", "no codec"),
    ],
)
def test_a_bad_request_names_its_field(speech, change, field, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refused:
        speech.create(**ASKED | change)
    assert refused.value.param == field

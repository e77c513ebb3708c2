"""The stored bundles and chats in `coremill-swift`. The library's own tests run format 1's text bundles."""

import json

import pytest

from tests.support.commands import assert_refused, run
from tests.support.speech import voice
from tests.support.vision import noise
from tests.swift.comparing import assert_same, ppm, stored, wav

pytestmark = pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")
# The stored bundle's context is 48.
REQUEST = {"state": "Torn.", "questions": {"q": {"type": "noul", "instructions": "Damaged?"}}}


@pytest.fixture
def arguments(tmp_path):
    """What follows the bundle, by command."""
    (request := tmp_path / "request.json").write_text(json.dumps(REQUEST))
    return {
        "generate": ["--raw", "--prompt", "Hi", "--max-tokens", 4],
        "ocr": [ppm(tmp_path / "a.ppm", noise(32, 32)), "--prompt", "Read", "--max-tokens", 3],
        "transcribe": [wav(tmp_path / "a.wav", voice(1)), "--max-tokens", 4, "--no-fallback"],
        "speak": ["Hej", "-o", tmp_path / "hej.wav", "--max-tokens", 12, "--seed", 0],
        "decide": [request],
    }


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("v1/plapre-sound", "speak"),
        ("v2/native-ladder", "generate"),
        ("v2/native-shared", "generate"),
        ("v2/native-vision", "ocr"),
        ("v2/native-router", "transcribe"),
        ("v2/native-whisper", "transcribe"),
        ("v2/whisperkit", "transcribe"),
        ("v3/native-default", "generate"),
        ("v3/native-vision", "ocr"),
        ("v3/native-whisper", "transcribe"),
    ],
)
def test_a_bundle_from_the_second_release_on_needs_no_upgrade(swift, arguments, tmp_path, name, command):
    assert_same(swift, command, stored(name, tmp_path), *arguments[command])


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("surya", "ocr"),
        ("native-vision", "ocr"),
        ("native-audio", "transcribe"),
        ("pointer", "decide"),
    ],
)
def test_a_task_bundle_of_the_first_release_runs_after_an_upgrade(swift, arguments, tmp_path, name, command):
    bundle = stored(f"v1/{name}", tmp_path)
    assert_refused(swift(command, bundle, *arguments[command]), "`coremill upgrade`")
    assert run("upgrade", bundle).status == 0
    assert_same(swift, command, bundle, *arguments[command])


def test_the_recipe_of_an_upgraded_embeds_bundle_is_read(swift, arguments, tmp_path):
    """Its context of 32 holds no second of sound, in Python either."""
    bundle = stored("v1/embeds", tmp_path)
    assert_refused(swift("transcribe", bundle, *arguments["transcribe"]), "`coremill upgrade`")
    assert run("upgrade", bundle).status == 0
    for host in (swift, run):
        assert_refused(host("transcribe", bundle, *arguments["transcribe"]), "53 tokens")


@pytest.mark.parametrize("name", ["v1/plapre", "v1/native-speaker", "v2/native-speaker"])
def test_the_recipe_of_a_stored_speaker_without_a_vocoder_is_read(swift, arguments, tmp_path, name):
    bundle = stored(name, tmp_path)
    if name.startswith("v1"):
        assert_refused(swift("speak", bundle, *arguments["speak"]), "`coremill upgrade`")
        assert run("upgrade", bundle).status == 0
    assert_refused(swift("speak", bundle, *arguments["speak"]), "converted without --sound")


@pytest.mark.parametrize("name", ["default", "rings", "recurrent"])
def test_a_stored_chat_resumes_with_its_cache(swift, tmp_path, name):
    bundle = stored(f"v3/native-{name}", tmp_path)
    case = json.loads((bundle.parent / "chat.json").read_text("utf-8"))
    options = "--resume", bundle.parent / "saved.chat", "--max-tokens", 4, "--json"
    done = swift("chat", bundle, *options, stdin=case["next"] + "\n")
    assert done.json["tokens"] == case["tokens"] and done.json["cached_tokens"] > 0

"""Saving a chat and resuming it. tests/swift/test_saved_chats.py has the files that cross to Swift and back."""

import hashlib
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import coremill
from coremill.pipelines.text.run.chat_file import read_chat
from tests.support.commands import assert_refused, run
from tests.support.saved_chats import KINDS, convert_kind

STORED = Path(__file__).parents[2] / "formats"
# Digits are tokenized again as they were written. Random bytes are not, so that the next prompt forks within them.
DIGITS = {"json_schema": {"type": "integer", "minimum": 100, "maximum": 999}}
KILLED_WHILE_SAVING = """
import resource, signal, sys, coremill
chat = coremill.load(sys.argv[1]).resume_chat(sys.argv[2])
chat.send("More", max_tokens=2)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
chat.save(sys.argv[2])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return convert_kind("io", tmp_path_factory.mktemp("chats"))


@pytest.fixture
def bundle(folder):
    return coremill.load(folder)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "chat"


def stored(name, folder):
    zipfile.ZipFile(STORED / f"{name}.zip").extractall(folder)
    return coremill.load(folder / "bundle")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_that_is_resumed_for_every_turn_is_one_that_never_stopped(kind, tmp_path, file):
    bundle = coremill.load(convert_kind(kind, tmp_path))
    options = {"max_tokens": 6, "temperature": 0.8, "seed": 1, "logprobs": 0}
    steady = bundle.chat(**options)
    bundle.chat(**options).save(file)
    for turn, own in enumerate([DIGITS, {}, DIGITS, {}]):
        resumed = bundle.resume_chat(file, **options)
        assert resumed.resumption == ("whole" if turn else "no_cache")
        ours, expected = resumed.send("Hi", **own), steady.send("Hi", **own)
        assert (ours.tokens, ours.cached_tokens) == (expected.tokens, expected.cached_tokens)
        assert bool(ours.cached_tokens) == bool(turn) and resumed.messages == steady.messages
        logprobs = [[each.logprob for each in reply.logprobs] for reply in (ours, expected)]
        np.testing.assert_allclose(*logprobs, atol=1e-5)
        resumed.save(file)


def test_a_system_prompt_is_read_once_for_many_chats(bundle, file):
    bundle.chat(system="Rules").save(file)
    for text in ("a", "\n"):
        chat = bundle.resume_chat(file, max_tokens=3)
        reply = chat.send(text)
        assert reply == bundle.chat(system="Rules", max_tokens=3).send(text) and reply.cached_tokens == 20
        chat.reset()
        assert chat.messages == [{"role": "system", "content": "Rules"}]


@pytest.mark.slow
def test_pictures_come_back_with_their_cache(tmp_path, file):
    bundle = stored("v2/native-vision", tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    picture.save(tmp_path / "picture.png")
    chat = bundle.chat(max_tokens=2)
    first = chat.send([{"type": "image", "image": tmp_path / "picture.png"}, {"type": "text", "text": "A"}])
    chat.save(file)
    expected = chat.send("B")
    (tmp_path / "picture.png").unlink()
    resumed = bundle.resume_chat(file, max_tokens=2)
    assert resumed.messages[0]["content"][0]["image"].tobytes() == picture.tobytes()
    reply = resumed.send("B")
    assert reply == expected and reply.cached_tokens == expected.cached_tokens >= first.prompt_tokens - 1


def test_any_damage_is_noticed_and_the_history_is_kept(bundle, file):
    chat = bundle.chat(max_tokens=2)
    chat.send("Hi")
    chat.save(file)
    whole, messages, expected = file.read_bytes(), chat.messages, chat.send("More")
    line, size = whole.index(b"\n", 14), len(whole)
    places = 0, 13, 14, 100, line, line + 1, size // 2, size - line + 12, size - 9, size - 1
    flipped = [whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :] for at in places]
    for damaged in (*flipped, *(whole[:at] for at in (line, line + 1, size // 2, size - 1))):
        file.write_bytes(damaged)
        with pytest.warns(coremill.CoremillWarning, match="is damaged"):
            resumed = bundle.resume_chat(file, max_tokens=2)
        assert (resumed.resumption, resumed.messages) == ("damaged", messages)
    reply = resumed.send("More")
    assert reply == expected and reply.cached_tokens == 0


def test_a_file_with_no_history_to_read_is_refused(bundle, file):
    with pytest.raises(coremill.CoremillError, match="Cannot read"):
        bundle.resume_chat(file)
    for record, phrase in [(b"[", "not a saved chat"), (b'{"version": 2}', "of version 2")]:
        file.write_bytes(b"coremill-chat\n%s %s\n" % (hashlib.sha256(record).hexdigest().encode(), record))
        with pytest.raises(coremill.CoremillError, match=phrase):
            bundle.resume_chat(file)


def test_another_bundles_cache_is_left_alone(bundle, tiny_bundle, file):
    bundle.chat(system="Rules").save(file)
    with pytest.warns(coremill.CoremillWarning, match="another bundle"):
        chat = coremill.load(tiny_bundle).resume_chat(file)
    assert (chat.resumption, len(chat.messages)) == ("other_bundle", 1)
    assert chat.send("a", max_tokens=1).cached_tokens == 0


def test_saving_leaves_a_running_reply_alone(bundle, file):
    chat = bundle.chat(system="Rules", max_tokens=3)
    reply = chat.stream("Hi")
    chat.save(file)
    assert reply.result().stop_reason == "max_tokens" and len(chat.messages) == 3
    assert bundle.resume_chat(file).messages == chat.messages[:1]


def test_what_left_the_history_is_not_in_the_file(bundle, file):
    chat = bundle.chat(max_tokens=2)
    chat.stream("My secret").cancel()
    chat.save(file)
    cache = read_chat(file, chat._bundle).cache
    assert cache.ids == bundle.encode("")[:6] and {array.shape[-2] for array in cache.arrays.values()} == {6}


@pytest.mark.slow
def test_a_kill_while_saving_leaves_the_earlier_file(bundle, folder, file):
    bundle.chat(system="Rules").save(file)
    before = file.read_bytes()
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, folder, file], cwd=file.parent)
    assert killed.returncode == -signal.SIGXFSZ and file.read_bytes() == before


def test_the_command_saves_and_resumes(folder, file):
    def chat(lines, *arguments):
        return run("chat", folder, "--max-tokens", 3, *arguments, stdin=lines)

    parts = chat("Hi\n", "--system", "Rules", "--save", file), chat("More\n", "--resume", file)
    assert "".join(part.out for part in parts) == chat("Hi\nMore\n", "--system", "Rules").out
    assert_refused(chat("", "--resume", file, "--system", "Rules"), "--system")
    assert_refused(chat("", "--save", folder / "tokenizer.json"), "belongs to a bundle")

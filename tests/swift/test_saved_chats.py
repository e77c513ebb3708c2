"""Saved chats cross from Python to Swift and back, and replies that follow a schema are the same in both."""

import json
import signal
import zipfile

import numpy as np
import pytest
from PIL import Image

import coremill
from tests.support.saved_chats import KINDS, convert_kind
from tests.swift.conftest import ROOT

DIGITS = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0, "maximum": 9},
    "minItems": 2,
    "maxItems": 2,
}
# Kills the process when it has written half of a saved chat.
KILL_HALF_WAY = """
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int file, const void *bytes, size_t count) {
    int is_chat = count > 14 && memcmp(bytes, "coremill-chat", 13) == 0;
    ssize_t written = syscall(SYS_write, file, bytes, is_chat ? count / 2 : count);
    if (is_chat) kill(getpid(), SIGKILL);
    return written;
}
"""


def turn(swift, folder, file, *arguments):
    """Resumes the chat in Swift, says one thing, and saves it."""
    done = swift("chat", folder, "--resume", file, "--save", file, "--json", *arguments, stdin="Hi\n")
    assert (done.status, done.err) == (0, "")
    reply = json.loads(done.out)
    return reply["tokens"], reply["cached_tokens"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_that_moves_between_the_hosts_is_one_that_never_stopped(swift, kind, tmp_path):
    folder, file = convert_kind(kind, tmp_path), tmp_path / "chat"
    (tmp_path / "schema.json").write_text(json.dumps(DIGITS))
    bundle = coremill.load(folder, "portable")
    steady = bundle.chat(max_tokens=8)
    bundle.chat().save(file)
    # Without the schema a reply is random bytes, within which the next prompt forks.
    for host, schema in [
        ("swift", DIGITS),
        ("swift", None),
        ("python", DIGITS),
        ("swift", DIGITS),
        ("python", None),
    ]:
        expected = steady.send("Hi", json_schema=schema)
        if host == "swift":
            held = ["--json-schema", tmp_path / "schema.json"] if schema else []
            ours = turn(swift, folder, file, "--max-tokens", 8, *held)
        else:
            chat = bundle.resume_chat(file, max_tokens=8)
            reply = chat.send("Hi", json_schema=schema)
            chat.save(file)
            ours = reply.tokens, reply.cached_tokens
        assert ours == (expected.tokens, expected.cached_tokens)
        assert expected.cached_tokens or len(steady.messages) == 2
    assert chat.messages == steady.messages


@pytest.mark.parametrize("name", ["v1/native-compressed", "v2/native-vision"])
def test_pictures_calls_and_stored_bundles_cross_too(swift, name, tmp_path):
    zipfile.ZipFile(ROOT / f"tests/formats/{name}.zip").extractall(tmp_path)
    folder, file = tmp_path / "bundle", tmp_path / "chat"
    bundle = coremill.load(folder, "portable")
    chat = bundle.chat(max_tokens=1)
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    if "vision" in name:
        chat.send([{"type": "image", "image": picture}, {"type": "text", "text": "é"}])
    else:
        chat.prewarm()
    chat.save(file)
    expected = chat.send("Hi")
    assert turn(swift, folder, file, "--max-tokens", 1) == (expected.tokens, expected.cached_tokens)
    resumed = bundle.resume_chat(file)
    assert resumed.resumption == "whole" and resumed.messages == chat.messages and expected.cached_tokens


def test_calls_and_results_keep_their_shape(swift, tmp_path):
    folder, file = convert_kind("io", tmp_path), tmp_path / "chat"
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"z": 1.0, "a": "é"}'}}
    chat = coremill.load(folder, "portable").chat()
    chat.messages += [
        {"role": "user", "content": "\ufeff\0\u2028"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "9", "tool_call_id": "c1", "name": "f"},
    ]
    chat.save(file)
    turn(swift, folder, file, "--max-tokens", 1)
    assert coremill.load(folder).resume_chat(file).messages[:3] == chat.messages


def test_a_kill_while_saving_leaves_the_earlier_file(swift, execute, tmp_path):
    folder, file, library = convert_kind("io", tmp_path), tmp_path / "chat", tmp_path / "kill.so"
    assert (
        execute("clang", "-shared", "-fPIC", "-x", "c", "-", "-o", library, stdin=KILL_HALF_WAY).status == 0
    )
    coremill.load(folder).chat(system="Rules").save(file)
    before = file.read_bytes()
    arguments = "--resume", file, "--save", file, "--max-tokens", 1
    killed = swift("chat", folder, *arguments, stdin="Hi\n", LD_PRELOAD=str(library))
    assert killed.status == -signal.SIGKILL and file.read_bytes() == before

"""The server with clients that send too much, stop reading, or are cut off."""

import http.client
import json
import random
import socket
import time
from urllib.parse import urlsplit

import pytest

from tests.support.chats import CITY, TOOLS, convert_tool_model, user
from tests.support.converting import convert_plain
from tests.support.schemas import damaged
from tests.support.servers import serving

pytestmark = pytest.mark.slow

SMALL = {"model": "tools", "prompt": "a", "max_tokens": 1}
ENDLESS = {**SMALL, "n": 128, "max_tokens": 900, "logit_bias": {"2": -100}}
HUGE = {**SMALL, "prompt": "a" * 1000, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return convert_tool_model(tmp_path_factory.mktemp("served"))[0]


@pytest.fixture(scope="module")
def url(model):
    with serving(model, "--max-queue=0") as (url, _):
        yield url


def send(url, body, route="completions"):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request("POST", f"/v1/{route}", body if isinstance(body, bytes) else json.dumps(body))
    return connection


def ask(url, body, route="completions"):
    response = send(url, body, route).getresponse()
    return response.status, json.load(response)


def open_request(url, length):
    """A socket with a small buffer, on which only the headers have been sent."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect((urlsplit(url).hostname, urlsplit(url).port))
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % length)
    return client


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({**SMALL, "prompt": [1] * 1025, "echo": True, "max_tokens": 0}, 400, "the context is 1024"),
        ({**SMALL, "prompt": ["a", "a" * 1025], "stream": False}, 400, "the context is 1024"),
        ({**SMALL, "prompt": [[]]}, 400, "is empty"),
        ({**SMALL, "unread": [[]] * 1_000_000}, 413, "1,000,000 objects and lists"),
    ],
)
def test_a_request_past_a_limit_is_refused(url, body, status, words):
    found, answer = ask(url, body)
    assert found == status and words in answer["error"]["message"]


def test_an_answer_is_bounded_by_its_log_probabilities():
    from coremill.server.generating import check_answer_size
    from coremill.server.responses import ApiError

    check_answer_size(128 * 4096, 1, "logprobs")
    with pytest.raises(ApiError, match="3,000,000 log-probabilities"):
        check_answer_size(128 * 4096, 20, "logprobs")


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stalls_holds_no_place(url, stream):
    body = json.dumps({**HUGE, "stream": stream}).encode()
    with open_request(url, len(body)) as stalled:
        stalled.sendall(body)
        assert stalled.recv(12) == b"HTTP/1.1 200"
        deadline = time.monotonic() + 25
        while ask(url, SMALL)[0] == 429:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_reader_that_stalls_is_dropped(url):
    body = json.dumps(HUGE).encode()
    with open_request(url, len(body)) as stalled:
        stalled.sendall(body)
        stalled.recv(1)
        time.sleep(32)
        response = http.client.HTTPResponse(stalled)
        assert len(response.fp.read()) < 10_000_000 < len(send(url, HUGE).getresponse().read())


def test_large_bodies_wait_only_up_to_a_bound_and_small_ones_still_pass(url):
    uploads = [open_request(url, 16 << 20) for _ in range(13)]
    assert uploads[-1].recv(12) == b"HTTP/1.1 429"
    assert ask(url, SMALL)[0] == 200
    for upload in uploads:
        upload.close()


def test_no_damaged_request_gives_status_500(url):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        user([{"type": "text", "text": "a"}]),
        {"role": "assistant", "content": None, "reasoning": "b", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "c"},
    ]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    fields = {"messages": messages, "tools": TOOLS, "tool_choice": TOOLS[0], "response_format": schema}
    fields |= {"chat_template_kwargs": {"enable_thinking": False}, "logit_bias": {"5": 1}, "stop": ["z"]}
    statuses = set()
    for seed in range(400):
        draw = random.Random(seed)
        key = draw.choice([*fields, "messages", "tools", "tools"])
        body = {"model": "tools", "messages": [user("a")], "max_tokens": 1, key: damaged(fields[key], draw)}
        if key.startswith("tool"):
            body = {"tools": TOOLS, "tool_choice": draw.choice(["auto", "required"])} | body
        status, answer = ask(url, body, "chat/completions")
        assert status in (200, 400), (body, answer)
        statuses.add(status)
    assert statuses == {200, 400}


def test_stopping_the_server_tells_every_client(model):
    with serving(model) as (url, process):
        running = send(url, {**ENDLESS, "stream": True}).getresponse()
        waiting, uploading = send(url, SMALL), open_request(url, 100)
        assert ask(url, b"{")[0] == 400  # so those two have arrived
        process.terminate()
        last = running.read().split(b"data: ")[-1]
        refusal = waiting.getresponse()
        assert (refusal.status, uploading.recv(12)) == (503, b"HTTP/1.1 503")
        assert json.loads(last)["error"]["code"] == json.load(refusal)["error"]["code"] == "shutting_down"
        process.wait(30)


def test_a_replaced_ladder_is_the_servers_fault_and_names_no_path(tiny_llama, tmp_path):
    options = {"context": "32,256", "batch": 16, "force": True}
    with serving(convert_plain(tiny_llama[0], tmp_path / "tools", **options).path) as (url, _):
        convert_plain(tiny_llama[0], tmp_path / "tools", **options)
        for body in ({**SMALL, "prompt": "a" * 100}, {**ENDLESS, "n": 1}):  # before a reply, and within one
            status, answer = ask(url, body)
            assert (status, answer["error"]["type"]) == (503, "server_error")
            assert tmp_path.name not in str(answer)

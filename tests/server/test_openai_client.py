"""The official client, against a real server process."""

import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import coremill
from tests.pipelines.d1a.test_decide import BAD_PROTOCOL, REQUEST
from tests.support.chats import CITY, TOOLS, convert_tool_model, image_part, user
from tests.support.checkpoints import random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.servers import serving
from tests.support.vision import noise

KEY, PAGE = "sesame", "http://page.test"
HELLO = {"model": "tools", "messages": [user("Hello")]}
ENDLESS = {**HELLO, "n": 128, "logit_bias": {"2": -100}}  # over 100,000 tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:.*was cut short")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return convert_tool_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(model, qwen_bundle, pointer_bundle):
    (others := model[0].with_name("sees")).symlink_to(qwen_bundle)
    limits = "--api-key", KEY, "--max-body=1", "--max-queue=4", "--allow-origin", PAGE
    with (
        serving(model[0], others, pointer_bundle, *limits) as (url, _),
        openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60) as client,
    ):
        yield client


def send(client, path, body=None, **headers):
    """The connection, with the request sent."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {KEY}"} | headers
    )
    return connection


def wait_for_requests(client, count):
    deadline = time.monotonic() + 30
    while json.load(send(client, "/health", Authorization="").getresponse())["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_models_are_named_after_their_folders(client):
    assert [each.id for each in client.models.list()] == ["tools", "sees", "bundle"]
    assert client.models.retrieve("tools").context_length == 1024


def test_plain_and_streamed_replies_are_the_librarys(client, model):
    asked = {"max_tokens": 12, "temperature": 0.9, "top_p": 0.9, "seed": 3, "presence_penalty": 0.5}
    expected = coremill.load(model[0]).generate("Hello", logprobs=2, **asked)
    asked |= {**HELLO, "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(client.chat.completions.create(**asked).to_dict())
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, 12)
    assert [each.bytes for each in choice.logprobs.content] == [each.bytes for each in expected.logprobs]
    stream = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 12 + ["length"]
    assert (last.choices, last.usage.prompt_tokens_details.cached_tokens) == ([], expected.prompt_tokens - 1)


@pytest.mark.slow
def test_a_tool_is_called_and_its_result_taken(client):
    asked = {**HELLO, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    (choice,) = client.chat.completions.create(**asked).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    with client.chat.completions.stream(**asked, parallel_tool_calls=False) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.arguments) == (call.id, call.function.arguments)
    history = [user("Hello"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    later = client.chat.completions.create(model="tools", messages=history, tools=TOOLS, max_tokens=2)
    assert later.usage.prompt_tokens_details.cached_tokens > 200


def test_allowed_tools_are_the_only_ones_offered(client):
    def reply(mode, *names, **more):
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return client.chat.completions.create(**HELLO, tools=TOOLS, tool_choice=choice, **more)

    for name in ("weather", "now"):
        calls = reply("required", name, parallel_tool_calls=False).choices[0].message.tool_calls
        assert [call.function.name for call in calls] == [name]
    alone = client.chat.completions.create(**HELLO, tools=TOOLS[1:], max_tokens=4)
    assert reply("auto", "now", max_tokens=4).choices == alone.choices
    for wrong in (("auto", "absent"), ("none", "now"), ("required",)):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            reply(*wrong)


def test_a_refusal_is_read_as_text_and_a_format_with_no_schema_asks_for_an_object(client):
    def reply(content="No.", **more):
        messages = [user("Hello"), {"role": "assistant", "content": content}, user("Why?")]
        return client.chat.completions.create(model="tools", messages=messages, max_tokens=6, **more).choices

    assert reply([{"type": "refusal", "refusal": "No."}]) == reply()
    named = reply(response_format={"type": "json_schema", "json_schema": {"name": "any"}})
    assert named == reply(response_format={"type": "json_object"}) and named[0].message.content[0] == "{"


def post(client, path, body):
    response = send(client, path, body).getresponse()
    return response.status, json.load(response)


def test_closed_questions_are_answered_under_any_name(client, pointer_bundle):
    expected = coremill.load(pointer_bundle).decide(REQUEST)["answers"]
    for named in (
        {},
        {"model": "bundle"},
        {"model": "kev-latest"},
    ):  # the last is that of D1A's Python client
        status, response = post(client, "/v1/systemone", REQUEST | named)
        assert (status, response["answers"]) == (200, expected)
        assert response["model"] == named.get("model", "d1a-latest")


def test_a_bad_closed_question_gets_422(client):
    for body, phrase in [
        *BAD_PROTOCOL,
        ("{", "not valid JSON"),
        ("[]", "object"),
        (json.dumps(REQUEST).replace("mood", "late"), "'late' twice"),
        (REQUEST | {"state": "Long. " * 99}, "room for"),
        (REQUEST | {"model": "tools"}, "cannot answer closed questions"),
    ]:
        status, response = post(client, "/v1/systemone", body)
        assert status == 422 and phrase in response["error"]["message"], response
    status, response = post(client, "/v1/systemone/media", REQUEST)
    assert status == 422 and "Photo, voice and video" in response["error"]["message"]


@pytest.mark.slow
def test_among_several_models_for_closed_questions_the_name_chooses(pointer_bundle, d1a, tmp_path):
    short = convert_plain(d1a.folder, tmp_path / "short", context=40).path
    with serving(pointer_bundle, short) as (url, _), openai.OpenAI(base_url=url, api_key=KEY) as client:
        for named, status in (({}, 200), ({"model": "short"}, 422), ({"model": "another"}, 404)):
            assert post(client, "/v1/systemone", REQUEST | named)[0] == status


def test_thinking_has_a_field_of_its_own(client):
    asked = {**HELLO, "max_tokens": 3, "logit_bias": {"67": 100}}
    thinking = client.chat.completions.create(
        **asked, extra_body={"chat_template_kwargs": {"enable_thinking": True}}
    )
    assert (thinking.choices[0].message.reasoning_content, thinking.choices[0].message.content) == ("aaa", "")
    assert (
        client.chat.completions.create(**asked, reasoning_effort="none").choices[0].message.content == "aaa"
    )


@pytest.mark.slow
def test_a_reply_follows_a_schema(client):
    class Trip(pydantic.BaseModel):
        city: Literal["Oslo", "Rome"]
        wet: bool

    reply = client.chat.completions.parse(**HELLO, response_format=Trip, temperature=2, n=3, seed=0)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Trip] * 3


@pytest.mark.slow
def test_an_image_comes_as_data(client, qwen_bundle):
    messages = [user([image_part(noise(64, 64)), {"type": "text", "text": "What?"}])]
    reply = client.chat.completions.create(model="sees", messages=messages, max_tokens=6)
    expected = coremill.load(qwen_bundle).ocr(noise(64, 64), prompt="What?", max_tokens=6)
    assert reply.choices[0].message.content == expected.text


def test_no_url_is_fetched_and_no_path_opened(client, tmp_path):
    noise(64, 64).save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        parts = [{"type": "image_url", "image_url": {"url": at}} for at in (url, str(path), path.as_uri())]
        for part in (*parts, {"type": "image", "image": str(path)}):
            with pytest.raises(openai.BadRequestError, match=r"messages\[0\]\.content\[0\]"):
                client.chat.completions.create(model="sees", messages=[user([part])])
        with pytest.raises(openai.BadRequestError):
            schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": url}}}
            client.chat.completions.create(**HELLO, response_format=schema)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_echoed_logprobs_are_transformers(client, model):
    prompts = [random_ids(40, 259), random_ids(3, 259, 1)]
    reply = client.completions.create(model="tools", prompt=prompts, echo=True, logprobs=1, max_tokens=1)
    for ids, choice in zip(prompts, reply.choices, strict=True):
        rows = torch.tensor(reference_logits(model[1], ids)).log_softmax(-1)
        first, *scores, _ = choice.logprobs.token_logprobs
        assert first is None and scores == pytest.approx(
            rows[range(len(ids) - 1), ids[1:]].tolist(), abs=0.01
        )
        best = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(rows[:, :263].max(-1).values.tolist(), abs=0.01)
    scored = client.completions.create(model="tools", prompt="abc", echo=True, logprobs=0, max_tokens=0)
    assert (scored.choices[0].text, scored.choices[0].logprobs.text_offset) == ("abc", [0, 1, 2])


def test_a_completion_streams_and_stops(client):
    asked = {"model": "tools", "prompt": "Once", "logit_bias": {"67": 100}}
    assert "".join(c.choices[0].text for c in client.completions.create(**asked, stream=True)) == "a" * 16
    (choice,) = client.completions.create(**asked, stop="aa", echo=True).choices
    assert (choice.text, choice.finish_reason) == ("Once", "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "x", "content": "a"}]}, "messages[0].role"),
        ({"messages": [user("a" * 2000)]}, "messages"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "functions"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format",
        ),
        ({"model": "bundle"}, "model"),
        (
            {"model": "sees", "messages": [user([{"type": "image_url", "image_url": "data:;base64,AAAA"}])]},
            "messages[0].content[0].image_url.url",
        ),
    ],
)
def test_a_bad_request_names_its_field(client, change, field, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**HELLO | change, stream=stream)
    assert (refusal.value.param, refusal.value.type) == (field, "invalid_request_error")


def test_the_other_errors(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="Choose from: tools"):
        client.chat.completions.create(**HELLO | {"model": "other"})
    with pytest.raises(openai.NotFoundError):
        client.files.list()
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tools", prompt="a" * 900_000)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")
    with pytest.raises(openai.APIStatusError, match="413"):
        client.completions.create(model="tools", prompt="a" * 2_000_000)
    assert send(client, "/v1/completions", iter([b" " * 600_000] * 2)).getresponse().status == 413  # chunked
    deep = b'{"model": "tools", "messages": [{"a": ' + b"[" * 100_000
    for body in (b"{", b"[]", b'{"model": "\xff"}', b'{"model": "tools", "messages": "\\ud800"}', deep):
        response = send(client, "/v1/chat/completions", body).getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (400, "invalid_request_error")


def test_a_web_page_cannot_drive_it_unless_named(client):
    for header in ({"Host": "page.test"}, {"Origin": "http://other.test"}, {"Origin": "null"}):
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers=header)
    assert (
        send(client, "/v1/models", Origin=PAGE).getresponse().headers["access-control-allow-origin"] == PAGE
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_those_who_leave_stop_their_work(client, stream):
    wait_for_requests(client, 0)
    busy = [send(client, "/v1/chat/completions", {**ENDLESS, "stream": stream}) for _ in range(5)]
    wait_for_requests(client, 5)
    with pytest.raises(openai.RateLimitError):
        client.chat.completions.create(**HELLO)
    for connection in busy:
        connection.close()
    wait_for_requests(client, 0)
    assert client.chat.completions.create(**HELLO, max_tokens=1).usage.prompt_tokens_details.cached_tokens


@pytest.mark.slow
def test_clients_at_once_get_what_they_would_alone(client, model):
    def ask(number):
        reply = client.chat.completions.create(model="tools", messages=[user(f"No. {number}")], max_tokens=5)
        return reply.choices[0].message.content

    alone = coremill.load(model[0], prefix_caches=0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(16))) == [
            alone.generate(f"No. {n}", max_tokens=5).text for n in range(16)
        ]


@pytest.mark.slow
def test_what_keeps_it_from_starting(client, tiny_bundle, qwen_bundle):
    assert_refused(run("serve", "missing", "--host=0.0.0.0"), "--api-key")
    assert_refused(run("serve", tiny_bundle, "--api-key="), "not empty")
    assert_refused(run("serve", tiny_bundle, qwen_bundle), "both be the model bundle")
    assert_refused(run("serve", tiny_bundle, "--port", client.base_url.port), "Cannot listen", "--port")

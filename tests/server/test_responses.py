"""The Responses API, through OpenAI's client and two agent libraries. The model's replies are scripted."""

import asyncio
import json
import os
import threading

import openai
import pydantic
import pytest
import uvicorn
from openai.types.responses import Response, ResponseStreamEvent

import coremill
from coremill.server import access, app, service
from tests.support.chats import CITY, TOOLS, convert_tool_model, image_part, script, user
from tests.support.servers import serving
from tests.support.vision import noise

# Before either library is imported, so that neither sends anything anywhere.
os.environ["DO_NOT_TRACK"] = "1"
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", OTEL_SDK_DISABLED="true", LOGFIRE_SEND_TO_LOGFIRE="false"
)

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}</tool_call>'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return convert_tool_model(tmp_path_factory.mktemp("served"), context=2048)


@pytest.fixture(scope="module")
def client(model, qwen_bundle):
    """The server is a thread of this process, so that a test can script its replies."""
    bundles = {"tools": coremill.load(model[0]), "sees": coremill.load(qwen_bundle)}
    served = app.make_app(service.Service(bundles, 1 << 20, 4), access.Access("127.0.0.1"))
    server = uvicorn.Server(uvicorn.Config(served, lifespan="off", ws="none", log_level="critical"))
    with app.listen("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            yield client
        server.should_exit = True
        thread.join()


@pytest.fixture
def say(model, monkeypatch):
    return lambda text: script(monkeypatch, [*model[2].encode(text), 2])


def raw_events(client, **request):
    """Each event's JSON, after checking its name, its number and its type."""
    with client.responses.with_streaming_response.create(model="tools", stream=True, **request) as answer:
        blocks = [block.split("\n") for block in answer.read().decode().removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    assert [EVENT.validate_python(event, strict=True).sequence_number for event in events] == [
        *range(len(events))
    ]
    return events


def both_ways(client, **request):
    """The response, which a stream must give too, as OpenAI's client gathers it."""

    def said(response):
        return [item.model_dump(exclude={"id"}) for item in response.output], response.status

    answer = client.responses.with_raw_response.create(model="tools", **request)
    whole, events = Response.model_validate_json(answer.text, strict=True), raw_events(client, **request)
    last = events[-1]["response"]
    assert said(Response.model_validate(last)) == said(whole)
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last[
        "output"
    ]
    for item in last["output"]:
        pieces = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(pieces) == (item["content"][0]["text"] if "content" in item else item["arguments"])
    with client.responses.stream(model="tools", **request) as stream:
        assert [event.type for event in stream] == [event["type"] for event in events]
    return whole


def test_a_reply_is_the_chat_completions(client):
    options = {"temperature": 1, "top_logprobs": 2, "extra_body": {"seed": 3, "logit_bias": {"2": -100}}}
    messages = [{"role": "system", "content": "Be brief."}, user("Hello")]
    chat = client.chat.completions.create(
        model="tools", messages=messages, max_tokens=9, logprobs=True, **options
    )
    response = both_ways(client, instructions="Be brief.", input="Hello", max_output_tokens=9, **options)
    assert response.output_text == chat.choices[0].message.content != ""
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    ours, expected = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [each.bytes for each in ours] == [each.bytes for each in expected]


def test_reasoning_text_and_calls_are_items_that_come_back_as_one_turn(client, say, monkeypatch):
    say(f"Hm.</think>Wait.{CALL}{CALL}")
    request = {"tools": FUNCTIONS, "reasoning": {"effort": "low"}}
    response = both_ways(client, input="Rain?", **request)
    thought, _, call, other = response.output
    assert (thought.content[0].text, response.output_text, response.status) == ("Hm.", "Wait.", "completed")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo", "days": 2})
    assert response.usage.output_tokens_details.reasoning_tokens == 3 and call.call_id != other.call_id
    assert len(both_ways(client, input="Rain?", parallel_tool_calls=False, **request).output) == 3

    seen, stream = [], coremill.TextModel.stream
    monkeypatch.setattr(coremill.TextModel, "stream", lambda b, m, **o: seen.append(m) or stream(b, m, **o))
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "Wet"} for c in (call, other)]
    client.responses.create(model="tools", input=[user("Rain?"), *response.output, *results], **request)
    _, turn, *answers = seen[0]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm.", [{"type": "text", "text": "Wait."}])
    assert [each["id"] for each in turn["tool_calls"]] == [each["tool_call_id"] for each in answers]


def test_an_empty_reply_and_one_cut_in_its_reasoning(client, say):
    say("")
    assert [item.type for item in both_ways(client, input="Hi").output] == ["message"]
    say("Hm, well")
    (thought,) = both_ways(client, input="Hi", reasoning={"effort": "high"}, max_output_tokens=2).output
    assert (thought.content[0].text, thought.status) == ("Hm", "incomplete")


def test_a_schema_and_each_tool_choice_are_followed(client):
    text = {"format": {"type": "json_schema", "name": "trip", "schema": CITY, "strict": True}}
    assert json.loads(both_ways(client, input="Where?", text=text).output_text).keys() == {"city", "days"}
    now = {"type": "function", "name": "now"}
    for choice in (now, {"type": "allowed_tools", "mode": "required", "tools": [now]}):
        assert both_ways(client, input="When?", tools=FUNCTIONS, tool_choice=choice).output[0].name == "now"


def test_an_image_is_seen_as_in_a_chat(client):
    part = image_part(noise(64, 64))
    chat = client.chat.completions.create(model="sees", messages=[user([part])], max_tokens=4)
    content = [{"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}]
    response = client.responses.create(model="sees", input=[user(content)], max_output_tokens=4)
    assert (response.output_text, response.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


@pytest.mark.parametrize(
    ("request_", "field", "phrase"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state"),
        ({"conversation": "conv_1"}, "conversation", "keeps no state"),
        ({"tools": [*FUNCTIONS, {"type": "web_search"}]}, "tools[2].type", "web_search"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "letters"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"input": []}, "input", "empty"),
        ({"input": "a" * 3000}, "input", "context"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type", "keeps no state"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role", "robot"),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0].type", "input_file"),
        (
            {"input": [user([{"type": "input_image", "image_url": "a.png"}])]},
            "input[0].content[0].image_url",
            "data:",
        ),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input[0].call_id",
            "earlier",
        ),
        (
            {"input": [{"type": "function_call", "call_id": "a", "name": "now", "arguments": "["}]},
            "input[0].arguments",
            "JSON object",
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": 7}}}},
            "text.format",
            "type",
        ),
    ],
)
def test_a_refusal_names_the_requests_own_field(client, request_, field, phrase):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=phrase) as caught:
            client.responses.create(
                **{"model": "tools", "input": "Hi", "instructions": None} | request_, stream=stream
            )
        assert caught.value.param == field


def test_a_failure_in_a_stream_is_its_last_event(client, monkeypatch):
    def overflow(stream):
        raise coremill.CoremillError("The logits overflowed.")

    monkeypatch.setattr(coremill.TextStream, "deltas", overflow)
    last = raw_events(client, input="Hi")[-1]
    assert (last["type"], last["message"]) == ("error", "The logits overflowed.")
    with pytest.raises(openai.APIError, match="overflowed"):
        list(client.responses.create(model="tools", input="Hi", stream=True))


class Forecast(pydantic.BaseModel):
    wet: bool


@pytest.fixture(scope="module")
def url(model):
    with serving(model[0]) as (url, _):
        yield url


def weather_tool(asked):
    def weather(tomorrow: bool) -> str:
        """Gives the weather."""
        asked.append(tomorrow)
        return "Rain"

    return weather


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_runs_a_tool_and_gets_a_typed_result(url, model, streams):
    import agents

    agents.set_tracing_disabled(True)
    asked, no_call = [], {"logit_bias": {str(model[2].convert_tokens_to_ids("<tool_call>")): -100}}

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            agent = agents.Agent(
                name="Forecaster",
                instructions="Be brief.",
                model=agents.OpenAIResponsesModel("tools", client),
                # The weights are random, so the first turn is made to call, and the second to answer.
                model_settings=agents.ModelSettings(tool_choice="required", extra_body=no_call),
                tools=[agents.function_tool(weather_tool(asked))],
                output_type=Forecast,
            )
            if not streams:
                return await agents.Runner.run(agent, "Rain?")
            result = agents.Runner.run_streamed(agent, "Rain?")
            assert len([event async for event in result.stream_events()]) > 10
            return result

    assert isinstance(asyncio.run(run()).final_output, Forecast) and len(asked) == 1


@pytest.mark.parametrize("streams", [False, True])
def test_pydantic_ai_runs_a_tool_and_gets_a_typed_result(url, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all(False)
    asked = []

    def settings(context):
        name = "final_result" if asked else "weather"
        return {"extra_body": {"tool_choice": {"type": "function", "name": name}}}

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            served = OpenAIResponsesModel("tools", provider=OpenAIProvider(openai_client=client))
            agent = Agent(
                served,
                instructions="Be brief.",
                tools=[weather_tool(asked)],
                output_type=Forecast,
                model_settings=settings,
            )
            if not streams:
                return (await agent.run("Rain?")).output
            async with agent.run_stream("Rain?") as result:
                return await result.get_output()

    assert isinstance(asyncio.run(run()), Forecast) and len(asked) == 1

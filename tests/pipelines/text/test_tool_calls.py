"""Reading tool calls out of replies, and writing conversations back. The Swift tests read the same vectors."""

import json
import random
from pathlib import Path

import pytest
from mlx_lm.tool_parsers import gemma4, json_tools, minicpm5, mistral, pythonic, qwen3_coder

import coremill
from coremill.pipelines.text.run.dialects import CALL_FORMATS, THINKING_FORMATS, Dialect, FunctionCall
from coremill.pipelines.text.run.reading import ReplyReader
from tests.support.chats import TOOLS, script, user
from tests.support.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, save_tiny, save_tokenizer
from tests.support.converting import convert_plain

VECTORS = Path(__file__).parents[2] / "vectors"
REPLIES = json.loads((VECTORS / "replies.json").read_text("utf-8"))
CONVERSATIONS = json.loads((VECTORS / "conversations.json").read_text("utf-8"))


def read(pieces, form, tools, thinking=None, cut=False):
    reader = ReplyReader(Dialect(THINKING_FORMATS.get(thinking), CALL_FORMATS[form]), tools)
    found = [*(reader.read(piece, False) for piece in pieces), reader.read("", True, cut)]
    calls = [call for each in found for call in each.tool_calls]
    assert len({call["id"] for call in calls}) == len(calls)
    calls = [[call["function"]["name"], json.loads(call["function"]["arguments"])] for call in calls]
    # As text, so that 1, 1.0 and true differ.
    return "".join(each.reasoning for each in found), "".join(each.text for each in found), json.dumps(calls)


def in_random_pieces(text, draw):
    cuts = sorted(draw.sample(range(len(text) + 1), draw.randint(0, len(text))))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("case", REPLIES["cases"], ids=lambda case: f"{case['form']}: {case['name']}")
def test_each_form_reads_what_its_models_write(case):
    expected = case.get("reasoning", ""), case.get("text", ""), json.dumps(case["calls"])
    for pieces in ([case["reply"]], list(case["reply"])):
        assert read(pieces, case["form"], REPLIES["tools"], case.get("thinking"), case.get("cut")) == expected


@pytest.mark.parametrize(
    ("form", "peer"),
    [
        ("hermes", json_tools),
        ("tagged", qwen3_coder),
        ("gemma", gemma4),
        ("pythonic", pythonic),
        ("mistral", mistral),
        ("minicpm", minicpm5),
    ],
)
def test_mlx_lm_reads_the_calls_that_we_write(form, peer):
    arguments = {"text": "7", "n": 3, "on": True, "tags": ["a, b: c"]}
    written = CALL_FORMATS[form].write([FunctionCall("f", arguments)])
    body = written.removeprefix(peer.tool_call_start).removesuffix(CALL_FORMATS[form].closing).strip()
    found = peer.parse_tool_call(body, [{"function": {"name": "f", "parameters": REPLIES["tools"]["f"]}}])
    assert (found if isinstance(found, list) else [found]) == [{"name": "f", "arguments": arguments}]


SCRAPS = [
    "a",
    "é語🙂",
    " ",
    "\n",
    "\\",
    '"',
    "'",
    ",",
    ":",
    "=",
    "(",
    ")]",
    "{",
    "}",
    "<",
    "7",
    "None",
    "true",
    "\0",
]
SCRAPS += ["</tool_call>", "<tool_call|>", "<|tool_call_end|>", "[TOOL_CALLS]", "; ", "\\n", "<think>"]
KEYS = ["city", "from", "max-age", "é", "name", "arguments", "_1"]


def random_value(draw, depth=0):
    """A value, and a schema for it."""
    kind = draw.choice(
        ["string", "string", "integer", "number", "boolean", "null", "array", "object"][: 8 - depth]
    )
    if kind == "object":
        members = {key: random_value(draw, 2) for key in draw.sample(KEYS, draw.randint(0, 3))}
        properties = {key: schema for key, (_, schema) in members.items()}
        return {key: value for key, (value, _) in members.items()}, {"type": kind, "properties": properties}
    if kind == "array":
        items = [random_value(draw, 2) for _ in range(draw.randint(0, 3))]
        return [value for value, _ in items], {"type": kind, "prefixItems": [schema for _, schema in items]}
    values = {
        "string": "".join(draw.choices(SCRAPS, k=draw.randint(0, 5))),
        "integer": draw.choice([0, -7, 2**63 + 1]),
        "number": draw.choice([0.5, -1e-9, 3.0, 1.5e300]),
        "boolean": draw.random() < 0.5,
        "null": None,
    }
    spellings = [{"type": kind}, {"type": [kind]}, {"allOf": [{"type": kind}]}, {"enum": [values[kind]]}]
    return values[kind], draw.choice(spellings)


def as_python_writes_it(calls):
    listed = (f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})" for name, arguments in calls)
    return f"<|tool_call_start|>[{', '.join(listed)}]<|tool_call_end|>"


def as_named(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in calls)


@pytest.mark.parametrize(
    ("form", "write"),
    [
        *((name, form.write) for name, form in CALL_FORMATS.items()),
        ("pythonic", as_python_writes_it),
        ("mistral", as_named),
    ],
)
def test_any_call_streamed_in_any_pieces_is_read_back_equal(form, write):
    for seed in range(150):
        draw, calls, tools = random.Random(seed), [], {}
        for name in draw.sample(["f", "tide-table", "a.b", "if"], draw.randint(1, 3)):
            members = {key: random_value(draw) for key in draw.sample(KEYS, draw.randint(0, 4))}
            tools[name] = {"properties": {key: schema for key, (_, schema) in members.items()}}
            calls.append(FunctionCall(name, {key: value for key, (value, _) in members.items()}))
        assert read(in_random_pieces(write(calls), draw), form, tools) == ("", "", json.dumps(calls)), seed


@pytest.mark.slow
def test_a_mangled_reply_reads_the_same_in_any_pieces_and_loses_no_text():
    draw = random.Random(0)
    for _ in range(2000):
        case, other = draw.choices(REPLIES["cases"], k=2)
        at, start = draw.randrange(len(case["reply"])), draw.randrange(len(other["reply"]))
        reply = (
            case["reply"][:at]
            + other["reply"][start:][: draw.randrange(20)]
            + case["reply"][at + draw.randrange(9) :]
        )
        given = case["form"], REPLIES["tools"], case.get("thinking"), draw.random() < 0.2
        _, text, calls = whole = read([reply], *given)
        assert read(in_random_pieces(reply, draw), *given) == whole, reply
        assert text == reply or calls != "[]" or "thinking" in case, reply


def test_deep_nesting_is_no_call():
    reply = '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}"
    assert read([reply], "hermes", {}) == ("", reply, "[]")


@pytest.mark.parametrize("case", CONVERSATIONS, ids=lambda case: case["name"])
def test_every_message_call_and_result_reaches_the_prompt(llama_folder, tmp_path, case):
    (llama_folder / "chat_template.jinja").write_text(case["template"])
    bundle = coremill.load(convert_plain(llama_folder, tmp_path / "bundle", context=1024).path)
    if case["prompt"] is None:
        with pytest.raises(coremill.OptionError, match=r"leaves `messages\[0\]` out"):
            bundle.encode(case["messages"])
    else:
        assert bundle.decode(bundle.encode(case["messages"])) == case["prompt"]


# MiniCPM5's and Granite 3.3's forms are those of llama.cpp's models/templates. LFM3 has Qwen3-Coder's.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "marks", "taught", "reply"),
    [
        (
            "llama",  # MiniCPM5
            ["<function", "</function>", "<param", "</param>"],
            '<function name="function-name"><param name="param-name">param-value</param></function>',
            '<function name="weather"><param name="city">Oslo</param><param name="days">2</param></function>',
        ),
        (
            "lfm3",
            ["<tool_call>", "</tool_call>"],
            "<tool_call><function=f><parameter=key>",
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
        (
            "granite",
            ["<|tool_call|>"],
            "respond only with <|tool_call|> followed by a JSON list",
            '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]',
        ),
    ],
)
def test_a_bundle_finds_its_form_and_reads_forces_and_shows_a_call(
    tmp_path, monkeypatch, model_type, marks, taught, reply
):
    save_tiny(tmp_path, model_type)
    template = f"{{% if tools %}}{{{{ tools | tojson }}}}{taught}{{% endif %}}{CHAT_TEMPLATE}"
    tokenizer = save_tokenizer(tmp_path, SPECIAL_TOKENS + marks, template)
    bundle = coremill.load(convert_plain(tmp_path, tmp_path / "bundle", context=1024).path)
    forced = bundle.generate("Rain?", tools=TOOLS[:1], tool_choice="required")
    assert json.loads(forced.tool_calls[0]["function"]["arguments"]).keys() == {"city", "days"}
    script(monkeypatch, [*tokenizer.encode(reply), 2])
    said = bundle.generate("Rain?", tools=TOOLS)
    assert (said.text, said.tool_calls[0]["function"]["arguments"]) == ("", '{"city": "Oslo", "days": 2}')
    assert reply in bundle.decode(bundle.encode([user("Rain?"), said.message, user("So?")]))

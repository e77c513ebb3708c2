"""Sampling, stop strings, schemas, thinking and tool calls."""

import json

import jsonschema
import numpy as np
import pytest
import torch
import transformers

import coremill
from coremill.pipelines.text.run.constraints import GrammarConstraint, Grammars
from coremill.runtime.sampling import Sampler, Sampling
from tests.support.chats import CITY, TOOLS, script
from tests.support.checkpoints import edit_json, random_ids, reference_logits
from tests.support.converting import convert_plain
from tests.support.vocabularies import opened, trained

TOKENS = 263  # the head has 277 rows


def test_bias_and_repetition_penalty_give_transformers_tokens(tool_model, bundle):
    ids, asked = random_ids(30, TOKENS), {"max_tokens": 24, "end_ids": []}
    expected = tool_model[1].generate(
        torch.tensor([ids]),
        max_new_tokens=24,
        eos_token_id=276,
        repetition_penalty=1.6,
        sequence_bias=[[[40], 3.0], [[41], 2.5]],
        suppress_tokens=list(range(TOKENS, 277)),
    )[0, 30:]
    tokens = bundle.generate(ids, repetition_penalty=1.6, logit_bias={40: 3.0, "41": 2.5}, **asked).tokens
    assert tokens == expected.tolist() != bundle.generate(ids, logit_bias={40: 3, 41: 2.5}, **asked).tokens


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]), ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1])],
)
def test_presence_and_frequency_count_the_reply_alone(penalty, expected):
    sampler = Sampler(np.ones(3, bool), Sampling(**penalty), prompt=[0, 0, 0])
    assert [sampler(np.array([3.0, 2.0, 0.0])) for _ in expected] == expected


def test_min_p_keeps_what_transformers_keeps():
    logits = np.random.default_rng(0).normal(size=20).astype(np.float32)
    kept = transformers.MinPLogitsWarper(0.2)(None, torch.tensor(logits)[None] / 0.7)[0].isfinite()
    sampler = Sampler(np.ones(20, bool), Sampling(temperature=0.7, min_p=0.2, seed=0))
    assert {sampler(logits) for _ in range(600)} == set(kept.nonzero()[:, 0].tolist())


def test_the_models_defaults_apply_only_when_asked_and_yield_to_keywords(llama_folder, tmp_path):
    defaults = {"temperature": 1.7, "top_k": 9, "repetition_penalty": 1.2}
    edit_json(llama_folder / "generation_config.json", do_sample=True, **defaults)
    bundle = coremill.load(convert_plain(llama_folder, tmp_path / "bundle", context=64).path)

    def tokens(**options):
        return bundle.generate("Hi", seed=1, max_tokens=12, **options).tokens

    assert tokens(model_defaults=True) == tokens(**defaults) != tokens()
    assert tokens(model_defaults=True, temperature=0.0) == tokens(repetition_penalty=1.2)


def test_logprobs_are_transformers(tool_model, bundle):
    ids = random_ids(40, TOKENS)
    reply = bundle.generate(ids, max_tokens=3, logprobs=4, temperature=2, seed=0)
    ids += reply.tokens
    expected = torch.tensor(reference_logits(tool_model[1], ids)).log_softmax(-1)
    for entries, first in ((reply.logprobs, 40), (bundle.logprobs(ids, top=4), 1)):
        assert [entry.id for entry in entries] == ids[first:]
        for entry, row in zip(entries, expected[first - 1 :], strict=False):
            found = [entry.logprob, *(rival.logprob for rival in entry.top)]
            assert found == pytest.approx(
                [row[entry.id].item(), *row[:TOKENS].topk(4).values.tolist()], abs=0.01
            )
    assert (
        bytes(b for entry in bundle.logprobs(bundle.encode("a語 🙂", raw=True)) for b in entry.bytes)
        == "語 🙂".encode()
    )


def test_a_stop_string_is_found_across_tokens_and_never_shown(tool_model, bundle, monkeypatch):
    script(monkeypatch, tool_model[2].encode("a ST b STÖP c<|im_end|>"))
    reply = bundle.stream("Hi", stop=["STÖP", " c"])
    assert ("".join(reply), reply.result().text, reply.result().stop_reason) == ("a ST b ", "a ST b ", "stop")
    assert bundle.generate("Hi", stop="c!").text == "a ST b STÖP c"


def test_a_raw_prompt_that_ends_within_a_character_is_continued(tool_model, bundle, monkeypatch):
    ids = tool_model[2].encode("a語b<|im_end|>")
    script(monkeypatch, ids[2:])
    assert bundle.generate(ids[:2]).text == "語b"


SCHEMAS = [
    CITY,
    {"type": "array", "items": {"type": "string", "maxLength": 4}, "minItems": 1, "maxItems": 3},
    {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/c"}], "$defs": {"c": CITY}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 20}]},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_samples_follow_the_schema(bundle, schema):
    for seed in range(5):
        reply = bundle.generate("Hi", json_schema=schema, temperature=1.5, seed=seed)
        assert reply.stop_reason == "eos"
        jsonschema.validate(json.loads(reply.text), schema)


def test_a_schema_holds_with_byte_fallback_tokens(tmp_path):
    backend = trained("byte-fallback")
    rows, branch = backend.get_vocab_size(), Grammars(opened(backend, tmp_path), [1]).of_schema(CITY)
    sampler = Sampler(
        np.ones(rows, bool),
        Sampling(1, seed=0),
        (),
        GrammarConstraint([branch], np.ones(rows, bool), [1], []),
    )
    jsonschema.validate(json.loads(backend.decode(list(iter(lambda: sampler(np.zeros(rows)), 1)))), CITY)


@pytest.mark.parametrize(
    ("schema", "word"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"type": "null"}}}, "x-guidance": {"lenient": True}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"$ref": "other.json"}, "other.json"),
    ],
)
def test_an_unsupported_schema_is_refused_by_keyword(bundle, schema, word):
    with pytest.raises(coremill.OptionError, match=f"enforced.*{word}") as refusal:
        bundle.generate("Hi", json_schema=schema)
    assert refusal.value.option == "json_schema"


def test_a_schema_waits_for_thinking_that_the_template_opened(tool_model, bundle, monkeypatch):
    script(monkeypatch, tool_model[2].encode("Hm.</think>"))
    reply = bundle.generate("Hi", json_schema=CITY, template_vars={"enable_thinking": True})
    assert reply.reasoning == "Hm."
    jsonschema.validate(json.loads(reply.text), CITY)


@pytest.mark.slow
def test_a_required_call_follows_its_tools_schema(bundle):
    names = set()
    for seed in range(8):
        reply = bundle.generate("Hi", tools=TOOLS, tool_choice="required", temperature=3, seed=seed)
        ((name, arguments),) = (call["function"].values() for call in reply.tool_calls)
        assert (reply.text, reply.stop_reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(arguments), CITY if name == "weather" else {"const": {}})
        names.add(name)
    assert names == {"weather", "now"}
    for tool in TOOLS:
        (call,) = bundle.generate("Hi", tools=TOOLS, tool_choice=tool).tool_calls
        assert call["function"]["name"] == tool["function"]["name"]


def test_with_tools_and_a_schema_the_model_may_choose_either(bundle):
    asked = {"tools": TOOLS, "json_schema": CITY}
    assert bundle.generate("Hi", logit_bias={261: 50}, **asked).tool_calls
    jsonschema.validate(json.loads(bundle.generate("Hi", logit_bias={261: -50}, **asked).text), CITY)


def test_tools_that_the_template_would_leave_out_are_refused_unless_forced(tiny_llama, tmp_path):
    bundle = coremill.load(convert_plain(tiny_llama[0], tmp_path / "bundle", context=512).path)
    with pytest.raises(coremill.OptionError, match="leaves tools out"):
        bundle.generate("Use weather and now.", tools=TOOLS)
    reply = bundle.generate("Hi", tools=TOOLS, tool_choice=TOOLS[0])
    assert reply.stop_reason == "tool_calls"
    assert reply.prompt_tokens == len(ids := bundle.encode("Hi", tools=TOOLS))
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in bundle.decode(ids)

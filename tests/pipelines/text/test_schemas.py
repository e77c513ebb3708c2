"""A reply that finishes validates with `jsonschema`, or its schema is refused by name."""

import random
from contextlib import suppress
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import coremill
from tests.support.schemas import damaged, random_replies, random_schema


@pytest.mark.slow
def test_whatever_finishes_validates():
    finished = 0
    for seed in range(300):
        schema = random_schema(random.Random(seed))
        with suppress(coremill.OptionError):
            for value in random_replies(schema, seed, count=3, most_tokens=60):
                jsonschema.Draft202012Validator(schema).validate(value)
                finished += 1
    assert finished > 300


@pytest.mark.slow
def test_a_malformed_schema_is_refused_or_followed(outcomes):
    for seed in range(400):
        draw = random.Random(seed)
        schema = damaged(random_schema(draw), draw)
        with outcomes:
            list(random_replies(schema if isinstance(schema, dict) else {}, seed, count=1, most_tokens=20))
    assert outcomes.passed > 50 and outcomes.refused > 50


class Bus(pydantic.BaseModel):
    by: Literal["bus"] = "bus"


class Ferry(pydantic.BaseModel):
    by: Literal["ferry"] = "ferry"
    then: "Trip | None" = None


class Trip(pydantic.BaseModel):
    leg: Annotated[Bus | Ferry, pydantic.Field(discriminator="by")]


def keys_in(value):
    return (
        {*value, *(key for item in value.values() for key in keys_in(item))}
        if isinstance(value, dict)
        else set()
    )


A, B = ({"type": "object", "properties": {key: {"type": "null"}}, "required": [key]} for key in "ab")


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (Trip.model_json_schema(), {"leg", "by", "then"}),
        ({"allOf": [A, {"$ref": "#/$defs/b"}], "$defs": {"b": B}}, {"a", "b"}),
        ({**A, "anyOf": [B, {"properties": {"c": A}}]}, {"a", "b", "c"}),
        ({"allOf": [{"type": "object", "properties": {"c": each}} for each in (A, B)]}, {"a", "b", "c"}),
        ({**A, "required": ["a", "z"], "properties": {"a": {"const": 1}, "z": {"const": 1}}}, {"a", "z"}),
    ],
)
def test_objects_stay_closed_however_schemas_are_combined(schema, keys):
    values = list(random_replies(schema, 0, count=25))
    for value in values:
        jsonschema.validate(value, schema)
    assert set().union(*map(keys_in, values)) == keys


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        {"type": "number", "exclusiveMinimum": 0.5, "exclusiveMaximum": 0.500000001},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "minimum": 1234567890123456789},
        {"type": "number", "minimum": 1e-300, "maximum": 1e308},
        {"type": "string", "pattern": r"^\W[^\w]$"},
        {"type": "object", "patternProperties": {"a": {"type": "null"}}},
    ],
)
def test_bounds_and_patterns_hold_at_their_edges(schema):
    values = list(random_replies(schema, 0, count=25, most_tokens=60))
    assert values
    for value in values:
        jsonschema.validate(value, schema)


def chain(link, length):
    links = {f"a{n}": link({"$ref": f"#/$defs/a{n + 1}"}) for n in range(length)}
    return {"$defs": links | {f"a{length}": {}}, "$ref": "#/$defs/a0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(lambda next: next, 20_000), "deeper than the limit"),
        (chain(lambda next: {"items": next}, 500), "deeper than the limit"),
        (chain(lambda next: {"anyOf": [next, next]}, 40), "limit of 20,000 parts"),
        ({"$ref": "#"}, "deeper than the limit"),
        ({"description": "a" * 1_000_001}, "longer than the limit"),
        ({"enum": list(range(30_000))}, "limit of 20,000 parts"),
        ({"pattern": "((a?){1000}){1000}"}, "repeats past the limit"),
        ({"allOf": [{"pattern": str(n)} for n in range(99)]}, "more patterns than the limit"),
        ({"properties": {"id": {"enum": [1234567890123456789]}}}, "at id, .*1234567890123456789"),
        ({"properties": {"fare": {"pattern": "^(?!00)"}}}, r"at fare, the pattern \^\(\?!00\) .*look-ahead"),
        ({"items": {"multipleOf": 0.01}}, r"at \[\], multipleOf"),
        ({"properties": {"a": {"required": "b"}}}, "at a, required is malformed"),
        ({"minProperties": 3}, "minProperties"),
        ({"oneOf": [A, {"type": "object", "properties": {"b": {}}}]}, "two alternatives of oneOf"),
    ],
)
def test_a_refusal_names_the_place_and_the_cause(bundle, schema, cause):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with pytest.raises(coremill.OptionError, match=cause):
        bundle.generate("Hi", json_schema=schema)
    with pytest.raises(coremill.CoremillError, match=f"{cause}|context"):
        bundle.generate("Hi", tools=[tool], tool_choice="required")

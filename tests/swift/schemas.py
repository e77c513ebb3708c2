"""Schemas for Swift's matcher, with documents that `jsonschema` has judged, and vocabularies that were trained on them.

`write FOLDER` saves those. `validate FILE` prints each reply in a list of [name, text] that its schema does not allow.
"""

import json
import random
import sys
from pathlib import Path
from typing import Annotated, Literal

from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


class Person(BaseModel):
    name: str = Field(min_length=1, max_length=12)
    age: int = Field(ge=0, le=120)
    nickname: str | None = None
    role: Literal["admin", "adult", "ad"] = "ad"


class Tree(BaseModel):
    value: int
    children: list["Tree"] = Field(default=[], max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, le=90.5)


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=3)
    owner: Person | None


class Ledger(BaseModel):
    totals: dict[str, float]
    point: tuple[int, bool]


def _operation(sign):
    properties = {"left": {"$ref": "#"}, "sign": {"const": sign}}
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = {
    **{model.__name__: model.model_json_schema() for model in (Person, Tree, Home, Ledger)},
    # As `@Generable` encodes one: ml-explore/mlx-swift-lm, Tests/MLXFoundationModelsTests/TestHelpers.swift
    "generable": {
        "type": "object",
        "title": "Trip",
        "additionalProperties": False,
        "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 7}, "to": {"$ref": "#/$defs/To"}},
        "required": ["days", "to"],
        "x-order": ["to", "days"],
        "$defs": {"To": {"type": "string", "enum": ["Århus", "東京", 'a"b']}},
    },
    "anything": {},
    "string": {"type": "string"},
    "lengths": {"type": "string", "minLength": 3, "maxLength": 5},
    "integer": {"type": "integer"},
    "negative": {"type": "integer", "minimum": -1050, "exclusiveMaximum": -97.5},
    "number": {"type": "number"},
    "share": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    "around zero": {"type": "number", "minimum": -2.5e-3, "maximum": 17.25},
    "constants": {"enum": [1, 12, 1.5, "1", None, [1, "a"], {"a": True}]},
    "narrowed": {
        "enum": [1, 5, 9, "ab", "abc", None],
        "type": ["integer", "string"],
        "minimum": 5,
        "maxLength": 2,
    },
    "bounded": {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 2, "maxItems": 4},
    "optional": {"type": "object", "properties": {key: {"type": "boolean"} for key in ("a", "ab", "b\n")}},
    "extras": {
        "type": "object",
        "properties": {"a": {"type": "null"}, "never": False},
        "required": ["b"],
        "additionalProperties": {"type": "integer", "minimum": 3, "maximum": 30},
    },
    "ambiguous": {"anyOf": [_operation("+"), _operation("*"), {"type": "integer", "minimum": 0}]},
    "short or named": {"anyOf": [{"type": "string", "maxLength": 2}, {"const": "the cat sat"}]},
    "merged": {
        "allOf": [{"$ref": "#/$defs/small"}, {"minimum": 8}],
        "anyOf": [{"maximum": 11}, {"minimum": 95}],
        "$defs": {"small": {"type": "integer", "maximum": 100}},
    },
}
PIECES = ["a", "b", "the", " cat", " sat", "é", "語", "🙂", '"', "\\", "\n", "\x00", "/", "}", ", "]


def _draw(schema, root, draw, depth):
    """Draws a value in the schema's shape. It heeds no bound, so many are invalid."""
    schema = schema if isinstance(schema, dict) else {}
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _draw(root if name == "#" else root["$defs"][name], root, draw, depth)
    if branches := schema.get("allOf", [])[:1] or schema.get("anyOf") or schema.get("oneOf"):
        return _draw(draw.choice(branches) if depth < 4 else branches[-1], root, draw, depth)
    if "enum" in schema or "const" in schema:
        return draw.choice(schema.get("enum") or [schema.get("const")])
    kinds = schema.get("type", ["null", "boolean", "number", "string", "array", "object"])
    count = draw.randrange(6 if depth == 0 else max(1, 4 - depth))

    def inner(part):
        return _draw(part, root, draw, depth + 1)

    match draw.choice(kinds) if isinstance(kinds, list) else kinds:
        case "boolean":
            return draw.random() < 0.5
        case "string":
            return "".join(draw.choices(PIECES, k=draw.randrange(6)))
        case "integer" | "number" as kind:
            bounds = [value for key, value in schema.items() if key.lower().endswith(("minimum", "maximum"))]
            near = draw.choice(bounds or [0, 7, -(10**12)]) + draw.choice([0, 1, -1, draw.uniform(-9, 9)])
            if kind == "integer":
                return round(near)
            return draw.choice([round(near, 3), round(draw.random(), 2), near if bounds else near * 1e-30])
        case "array":
            return [inner(part) for part in schema.get("prefixItems") or [schema.get("items")] * count]
        case "object":
            listed, required = schema.get("properties", {}), schema.get("required", [])
            others = schema.get("additionalProperties", "properties" not in schema)
            keys = dict.fromkeys([*schema.get("x-order", listed), *required])
            keys = [key for key in keys if draw.random() < (0.95 if key in required else 0.6)]
            keys += [f"k{n}é" for n in range(count if others else 0)]
            return {key: inner(listed.get(key, others)) for key in keys}
    return None


def documents(schema):
    """Texts as Python writes them, by whether `jsonschema` allows them."""
    draw, validator = random.Random(0), Draft202012Validator(schema)
    found = {True: {}, False: {}}
    for _ in range(200):
        value = _draw(schema, schema, draw, 0)
        escapes = isinstance(value, str) and schema.get("type") == "string" and draw.random() < 0.5
        found[validator.is_valid(value)][json.dumps(value, ensure_ascii=escapes)] = None
    return {"valid": list(found[True])[:8], "invalid": list(found[False])[:40]}


def vocabularies(texts):
    """Neither splits at punctuation, so their tokens run across strings, keys and brackets."""
    settings = {"special_tokens": ["</s>"], "show_progress": False}
    level = Tokenizer(models.BPE())
    level.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    level.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    level.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, **settings)
    )

    fallback = Tokenizer(models.BPE())
    fallback.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    fallback.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=150, limit_alphabet=45, **settings))
    trained = json.loads(fallback.to_str())["model"]
    ids = {piece: id for id, piece in enumerate([*trained["vocab"], *(f"<0x{n:02X}>" for n in range(256))])}
    fallback.model = models.BPE(ids, [tuple(pair) for pair in trained["merges"]], byte_fallback=True)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    fallback.decoder = decoders.Sequence(list(steps))
    return {"byte-level": level, "byte-fallback": fallback}


def write(folder):
    cases = [{"name": name, "schema": json.dumps(each), **documents(each)} for name, each in SCHEMAS.items()]
    folder.mkdir(parents=True)
    (folder / "cases.json").write_text(json.dumps(cases))
    for name, tokenizer in vocabularies([text for case in cases for text in case["valid"]]).items():
        tokenizer.save(str(folder / f"{name}.json"))


def validate(file):
    for name, text in json.loads(file.read_bytes()):
        try:
            value = json.loads(text)
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # no infinity, or half of a pair
            errors = [error.message for error in Draft202012Validator(SCHEMAS[name]).iter_errors(value)]
        except ValueError as error:
            errors = [str(error)]
        for error in errors:
            sys.stdout.write(f"{(name, text, error)!a}\n")


if __name__ == "__main__":
    {"write": write, "validate": validate}[sys.argv[1]](Path(sys.argv[2]))

"""Seeded samples that follow a JSON schema, beside free ones. The weights are real."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema

import coremill
from benchmarks.support.checkpoints import SMOLLM2_135M
from benchmarks.support.figures import Figure
from tests.support.converting import convert_plain

SEEDS, FREE_EVERY = 20, 4


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Any, least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


_WORD, _SMALL = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 99}
_POINT = {"$ref": "#/$defs/point"}
SCHEMAS = {
    "Name a person and their age.": _object(name=_WORD, age=_SMALL),
    "Is the sea salty?": _object(answer={"type": "boolean"}),
    "Pick a colour.": {"enum": ["red", "grün", "青", None]},
    "List some numbers.": _list(_SMALL, 2, 4),
    "Give a date.": _object(date={"type": "string", "format": "date"}),
    "Give a product code.": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "Give a city within a trip.": _object(trip=_object(city=_WORD)),
    "Give a word or a number.": _object(value={"anyOf": [_WORD, _SMALL]}),
    "Give a pair.": {"type": "array", "prefixItems": [{"const": "x"}, _SMALL], "items": False, "minItems": 2},
    "Give a line's two ends.": {"$defs": {"point": _list(_SMALL, 2, 2)}, **_object(a=_POINT, b=_POINT)},
}


def _is_valid(text: str, schema: Any) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def run(scratch: Path) -> Iterator[Figure]:
    bundle = coremill.load(convert_plain(SMOLLM2_135M, scratch / "bundle", context=1024).path, "portable")

    def timed(prompt: str, **options: Any) -> tuple[coremill.Generation, float]:
        """With the prompt cached, so that the time is the reply's, and that of compiling its schema."""
        started = time.perf_counter()
        return bundle.generate(prompt, temperature=1.0, **options), time.perf_counter() - started

    valid, held_seconds, free_seconds = 0, 0.0, 0.0
    for question, schema in SCHEMAS.items():
        timed(prompt := f"{question} Answer in JSON.", json_schema=schema, max_tokens=1)
        for seed in range(SEEDS):
            reply, seconds = timed(prompt, json_schema=schema, seed=seed)
            valid += _is_valid(reply.text, schema)
            if seed % FREE_EVERY == 0:
                held_seconds += seconds
                free_seconds += timed(prompt, seed=seed, max_tokens=len(reply.tokens), end_ids=[])[1]
    count = SEEDS * len(SCHEMAS)
    yield Figure(f"Valid samples, of {count}", valid, at_least=count)
    yield Figure("Time a token with a schema, over without", held_seconds / free_seconds, at_most=1.15)

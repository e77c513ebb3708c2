"""Seeded random JSON schemas, sound and malformed, and replies to them from a model that draws bytes at random."""

import json
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from coremill.pipelines.text.run.constraints import GrammarConstraint, Grammars
from tests.support.vocabularies import opened

END = 0
KEYS = ["a", "b", "c", "from", "é", "a b", 'q"', "type", "$ref"]
NUMBERS = [0, 1, -1, 2, 7, 10, 99, 100, 255, -128, 0.5, -0.5, 0.1, 0.25, 1.5, 9.99, 1e-7, 1e-300, 1e22, 1e308]
NUMBERS += [
    2**53 + 1,
    2**63 - 1,
    -(2**63),
    2**64,
    1234567890123456789,
    123456.789,
    -0.001,
    0.30000000000000004,
]
CONSTANTS = [*NUMBERS, None, True, False, "", "a", "é\n", "\\", [], [1, "a"], {}, {"a": 1}, {"b": [None]}]
PATTERNS = [
    r"^[a-c]{2}$",
    r"\d",
    r"^\w+$",
    r"^\W$",
    r"^\D\S$",
    r"^\s$",
    "a|b$",
    "^.$",
    r"^[^\w]",
    "^(?!a)",
    "(",
    "é",
]
PATTERNS += [
    "^a",
    "^$",
    r"^[\d.]+$",
    r"^[^\s]{1,3}$",
    "(?i)^k$",
    r"^\\$",
    '^"',
    r"^[\S]$",
    r"^\$",
    "^a$|^bb$",
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(draw, depth=0):
    def inner():
        return draw.random() < 0.6 if depth > 2 or draw.random() < 0.05 else random_schema(draw, depth + 1)

    def some(make, least=1):
        return [make() for _ in range(draw.randint(least, 3))]

    def count():
        return draw.choice([0, 1, 1, 2, 2, 3, 5, 10**10])

    makers = {
        "number": dict.fromkeys(
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: draw.choice(NUMBERS)
        )
        | {"multipleOf": lambda: draw.choice([1, 2, 3, 10, 0.5, 0.25, 0.1, 1.5, 1000])},
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: draw.choice(PATTERNS)},
        "array": {"items": inner, "prefixItems": lambda: some(inner), "minItems": count, "maxItems": count},
        "object": {
            "properties": lambda: {draw.choice(KEYS): inner() for _ in range(draw.randint(0, 3))},
            "required": lambda: list(set(some(lambda: draw.choice(KEYS[:4]), 0))),
            "additionalProperties": inner,
        },
    }
    rare = {
        "enum": lambda: some(lambda: draw.choice(CONSTANTS)),
        "const": lambda: draw.choice(CONSTANTS),
        "type": lambda: draw.sample(TYPES, 2),
        "$ref": lambda: draw.choice(["#", "#/$defs/a", "#/$defs/b"]),
        "minProperties": count,
        "maxProperties": count,
        "patternProperties": lambda: {draw.choice(PATTERNS): inner()},
        **dict.fromkeys(("anyOf", "oneOf", "allOf"), lambda: some(inner)),
    }
    kind = draw.choice([*TYPES, "object", "object", "number"])
    schema = {"type": kind} if draw.random() < 0.8 else {}
    for keywords, chance in ((makers.get(kind.replace("integer", "number"), {}), 0.45), (rare, 0.05)):
        schema |= {keyword: make() for keyword, make in keywords.items() if draw.random() < chance}
    return schema if depth else schema | {"$defs": {name: random_schema(draw, 1) for name in "ab"}}


def damaged(value, draw):
    """`value`, with one part replaced by something of any type."""
    if not (isinstance(value, dict | list) and value) or draw.random() < 0.2:
        return draw.choice([*CONSTANTS, float("nan"), float("inf"), "\ud800", 10**400, [[]], {"$ref": "#/x"}])
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = damaged(value[key], draw)
    return changed


@cache
def _vocabulary():
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tokens[:1])
    with tempfile.TemporaryDirectory() as folder:
        return backend, Grammars(opened(backend, Path(folder)), [END])


def random_replies(schema, seed, count=6, most_tokens=150):
    """The values of the replies that finish. Each draws with its own liking for ends, zeros, nines and letters."""
    backend, grammars = _vocabulary()
    draw = random.Random(seed)
    for _ in range(count):
        weights = np.ones(backend.get_vocab_size())
        for liked in ('"]}', "0", "9", ",", "a", ".", "-", "\\u", "é"):
            weights[backend.encode(liked).ids] = draw.choice([1, 30, 300])
        weights[END] = draw.choice([1, 30, 300])
        constraint = GrammarConstraint([grammars.of_schema(schema)], weights > 0, [END], [])
        ids = []
        while len(ids) < most_tokens and END not in ids[-1:]:
            allowed = np.flatnonzero(constraint.allowed(weights))
            ids.append(int(draw.choices(allowed, weights[allowed])[0]))
            constraint.accept(ids[-1])
        if ids[-1] == END:
            yield json.loads(backend.decode(ids))

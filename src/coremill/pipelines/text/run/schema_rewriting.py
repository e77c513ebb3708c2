"""Rewrite a JSON schema into one that llguidance enforces exactly, or refuse it by keyword.

The rewriting also bounds the schema, before any native code sees it, and closes its objects.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from typing import Any

import msgspec

from coremill.pipelines.text.run.schemas import JSON_TYPES, item_schema, resolve_reference, tuple_items

MAX_SCHEMA_DEPTH = 100
MAX_SUBSCHEMAS = 20_000
MAX_SCHEMA_CHARACTERS = 1_000_000
MAX_PATTERN_CHARACTERS = 2_000
MAX_PATTERN_REPEATS = 10_000  # nested counts multiply
MAX_PATTERNS = 256
MAX_PATTERNS_AT_ONCE = 16  # for one value, or for the keys of one object
_EXACT = 2**53
_LARGEST_BOUND = 9 * 10**18  # llguidance holds ranges as 64-bit integers
_MOST_STEP = 100_000
_MOST_COUNT = 2**31 - 1

_UNICODE_CLASSES = {r"\w": r"\p{L}\p{N}", r"\d": r"\p{Nd}", r"\s": r"\x1c-\x1f"}  # what Python's also match

_Schema = dict[str, Any] | bool
_Number = int | float
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired"),
    *("dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_NEUTRAL: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}
_KEPT_KEYWORDS = {"type", "enum", "const", "format"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KEYWORD_TYPES: dict[str, Any] = {
    "type": str | list[str],
    "enum": list,
    "required": list[str],
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("minimum", "maximum", "multipleOf", *_COUNTS), _Number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _Number | bool),  # a flag in draft 4
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), list[_Schema]),
    **dict.fromkeys(("properties", "patternProperties"), dict[str, _Schema]),
    **dict.fromkeys(("additionalProperties", "additionalItems"), _Schema),
    "items": _Schema | list[_Schema],
}


class SchemaError(Exception):
    """A schema cannot be enforced. `place` is the path to the value that is at fault, such as `trip.fare`."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"at {place}, {cause}" if place else cause)


def _is_exact(number: Decimal) -> bool:
    """Whether llguidance, which holds numbers as doubles and parses them quickly, reads this one as it is."""
    places = max(0, -int(number.normalize().as_tuple().exponent))
    return places <= 22 and abs(number).scaleb(places) <= _EXACT


def _count_constants(value: Any, place: str) -> int:
    """Return how many values `value` is made of. Refuses a number that llguidance would round."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return 1 + sum(_count_constants(item, place) for item in items)
    if type(value) in (int, float) and not _is_exact(Decimal(repr(value))):
        raise SchemaError(
            place, f"the enum or const {value} has too many digits to be held. Make it a string"
        )
    return 1


def _check_pattern(pattern: str, place: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise SchemaError(
            place, f"a pattern is longer than the limit of {MAX_PATTERN_CHARACTERS:,} characters"
        )
    # For each open group, the most that anything in it is repeated. The last is for the latest item.
    repeats = [1]
    latest = 1
    for piece in re.finditer(
        r"\\[pPxu]\{\w+\}|\\.|\[(?:\\.|[^\]])*+\]|\{\s*(?:\d*\s*,\s*)?(\d+)[\s,]*\}|.", pattern
    ):
        if piece[0] == "(":
            latest = 1
            repeats.append(latest)
        elif piece[0] == ")" and len(repeats) > 1:
            latest = repeats.pop()
        elif piece[0] not in "?*+":
            latest = latest * max(int(piece[1]), 1) if piece[1] else 1
        repeats[-1] = max(repeats[-1], latest)
    if max(repeats) > MAX_PATTERN_REPEATS:
        raise SchemaError(
            place, f"the pattern {pattern:.200} repeats past the limit of {MAX_PATTERN_REPEATS:,}"
        )


def _check_keywords(node: dict[str, Any], place: str) -> None:
    for keyword, value in node.items():
        if keyword in _UNSUPPORTED and value not in _NEUTRAL.get(keyword, ()):
            raise SchemaError(place, f"the keyword {keyword} is not supported")
        try:
            msgspec.convert(value, _KEYWORD_TYPES.get(keyword, Any))
        except msgspec.ValidationError as error:
            raise SchemaError(place, f"{keyword} is malformed: {error}") from None
        if keyword in _COUNTS and not (value >= 0 and value == int(value)):
            raise SchemaError(place, f"{keyword} is {value}, which is not a count")
    names = node.get("type", [])
    for name in {names} - JSON_TYPES if isinstance(names, str) else set(names) - JSON_TYPES:
        raise SchemaError(place, f"there is no type {name!r:.40}")
    for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
        _check_pattern(pattern, place)
    # Validators divide in binary, and by that 0.07 is no multiple of 0.01.
    step = node.get("multipleOf", 1)
    if step * 1024 % 1:
        raise SchemaError(place, f"multipleOf is {step}, which is not exact in binary. Count in whole units")
    if not 0 < step <= _MOST_STEP:
        raise SchemaError(place, f"multipleOf must be above 0 and at most {_MOST_STEP:,}")


def _lower_bounds(node: dict[str, Any], sign: int) -> Iterator[tuple[Decimal, bool]]:
    """Yield each lower bound, and whether it is exclusive. A `sign` of -1 gives the negated upper bounds."""
    inclusive, exclusive = ("minimum", "exclusiveMinimum") if sign > 0 else ("maximum", "exclusiveMaximum")
    if inclusive in node:
        yield Decimal(repr(sign * node[inclusive])), node.get(exclusive) is True
    if not isinstance(node.get(exclusive, False), bool):
        yield Decimal(repr(sign * node[exclusive])), True


def _number_range(nodes: Sequence[dict[str, Any]], place: str) -> dict[str, Any]:
    """Return inclusive bounds that lie within those of all the `nodes`, and that llguidance reads exactly.

    An exclusive bound moves inwards, as a reader would round 0.50000000000000000001 onto 0.5.
    """
    ends = {sign: max((b for n in nodes for b in _lower_bounds(n, sign)), default=None) for sign in (1, -1)}
    width = -ends[1][0] - ends[-1][0] if ends[1] and ends[-1] else Decimal(1)
    bounds = {}
    for keyword, sign in (("minimum", 1), ("maximum", -1)):
        end = ends[sign]
        if not end:
            continue
        least, is_exclusive = end
        if least > _LARGEST_BOUND:
            raise SchemaError(place, f"{keyword} is past the range of 64-bit integers")
        least = max(least, Decimal(-_LARGEST_BOUND))
        step = Decimal(10) ** max(least.adjusted() - 14, -21)  # the last digit that is read exactly
        if is_exclusive or abs(least) > _EXACT:
            least += max(step, Decimal(10) ** (min(width.adjusted(), 0) - 9))
        if not _is_exact(least):
            least = least.quantize(step, ROUND_CEILING)
        bounds[keyword] = sign * (int(least) if least == int(least) else float(least))
    if any(abs(bound) > _EXACT for bound in bounds.values()):  # an open range would overflow there
        bounds = {"minimum": -_LARGEST_BOUND, "maximum": _LARGEST_BOUND} | bounds
    if bounds.get("minimum", -math.inf) > bounds.get("maximum", math.inf):
        return {"type": sorted(JSON_TYPES - {"integer", "number"})}
    return bounds


def _narrow_pattern(pattern: str) -> str:
    """Make negated classes such as `\\W` match only what they match in both ECMAScript and Python."""

    def narrow(found: re.Match[str]) -> str:
        text = found[0]
        for name, unicode in _UNICODE_CLASSES.items():
            if text.startswith("[^"):
                text = text.replace(name, name + unicode)
            elif name not in text:  # [\w\W] is a way to say anything
                text = text.replace(name.upper(), f"[^{name}{unicode}]")
        return text if "\\\\" not in found[0] else found[0]

    return re.sub(r"\\.|\[(?:\\.|[^\]])*+\]", narrow, pattern)


@dataclass(frozen=True)
class _Term:
    """One of the schemas that a value must meet. `choice` names an `anyOf` or `oneOf` that is still to be made."""

    node: dict[str, Any]
    choice: str | None = None


class SchemaRewriter:
    """Rewrites schemas that share one set of limits.

    With `closes`, an object that lists its properties gets no others. `oneOf` becomes `anyOf`, which is right only
    if its alternatives exclude each other before they are closed: see `exclusions`.
    """

    def __init__(self, closes: bool = True) -> None:
        self._closes = closes
        self._subschemas = self._characters = 0
        self._root: Any = None
        self._definitions: dict[str, Any] = {}
        self._names: dict[frozenset[tuple[int, str | None]], str] = {}
        self._heights: dict[str, int] = {}
        self._deepest = 0
        self._checked: set[int] = set()
        self._tags: dict[str, dict[str, Any]] = {}
        self._one_ofs: list[tuple[str, list[_Schema]]] = []
        self.has_one_of = False
        self.string_rules: dict[tuple[str, str], str] = {}  # each pattern and format, and its first place

    def rewrite(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the rewritten schema. Raises `SchemaError`."""
        try:
            text = json.dumps(schema, allow_nan=False, ensure_ascii=False)
            text.encode()
        except ValueError:
            raise SchemaError("", "it holds NaN, infinity or half of a surrogate pair") from None
        self._count_characters(text)
        self._checked.clear()
        self._root = schema
        self._definitions = {}
        self._names = {}
        self._one_ofs = []
        return {"allOf": [self._value([schema], "", 0)], "$defs": self._definitions}

    def exclusions(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the place of each `oneOf` in the latest schema, and a schema that compiles if it is exclusive."""

        def spelled_out(schema: Any) -> Any:  # llguidance's proof does not follow references
            if isinstance(schema, dict) and "anyOf" in schema:
                return {"anyOf": list(map(spelled_out, schema["anyOf"]))}
            is_reference = isinstance(schema, dict) and "$ref" in schema
            return self._definitions[schema["$ref"].rpartition("/")[2]] if is_reference else schema

        for place, branches in self._one_ofs:
            one_of = list(map(spelled_out, branches))
            text = json.dumps(one_of)
            self._count_characters(text)
            yield place, {"oneOf": one_of, "$defs": dict.fromkeys(re.findall(r"\$defs/(d\d+)", text), True)}

    def _count_patterns(self, patterns: Sequence[str], place: str) -> None:
        for pattern in patterns:
            self.string_rules.setdefault(("pattern", pattern), place)
        if len(self.string_rules) > MAX_PATTERNS or len(patterns) > MAX_PATTERNS_AT_ONCE:
            limits = f"{MAX_PATTERNS}, or {MAX_PATTERNS_AT_ONCE} for one value"
            raise SchemaError(place, f"there are more patterns than the limit of {limits}")

    def _count_characters(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > 2 * MAX_SCHEMA_CHARACTERS or len(text) > MAX_SCHEMA_CHARACTERS:
            raise SchemaError("", f"it is longer than the limit of {MAX_SCHEMA_CHARACTERS:,} characters")

    def _count(self, depth: int, subschemas: int = 1) -> None:
        self._subschemas += subschemas
        self._deepest = max(self._deepest, depth)
        if depth > MAX_SCHEMA_DEPTH:
            raise SchemaError(
                "", f"with references followed, it is deeper than the limit of {MAX_SCHEMA_DEPTH}"
            )
        if self._subschemas > MAX_SUBSCHEMAS:
            raise SchemaError(
                "", f"with references followed, it has over the limit of {MAX_SUBSCHEMAS:,} parts"
            )

    def _terms(self, schema: Any, place: str, depth: int) -> Iterator[_Term | None]:
        """Yield `schema` and all that `$ref` and `allOf` add to it. None stands for `false`."""
        self._count(depth)
        if isinstance(schema, bool):
            yield from () if schema else [None]
            return
        if id(schema) not in self._checked:
            _check_keywords(schema, place)
            self._checked.add(id(schema))
        yield _Term(schema)
        match schema:  # Pydantic does not require a tag that has a default
            case {"discriminator": {"propertyName": str(tag)}}:
                yield _Term(self._tags.setdefault(tag, {"required": [tag]}))
        yield from (_Term(schema, choice) for choice in ("anyOf", "oneOf") if choice in schema)
        for part in schema.get("allOf", ()):
            yield from self._terms(part, place, depth + 1)
        if "$ref" in schema:
            target = resolve_reference(self._root, schema["$ref"])
            if target is None:
                raise SchemaError(place, f"the $ref {schema['$ref']!r:.100} points to no part of this schema")
            yield from self._terms(target, place, depth + 1)

    def _value(self, schemas: Sequence[Any], place: str, depth: int, given: Sequence[_Term] = ()) -> _Schema:
        """Return one schema for a value that meets all the `schemas` and the terms that are `given`."""
        found = [term for schema in schemas for term in self._terms(schema, place, depth)]
        if None in found:
            return False
        self._count(depth, len(given))
        terms = {(id(t.node), t.choice): t for t in (*given, *filter(None, found)) if _constrains(t)}
        for key, term in terms.items():
            if term.choice:
                rest = [other for other_key, other in terms.items() if other_key != key]
                branches = [self._value([each], place, depth + 1, rest) for each in term.node[term.choice]]
                if term.choice == "oneOf":
                    self.has_one_of = True
                    self._one_ofs.append((place, branches))
                return {"anyOf": branches}
        nodes = [term.node for term in terms.values()]
        if not any(_CONTAINER_KEYWORDS & node.keys() for node in nodes):
            return self._simple(nodes, place)
        # Objects and arrays are defined once and referred to, which is what lets them hold themselves.
        name = self._names.setdefault(frozenset(terms), f"d{len(self._names)}")
        if name not in self._definitions:
            self._definitions[name], self._heights[name] = True, 0
            deepest_so_far = self._deepest
            self._deepest = depth
            parts = [
                self._simple(nodes, place),
                self._object(nodes, place, depth),
                self._array(nodes, place, depth),
            ]
            self._definitions[name], self._heights[name] = {"allOf": parts}, self._deepest - depth
            self._deepest = max(self._deepest, deepest_so_far)
        self._count(depth + self._heights[name], 0)
        return {"$ref": f"#/$defs/{name}"}

    def _simple(self, nodes: Sequence[dict[str, Any]], place: str) -> dict[str, Any]:
        """Return the keywords of the `nodes` that hold no other schema."""
        parts: list[dict[str, Any]] = [_number_range(nodes, place)]
        self._count_patterns([node["pattern"] for node in nodes if "pattern" in node], place)
        for node in nodes:
            constants = sum(_count_constants(node[key], place) for key in ("enum", "const") if key in node)
            self._count(0, constants)
            part = {key: value for key, value in node.items() if key in _KEPT_KEYWORDS}
            if "format" in node:
                self.string_rules.setdefault(("format", node["format"]), place)
            if "pattern" in node:
                part["pattern"] = _narrow_pattern(node["pattern"])
            part |= {key: min(int(node[key]), _MOST_COUNT) for key in _COUNTS if key in node}
            if "multipleOf" in node:  # within the range where a double is exact
                part |= {"multipleOf": node["multipleOf"], "minimum": -(10**12), "maximum": 10**12}
            parts.append(part)
        simple = {"allOf": [part for part in parts if part] or [{}]}
        self._count_characters(json.dumps(simple))
        return simple

    def _object(self, nodes: Sequence[dict[str, Any]], place: str, depth: int) -> dict[str, Any]:
        nodes = [node for node in nodes if _OBJECT_KEYWORDS & node.keys()]
        patterns = [(key, each) for node in nodes for key, each in node.get("patternProperties", {}).items()]
        self._count_patterns([pattern for pattern, _ in patterns], place)
        if patterns and len(nodes) > 1:
            raise SchemaError(
                place, "patternProperties cannot be combined with another schema for the object"
            )
        required = list(dict.fromkeys(key for node in nodes for key in node.get("required", ())))
        listed = [key for node in nodes for key in node.get("properties", ())]
        others = [node.get("additionalProperties", True) for node in nodes]
        self._count(depth, len(required) + len(listed) * (len(nodes) - 1))
        if any(node.get("minProperties", 0) > len(required) + 1 for node in nodes):  # a key could come twice
            raise SchemaError(place, "minProperties is more than one above the number of required keys")
        properties = {}
        for key in dict.fromkeys(listed if patterns else (*listed, *required)):
            schemas = [
                node.get("properties", {}).get(key, other) for node, other in zip(nodes, others, strict=True)
            ]
            properties[key] = self._value(schemas, f"{place}.{key}".lstrip("."), depth + 1)
        is_listed = any("properties" in node for node in nodes)
        is_open = any(_OPENING_KEYWORDS & node.keys() for node in nodes)
        closed = self._closes and is_listed and not is_open
        return {
            "properties": properties,
            "required": required,
            "patternProperties": {
                key: self._value([each], f"{place}.*", depth + 1) for key, each in patterns
            },
            "additionalProperties": not closed and self._value(others, f"{place}.*", depth + 1),
        }

    def _array(self, nodes: Sequence[dict[str, Any]], place: str, depth: int) -> dict[str, Any]:
        count = max(len(tuple_items(node)) for node in nodes)
        *first, rest = (
            self._value([item_schema(node, index) for node in nodes], f"{place}[]", depth + 1)
            for index in range(count + 1)
        )
        return {"prefixItems": first, "items": rest}


_OPENING_KEYWORDS = frozenset({"additionalProperties", "patternProperties", "minProperties"})
_OBJECT_KEYWORDS = _OPENING_KEYWORDS | {"properties", "required"}
_CONTAINER_KEYWORDS = _OBJECT_KEYWORDS | {"items", "prefixItems"}
_OWN_KEYWORDS = _KEYWORD_TYPES.keys() - {"$ref", "allOf", "anyOf", "oneOf"} | {"const"}


def _constrains(term: _Term) -> bool:
    """Whether a term says more than where to look. Without the others, two references to one schema are alike."""
    return bool(term.choice or _OWN_KEYWORDS & term.node.keys())

"""Let through only the tokens that keep a reply within a JSON schema."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from coremill.errors import CoremillError, OptionError, UnsupportedError
from coremill.formats.tensors import Array
from coremill.runtime.tokenizer import Tokenizer
from coremill.tasks.text.dialects import CallFormat, Schemas

# With free white space, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                value = list(value.values())
            elif key not in ("items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties"):
                continue
            for inner in value if isinstance(value, list) else [value]:
                yield from _subschemas(inner)


def _json_rule(given: Any) -> str:
    """An object that lists its properties gets no others, unless schemas are combined to describe it."""
    schema = json.loads(json.dumps(given))
    nodes = list(_subschemas(schema))
    if not any(
        {"allOf", "oneOf"} & n.keys() or ("properties" in n and {"anyOf", "$ref"} & n.keys()) for n in nodes
    ):
        for node in nodes:
            listed, required = node.get("properties"), node.get("required", [])
            if isinstance(listed, dict) and isinstance(required, list) and not _OPEN & node.keys():
                node["additionalProperties"] = any(str(key) not in listed for key in required)
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


@dataclass
class ReplyBranch:
    """One form that a reply may take: some fixed tokens, and then a grammar."""

    fixed: list[int]
    matcher: LLMatcher


class Grammars:
    """Makes branches for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        try:
            self._vocabulary = LLTokenizer(tokenizer.to_json(), eos_token=list(end_ids) or None)
        except ValueError as error:
            raise UnsupportedError(f"This model's tokenizer cannot be held to a schema: {error}.") from None

    def _matcher(self, lark: str, option: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().split("\n")[0].rpartition("JSON schema: ")[2].rstrip(".")
            raise OptionError(f"`{option}` cannot be enforced: {cause}.", option)
        return matcher

    def of_schema(self, schema: Any) -> ReplyBranch:
        return ReplyBranch([], self._matcher(f"start: {_json_rule(schema)}", "json_schema"))

    def of_calls(self, form: CallFormat, schemas: Schemas) -> ReplyBranch:
        before, after = form.json_form.split("ARGUMENTS")
        choices = (json.dumps(before.replace("NAME", f'"{name}"'), ensure_ascii=False) for name in schemas)
        rules = [
            f"start: ({' | '.join(f'{head} tool_{n}' for n, head in enumerate(choices))}) {json.dumps(after)}",
            *(f"tool_{n}: {_json_rule(schema)}" for n, schema in enumerate(schemas.values())),
        ]
        return ReplyBranch(self._tokenizer.encode(form.opening), self._matcher("\n".join(rules), "tools"))


class GrammarConstraint:
    """The reply follows one of the `branches`. With `after`, it is free until it has written those ids."""

    def __init__(
        self, branches: list[ReplyBranch], rows: int, end_ids: Collection[int], after: list[int]
    ) -> None:
        self._branches, self._rows, self._after = branches, rows, after
        self._end_ids = [id for id in end_ids if 0 <= id < rows]
        self._free: list[int] = []

    def _mask(self, branch: ReplyBranch) -> Array:
        if branch.fixed:
            return np.asarray(np.arange(self._rows) == branch.fixed[0])
        bits = np.frombuffer(branch.matcher.compute_bitmask(), np.uint8)
        if branch.matcher.is_error():
            cause = branch.matcher.get_error().split("\n")[0]
            raise CoremillError(f"The schema could not be followed: {cause}. Use a simpler one.")
        mask = np.unpackbits(bits, count=self._rows, bitorder="little").view(bool)
        mask[self._end_ids] = branch.matcher.is_accepting()
        return mask

    def allowed(self, logits: Array) -> Array:
        if self._after:
            mask = np.ones(self._rows, bool)
            mask[self._end_ids] = False
            return mask
        return np.asarray(np.logical_or.reduce([self._mask(branch) for branch in self._branches]))

    def accept(self, id: int) -> None:
        if self._after:
            self._free.append(id)
            if self._free[-len(self._after) :] == self._after:
                self._after = []
        elif id not in self._end_ids:
            self._branches = [
                branch
                for branch in self._branches
                if (branch.fixed.pop(0) == id if branch.fixed else branch.matcher.consume_token(id))
            ]

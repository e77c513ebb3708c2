"""Constrained decoding: allow only the tokens that keep a reply within a JSON schema."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from coremill.errors import OptionError, UnsupportedError
from coremill.formats.tensors import Array
from coremill.pipelines.text.run.dialects import CallFormat, Schemas
from coremill.pipelines.text.run.schema_rewriting import SchemaError, SchemaRewriter
from coremill.runtime.tokenizer import Tokenizer

# With free white space, a small model can write it for ever.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": 'bfnrt"\\',  # with others, a key could be spelled so as to slip past its schema
}
_PROBE = '{"a b": [1, "c"]}'
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _cause(error: str) -> str:
    """Return the reason from llguidance's message, without its excerpt of the grammar."""
    regex_error = re.search(r"^error: (.*)", error, re.MULTILINE)
    reason = regex_error[1] if regex_error else error.split("\n")[0].rpartition("JSON schema: ")[2]
    return reason[:300].rstrip(".")


def _compile_error(schema: Mapping[str, Any]) -> str:
    grammar = LLMatcher.grammar_from_lark(f"start: {_json_rule(schema)}")
    return LLMatcher.validate_grammar(grammar, limits=_LIMITS)


def _locate_fault(error: str, rewriter: SchemaRewriter) -> SchemaError:
    """Find the pattern or format at fault by compiling each alone, as llguidance does not say where it failed."""
    for (keyword, text), place in rewriter.string_rules.items():
        if own := _compile_error({keyword: text}):
            return SchemaError(place, f"the {keyword} {text:.200} cannot be used: {_cause(own)}")
    return SchemaError("", _cause(error))


@dataclass
class ReplyBranch:
    """One form that a reply may take: some fixed tokens, and then a grammar."""

    fixed: list[int]
    matcher: LLMatcher
    option: str  # the keyword that asked for it


class _TokenBytes:
    """A tokenizer as each token's bytes, for one whose decoder llguidance cannot read, such as `Fuse` alone."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_id: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_id
        self.special_token_ids = sorted(tokenizer.special_ids)
        self.tokens = [tokenizer.bytes_of(id) for id in range(len(tokenizer.has_token))]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_as_text(text.decode())


class Grammars:
    """Compiles schemas and tools into reply branches, for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        try:
            self._vocabulary = LLTokenizer(tokenizer.to_json(), eos_token=list(end_ids) or None)
        except ValueError as error:
            # Where a token's text depends on its neighbours, as in WordPiece, no bytes stand for it.
            if not end_ids or tokenizer.decode(tokenizer.encode(_PROBE)) != _PROBE:
                raise UnsupportedError(
                    f"This model's tokenizer cannot be held to a schema: {error}."
                ) from None
            wrapper = TokenizerWrapper(_TokenBytes(tokenizer, end_ids[0]))
            self._vocabulary = LLTokenizer(wrapper, eos_token=list(end_ids))

    def _matcher(self, start: str, schemas: Sequence[Mapping[str, Any]], option: str) -> LLMatcher:
        """Compile a Lark rule in which `json_0`, `json_1` and so on stand for the `schemas`."""
        rewriter, unclosed = SchemaRewriter(), SchemaRewriter(closes=False)
        try:
            rules = [
                f"json_{n}: {_json_rule(rewriter.rewrite(dict(each)))}" for n, each in enumerate(schemas)
            ]
            for schema in schemas if rewriter.has_one_of else ():
                unclosed.rewrite(dict(schema))
                for place, one_of in unclosed.exclusions():
                    error = _compile_error(one_of)
                    if "oneOf" in _cause(error):
                        raise SchemaError(place, "a value could match two alternatives of oneOf. Use anyOf")
                    if error and "Unsatisfiable" not in error:
                        raise _locate_fault(error, rewriter)
            grammar = LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules]))
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
            if matcher.is_error():
                raise _locate_fault(matcher.get_error(), rewriter)
        except SchemaError as error:
            raise OptionError(f"`{option}` cannot be enforced: {error}.", option) from None
        return matcher

    def of_schema(self, schema: Mapping[str, Any]) -> ReplyBranch:
        """Return the branch for a reply that follows `schema`."""
        return ReplyBranch([], self._matcher("json_0", [schema], "json_schema"), "json_schema")

    def of_calls(self, form: CallFormat, schemas: Schemas) -> ReplyBranch:
        """Return the branch for a reply that calls one of the tools."""
        before, after = form.json_form.split("ARGUMENTS")
        heads = (json.dumps(before.replace("NAME", f'"{name}"'), ensure_ascii=False) for name in schemas)
        choices = " | ".join(f"{head} json_{n}" for n, head in enumerate(heads))
        matcher = self._matcher(f"({choices}) {json.dumps(after)}", list(schemas.values()), "tools")
        return ReplyBranch(self._tokenizer.encode(form.opening), matcher, "tools")


class GrammarConstraint:
    """Holds a reply to one of the `branches`. With `after`, it is free until it has written those token ids."""

    def __init__(
        self, branches: list[ReplyBranch], has_token: Array, end_ids: Collection[int], after: list[int]
    ) -> None:
        self._branches = branches
        self._option = branches[0].option
        self._has_token = has_token
        self._rows = len(has_token)
        self._after = after
        self._end_ids = [id for id in end_ids if 0 <= id < self._rows]
        self._free: list[int] = []

    def _dead_end(self, cause: str) -> OptionError:
        return OptionError(
            f"`{self._option}` cannot be followed: {cause}. Use a simpler schema.", self._option
        )

    def _mask(self, branch: ReplyBranch) -> Array:
        if branch.fixed:
            return np.asarray(np.arange(self._rows) == branch.fixed[0])
        bits = np.frombuffer(branch.matcher.compute_bitmask(), np.uint8)
        if branch.matcher.is_error():
            raise self._dead_end(_cause(branch.matcher.get_error()))
        mask = np.unpackbits(bits, count=self._rows, bitorder="little").view(bool)
        mask[self._end_ids] = branch.matcher.is_accepting()
        return mask

    def allowed(self, logits: Array) -> Array:
        """Return a boolean mask of the token ids that some branch allows next."""
        if self._after:
            mask = np.ones(self._rows, bool)
            mask[self._end_ids] = False
            return mask
        mask = self._has_token & np.logical_or.reduce([self._mask(branch) for branch in self._branches])
        if not mask.any():
            raise self._dead_end("no token of this model can go on with it")
        return np.asarray(mask)

    def accept(self, id: int) -> None:
        """Advance past a token, and drop the branches that do not allow it."""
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

    def forced(self) -> list[int]:
        """Return the tokens that come next whatever the model prefers, once one branch is left."""
        if self._after or len(self._branches) != 1:
            return []
        (branch,) = self._branches
        return [*branch.fixed, *branch.matcher.compute_ff_tokens()]

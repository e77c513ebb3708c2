"""Pack a document and its questions into one row of tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coremill.errors import ContextFullError, CoremillError
from coremill.pipelines.d1a.recipe import DecideRecipe
from coremill.pipelines.d1a.run.request import Question, Request, render
from coremill.runtime.step import POSITION_AXES, Step, Tokens
from coremill.runtime.tokenizer import Tokenizer

_BARRED = re.compile(r"<\|(\w+)\|>", re.ASCII)


_COUNTED_TOKENS = 1 << 15  # a text's length is exact up to here
_MOST_TOKEN_CHARACTERS = 64


@dataclass(frozen=True)
class Branch:
    """One question's token ids, which end with the decide token, and the index at which each option ends."""

    ids: list[int]
    option_ends: list[int]


@dataclass(frozen=True)
class Packed:
    """A tokenized document (`state`) and its questions. Each follows the document as if it were the only one."""

    state: list[int]
    branches: Sequence[Branch]
    dropped: int = 0  # tokens cut from the end of the document
    at_least: str = ""  # says so if those were not all counted

    @property
    def ids(self) -> list[int]:
        """The token ids of the whole row."""
        return [*self.state, *(id for branch in self.branches for id in branch.ids)]

    def passes(self, length: int, most_questions: int) -> Iterator["Packed"]:
        """Split the questions, in order, over as few rows as hold them."""
        row: list[Branch] = []
        for branch in self.branches:
            if len(row) == most_questions or len(Packed(self.state, [*row, branch]).ids) > length:
                yield replace(self, branches=row)
                row = []
            row.append(branch)
        yield replace(self, branches=row)

    def step(self, length: int, recipe: DecideRecipe) -> Step:
        """Return the model's input for this row, padded to `length`."""
        ids, start = self.ids, len(self.state)
        segments, positions = np.full(length, -1), np.zeros(length, np.int64)
        segments[:start], positions[:start] = 0, np.arange(start)
        grid = (recipe.max_questions, recipe.max_options)
        decide = np.zeros(grid[0], np.int32)
        options = np.zeros(grid, np.int32)
        valid = np.zeros(grid, bool)
        for number, branch in enumerate(self.branches):
            stop, count = start + len(branch.ids), len(branch.option_ends)
            segments[start:stop] = number + 1
            positions[start:stop] = len(self.state) + np.arange(len(branch.ids))
            decide[number] = stop - 1
            options[number, :count], valid[number, :count] = np.add(start, branch.option_ends), True
            start = stop
        tokens = Tokens(
            np.pad(ids, (0, length - len(ids)), constant_values=recipe.pad_id),
            np.tile(positions, (POSITION_AXES, 1)),
            given={"decide": decide, "opts": options, "opt_valid": valid},
        )
        return Step(tokens, valid=len(ids), segments=segments)


class RequestPacker:
    """Tokenizes requests for one bundle."""

    def __init__(self, tokenizer: Tokenizer, recipe: DecideRecipe, context: int) -> None:
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._context = context
        self._counted = max(_COUNTED_TOKENS, 2 * context)
        others = [token for token in recipe.escaped_tokens if not _BARRED.fullmatch(token)]
        self._special = re.compile("|".join(map(re.escape, sorted(others, key=len, reverse=True))) or "(?!)")

    def _text(self, text: str) -> list[int]:
        """Tokenize a user's text. A special token's spelling is broken up with `¦`, as it was in training."""
        escaped = self._special.sub(lambda match: f"{match[0][0]}¦{match[0][1:]}", text)
        escaped = _BARRED.sub(r"<¦\1¦>", escaped)
        # Of a long text, which cannot fit, only the start is tokenized.
        ids = self._tokenizer.encode_start(escaped[: _MOST_TOKEN_CHARACTERS * self._counted], self._counted)
        if forged := [id for id in ids if id in self._recipe.delimiter_ids]:
            raise CoremillError(
                f"The tokenizer reads part of the request as {self._tokenizer.decode(forged[:1], True)}, "
                "which separates questions and options. Reword that part."
            )
        return ids

    def _branch(self, name: str, question: Question) -> Branch:
        _, opening, option_open, option_close, decide = self._recipe.delimiter_ids
        options = question.options
        if len(options) > self._recipe.max_options:
            raise CoremillError(
                f"Question {name!r} has {len(options)} options, and this bundle takes "
                f"{self._recipe.max_options}. Convert again with `max_options={len(options)}`."
            )
        ids, ends = [opening, *self._text(render(question.instructions))], []
        for option in options:
            ids += [option_open, *self._text(option), option_close]
            ends.append(len(ids) - 1)
            if len(ids) > self._counted:
                raise ContextFullError(
                    f"Question {name!r} is far longer than the context of {self._context}."
                )
        return Branch([*ids, decide], ends)

    def encode(self, request: Request, truncate: bool = False) -> Packed:
        """Tokenize a request. The document must fit beside the longest question, or with `truncate` is cut."""
        marks = [*self._recipe.leading_ids, self._recipe.delimiter_ids[0]]
        document = self._text(request.document)
        branches = {name: self._branch(name, question) for name, question in request.questions.items()}
        longest = max(branches, key=lambda name: len(branches[name].ids))
        asking = len(marks) + len(branches[longest].ids)
        room = self._context - asking
        cure = f"convert again with `context={asking + len(document)}` or more"
        at_least = "at least " * (len(document) == self._counted)
        if room < min(len(document), 1):
            raise ContextFullError(
                f"Question {longest!r} takes {asking} tokens, which leaves the document no room in this "
                f"bundle's context of {self._context}. Shorten the question, or {cure}."
            )
        if len(document) > room and not truncate:
            raise ContextFullError(
                f"The document has {at_least}{len(document)} tokens, and this bundle's context of {self._context} has "
                f"room for {room} beside question {longest!r}. Shorten it, cut it with `truncate=True`, or {cure}."
            )
        dropped = max(len(document) - room, 0)
        return Packed([*marks, *document[:room]], list(branches.values()), dropped, at_least)

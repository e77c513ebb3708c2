"""Cut a text into windows, and run each through the model in one pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from coremill.errors import ContextFullError, CoremillError, OptionError
from coremill.formats.tensors import Array
from coremill.pipelines.embed.recipe import (
    POOL_WEIGHTS,
    TOKEN_TYPES,
    VECTOR,
    EmbedRecipe,
    PassRecipe,
    ScoreRecipe,
)
from coremill.runtime.runner import Runner
from coremill.runtime.self_test import PROBE_TEXT
from coremill.runtime.step import Step, Tokens, common_prefix
from coremill.utils import progress
from coremill.utils.keywords import is_integer, option_error

Text = str | Sequence[int]  # or the ids that `encode` gave for it

MAX_CHARACTERS = 1_000_000  # of one text, or ids


@dataclass(frozen=True)
class EncodedText:
    """The token ids of one window, with the index of the first that is pooled, and of the first of token type 1."""

    ids: list[int]
    first_pooled: int = 0
    first_typed: int | None = None


@contextmanager
def naming_text(kind: str, number: int, count: int) -> Iterator[None]:
    """Start an error in the block with the text's number, if it is one of several."""
    try:
        yield
    except CoremillError as error:
        raise type(error)(f"{kind} {number}: {error}") if count > 1 else error from None


def refuse_huge(characters: int, kind: str = "text") -> None:
    """Refuse a text that is over the limit."""
    if characters > MAX_CHARACTERS:
        raise ContextFullError(
            f"The {kind} has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}. Give it in parts."
        )


def overlapping(ids: list[int], size: int) -> list[list[int]]:
    """Cut ids into windows of `size` that share a quarter or more, so that a short passage is whole in one."""
    if len(ids) <= size:
        return [ids]
    last = len(ids) - size
    return [ids[start : start + size] for start in (*range(0, last, size - size // 4), last)]


def as_texts(texts: Any, option: str = "texts") -> list[Text]:
    """Check `texts`, and return them as a list. One text counts as a list of one."""
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping | set | frozenset):
        raise option_error(option, "a text or a list of texts", texts)
    listed = list(texts)
    for index, text in enumerate(listed):
        is_list = isinstance(text, list | tuple) or getattr(text, "ndim", 0) == 1
        if is_list and len(text) > MAX_CHARACTERS:
            raise ContextFullError(f"There are {len(text):,} ids, and the limit is {MAX_CHARACTERS:,}.")
        if not (isinstance(text, str) or (is_list and all(map(is_integer, text)))):
            raise OptionError(f"`{option}` must hold texts, and item {index} is {text!r:.60}.", option)
    return listed


class TextEncoder:
    """Cuts texts into windows and pools them. Thread-safe."""

    def __init__(self, runner: Runner) -> None:
        manifest = runner.manifest
        self._runner = runner
        self.recipe: PassRecipe = manifest.recipe
        self._tokenizer = runner.tokenizer
        self.lengths = {name: manifest.plan(name).tokens for name in self.recipe.plans}
        self.limit = max(self.lengths.values())
        self._room = self.limit - len(self.recipe.leading_ids) - len(self.recipe.trailing_ids)

    def choose_prompt(self, prompt: str | None, name: str | None) -> str:
        """Return the text to put before each input: `prompt`, the one called `name`, or the model's default."""
        recipe = self.recipe
        for keyword, value in (("prompt", prompt), ("prompt_name", name)):
            if not isinstance(value, str | None):
                raise option_error(keyword, "text", value)
        if prompt is not None and name is not None:
            raise OptionError("Give `prompt` or `prompt_name`, not both.", "prompt_name")
        if prompt is not None:
            return prompt
        if name is not None and name not in recipe.prompts:
            known = f"Choose from: {', '.join(recipe.prompts)}" if recipe.prompts else "It names none"
            raise OptionError(
                f"This model has no prompt named {name!r}. {known}; or give the text itself as `prompt`.",
                "prompt_name",
            )
        return recipe.prompts.get(name or recipe.default_prompt or "", "")

    def _own_ids(self, text: Text, prompt: str, truncate: bool) -> list[int]:
        """Return the ids of the prompt and the text, without those that the tokenizer puts around them."""
        leading, trailing = list(self.recipe.leading_ids), list(self.recipe.trailing_ids)
        if not isinstance(text, str):
            ids = [int(id) for id in text]
            # Another tokenizer's ids would give a vector that means nothing, and only their ends can show it.
            if ids[: len(leading)] != leading or ids[len(ids) - len(trailing) :] != trailing:
                raise CoremillError(
                    f"These ids are not from this model's tokenizer, which starts a text with {leading} and ends it "
                    f"with {trailing}. Give the text itself."
                )
            return ids[len(leading) : len(ids) - len(trailing)][: self._room if truncate else None]
        is_too_long = len(prompt) + len(text) > MAX_CHARACTERS
        if truncate:
            start = (prompt + text[:MAX_CHARACTERS])[:MAX_CHARACTERS]
            ids = self._tokenizer.encode_start(start, self._room + 1)
            if len(ids) > self._room or not is_too_long:
                return ids[: self._room]
        refuse_huge(len(prompt) + len(text))
        return self._tokenizer.encode(prompt + text)

    def encode(self, text: Text, prompt: str = "", truncate: bool = False) -> list[int]:
        """Tokenize `prompt + text`. Token ids are used as given."""
        return [*self.recipe.leading_ids, *self._own_ids(text, prompt, truncate), *self.recipe.trailing_ids]

    def windows(
        self, text: Text, prompt: str = "", truncate: bool = False, overlap: bool = False
    ) -> list[tuple[EncodedText, int]]:
        """Cut a text into windows that each start with the prompt. Each comes with its count of the text's tokens."""
        leading, trailing = self.recipe.leading_ids, self.recipe.trailing_ids
        ids = self._own_ids(text, prompt, truncate)
        prompt_ids = self._tokenizer.encode_start(prompt[:MAX_CHARACTERS], self.limit) if prompt else []
        skips_prompt = prompt and isinstance(self.recipe, EmbedRecipe) and not self.recipe.pools_prompt
        first_pooled = len(leading) + len(prompt_ids) if skips_prompt else 0
        if len(ids) <= self._room:
            return [(EncodedText([*leading, *ids, *trailing], first_pooled), 1)]
        shared = common_prefix(prompt_ids, ids)  # the prompt's last token may have joined the text's first
        step = self._room - shared
        if step < self._room // 4:
            raise ContextFullError(
                f"The prompt leaves too little of this bundle's {self.limit} tokens for the text."
            )
        starts = range(shared, len(ids), step)
        parts = (
            overlapping(ids[shared:], step) if overlap else [ids[start : start + step] for start in starts]
        )
        return [
            (EncodedText([*leading, *ids[:shared], *part, *trailing], first_pooled), len(part))
            for part in parts
        ]

    def pooled(self, text: EncodedText) -> Array:
        """Return one window's vector, which an overflow leaves not finite. With no token to pool, it pools zeros."""
        count = len(text.ids)
        fitting = (name for name, length in self.lengths.items() if length >= count)
        plan = min(fitting, key=self.lengths.__getitem__)
        weights = np.zeros(self.lengths[plan], np.float32)
        places = np.arange(text.first_pooled, count)
        places = {"mean": places, "first": places[:1], "last": places[-1:]}[self.recipe.pooling]
        weights[places] = 1 / max(len(places), 1)
        types = np.arange(len(weights)) >= (len(weights) if text.first_typed is None else text.first_typed)
        tokens = replace(Tokens.of(text.ids or [0]), given={POOL_WEIGHTS: weights, TOKEN_TYPES: types})
        result = self._runner.run(plan, Step.padded(tokens, len(weights))).result(VECTOR)
        return result.reshape(-1).astype(np.float32)

    def results(self, windows: Sequence[EncodedText]) -> Array:
        """Return the vector or the logits of each window of one text, as [windows, width]."""
        tracked = progress.track("Reading a long text", windows) if len(windows) > 1 else windows
        results = np.stack([self.pooled(window) for window in tracked])
        if not np.isfinite(results).all():
            raise CoremillError(
                "The result is not finite, as a value overflowed fp16. Run `verify()` to find the op, or convert "
                "again with `fit_range=True`."
            )
        return results


def probe_vectors(runner: Runner) -> Iterator[tuple[str, int, Callable[[], Array]]]:
    """Yield, for `doctor`, each plan with the length of a padded text and a function that runs that."""
    encoder = TextEncoder(runner)
    ids = encoder.encode(PROBE_TEXT * (1 + encoder.limit // 40), truncate=True)
    trailing = list(encoder.recipe.trailing_ids)
    # Errors count as a share of the result's length, and a logit may be near 0.
    least = np.ones(int(isinstance(encoder.recipe, ScoreRecipe)), np.float32)

    def run(text: EncodedText) -> Array:
        return np.append(encoder.pooled(text), least)

    for plan, length in encoder.lengths.items():
        text = EncodedText(ids[: max(length - len(trailing) - 1, 1)] + trailing)
        yield plan, len(text.ids), partial(run, text)

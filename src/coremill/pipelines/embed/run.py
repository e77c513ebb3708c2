"""Embed texts. Each runs alone, so no text can change another's vector, and a long one runs in windows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from coremill import Bundle
from coremill.errors import ContextFullError, CoremillError, OptionError
from coremill.formats.tensors import Array
from coremill.pipelines.embed.recipe import POOL_WEIGHTS, VECTOR, EmbedRecipe
from coremill.runtime.runner import Runner
from coremill.runtime.self_test import PROBE_TEXT
from coremill.runtime.step import Step, Tokens, common_prefix
from coremill.utils import progress
from coremill.utils.keywords import check_bool, check_int, is_integer, option_error

Text = str | Sequence[int]  # or the ids that `encode` gave for it

MAX_CHARACTERS = 1_000_000  # of one text, or ids
_SMALLEST_NORM = 1e-12


@dataclass(frozen=True)
class EncodedText:
    """The token ids of one window, and the index of the first that is pooled."""

    ids: list[int]
    first_pooled: int = 0


def as_texts(texts: Any) -> list[Text]:
    """Check `texts`, and return them as a list. One text counts as a list of one."""
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping | set | frozenset):
        raise option_error("texts", "a text or a list of texts", texts)
    listed = list(texts)
    for index, text in enumerate(listed):
        is_list = isinstance(text, list | tuple) or getattr(text, "ndim", 0) == 1
        if is_list and len(text) > MAX_CHARACTERS:
            raise ContextFullError(f"There are {len(text):,} ids, and the limit is {MAX_CHARACTERS:,}.")
        if not (isinstance(text, str) or (is_list and all(map(is_integer, text)))):
            raise OptionError(f"`texts` must hold texts, and item {index} is {text!r:.60}.", "texts")
    return listed


class TextEncoder:
    """Cuts texts into windows and pools them. Thread-safe."""

    def __init__(self, runner: Runner) -> None:
        manifest = runner.manifest
        self._runner = runner
        self.recipe: EmbedRecipe = manifest.recipe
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
        if is_too_long:
            raise ContextFullError(
                f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Embed it in parts."
            )
        return self._tokenizer.encode(prompt + text)

    def encode(self, text: Text, prompt: str = "", truncate: bool = False) -> list[int]:
        """Tokenize `prompt + text`. Token ids are used as given."""
        return [*self.recipe.leading_ids, *self._own_ids(text, prompt, truncate), *self.recipe.trailing_ids]

    def windows(self, text: Text, prompt: str = "", truncate: bool = False) -> list[tuple[EncodedText, int]]:
        """Cut a text into windows that each start with the prompt. Each comes with its count of the text's tokens."""
        leading, trailing = self.recipe.leading_ids, self.recipe.trailing_ids
        ids = self._own_ids(text, prompt, truncate)
        prompt_ids = self._tokenizer.encode_start(prompt[:MAX_CHARACTERS], self.limit) if prompt else []
        first_pooled = 0 if self.recipe.pools_prompt or not prompt else len(leading) + len(prompt_ids)
        if len(ids) <= self._room:
            return [(EncodedText([*leading, *ids, *trailing], first_pooled), 1)]
        shared = common_prefix(prompt_ids, ids)  # the prompt's last token may have joined the text's first
        step = self._room - shared
        if step < self._room // 4:
            raise ContextFullError(
                f"The prompt leaves too little of this bundle's {self.limit} tokens for the text."
            )
        parts = (ids[start : start + step] for start in range(shared, len(ids), step))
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
        tokens = replace(Tokens.of(text.ids or [0]), given={POOL_WEIGHTS: weights})
        result = self._runner.run(plan, Step.padded(tokens, len(weights))).result(VECTOR)
        return result.reshape(-1).astype(np.float32)

    def width(self, dimensions: int | None) -> int:
        """Check `dimensions`, and return the length of the vectors to give."""
        return check_int("dimensions", dimensions, 1, self.recipe.width) or self.recipe.width

    def vectors(
        self, texts: Sequence[Text], prompt: str, width: int, normalize: bool | None, truncate: bool
    ) -> Iterator[Array]:
        """Yield each text's vector. That of a long text is the mean over its windows, weighted by their tokens."""
        scales = self.recipe.normalize if normalize is None else check_bool("normalize", normalize)
        for number, text in enumerate(progress.track("Embedding", texts), 1):
            try:
                windows = self.windows(text, prompt, truncate)
                tracked = progress.track("Reading a long text", windows) if len(windows) > 1 else windows
                total = sum(self.pooled(window)[:width] * np.float32(count) for window, count in tracked)
                vector = np.asarray(total / np.float32(sum(count for _, count in windows)))
            except CoremillError as error:
                raise type(error)(f"Text {number}: {error}") if len(texts) > 1 else error from None
            if not np.isfinite(vector).all():
                raise CoremillError(
                    f"The vector of text {number} is not finite, as a value overflowed fp16. Run `verify()` to "
                    "find the op, or convert again with `fit_range=True`."
                )
            yield vector / max(float(np.linalg.norm(vector)), _SMALLEST_NORM) if scales else vector


class Embedder(Bundle):
    """A bundle that embeds texts."""

    def __init__(self, runner: Runner, prefix_caches: int = 1) -> None:
        super().__init__(runner, prefix_caches)
        self._embedder = TextEncoder(runner)

    def encode(
        self, prompt: str, *, prompt_name: str | None = None, truncate: bool = False, **chat: Any
    ) -> list[int]:
        """Return the token ids that `embed` would feed for the text `prompt`. A chat's keywords are refused."""
        if not isinstance(prompt, str) or any(value for name, value in chat.items() if name != "raw"):
            raise option_error("prompt", "a plain text, as this bundle embeds", prompt)
        return self._embedder.encode(prompt, self._embedder.choose_prompt(None, prompt_name), truncate)

    def stream_embeddings(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> Iterator[Array]:
        """Yield each text's vector in turn. The arguments are those of `embed`."""
        embedder = self._embedder
        start, width = embedder.choose_prompt(prompt, prompt_name), embedder.width(dimensions)
        return embedder.vectors(as_texts(texts), start, width, normalize, check_bool("truncate", truncate))

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> Array:
        """Return float32 [texts, width], pooled and normalised as the model says.

        Args:
            texts: One text, or several. Each may also be the ids that `encode` gave for it.
            prompt: A text to put before each.
            prompt_name: In place of `prompt`, one of the model's own.
            dimensions: How many of each vector's first numbers to keep.
            normalize: Whether to scale each vector to length 1. By default, as the model says.
            truncate: Whether to read only a long text's start. By default all of it is read, in windows.
        """
        listed = as_texts(texts)
        width = self._embedder.width(dimensions)
        start = self._embedder.choose_prompt(prompt, prompt_name)
        rows = self._embedder.vectors(listed, start, width, normalize, check_bool("truncate", truncate))
        vectors = np.empty((len(listed), width), np.float32)
        for index, row in enumerate(rows):
            vectors[index] = row
        return vectors


def probe_vectors(runner: Runner) -> Iterator[tuple[str, int, Callable[[], Array]]]:
    """Yield, for `doctor`, each plan with the length of a padded text and a function that embeds that."""
    encoder = TextEncoder(runner)
    ids = encoder.encode(PROBE_TEXT * (1 + encoder.limit // 40), truncate=True)
    trailing = list(encoder.recipe.trailing_ids)
    for plan, length in encoder.lengths.items():
        text = EncodedText(ids[: max(length - len(trailing) - 1, 1)] + trailing)
        yield plan, len(text.ids), partial(encoder.pooled, text)

"""Each text goes alone through the shortest plan that holds it, so no text can change another's vector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coremill.errors import ContextFullError, CoremillError, OptionError, warn
from coremill.formats.manifest.recipes import POOL_WEIGHTS, VECTOR
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens
from coremill.tasks.text.keywords import is_whole, switch, whole, wrong
from coremill.utils import progress

Text = str | Sequence[int]  # or the ids that `encode` gave for it

_SMALLEST_NORM = 1e-12


@dataclass(frozen=True)
class EncodedText:
    ids: list[int]
    first_pooled: int = 0
    is_cut: bool = False


def as_texts(texts: Any) -> list[Text]:
    """One text counts as a list of one."""
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping | set | frozenset):
        raise wrong("texts", "a text or a list of texts", texts)
    listed = list(texts)
    for index, text in enumerate(listed):
        is_list = isinstance(text, list | tuple) or getattr(text, "ndim", 0) == 1
        if not (isinstance(text, str) or (is_list and all(map(is_whole, text)))):
            raise OptionError(f"`texts` must hold texts, and item {index} is {text!r:.60}.", "texts")
    return listed


class Embedder:
    """Threads can share it."""

    def __init__(self, runner: Runner) -> None:
        self._runner, manifest = runner, runner.manifest
        if manifest.settings.embed is None:
            raise manifest.cannot("embed texts")
        self.recipe, self._tokenizer = manifest.settings.embed, runner.tokenizer
        self.lengths = {name: manifest.plans[name].tokens for name in self.recipe.plans}
        self.limit = max(self.lengths.values())

    def choose_prompt(self, prompt: str | None, name: str | None) -> str:
        recipe = self.recipe
        for keyword, value in (("prompt", prompt), ("prompt_name", name)):
            if not isinstance(value, str | None):
                raise wrong(keyword, "text", value)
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

    def _given_ids(self, ids: list[int], prompt: str) -> EncodedText:
        """Another tokenizer's ids would give a vector that means nothing, and only their ends can show it."""
        leading, trailing = list(self.recipe.leading_ids), list(self.recipe.trailing_ids)
        if ids[: len(leading)] != leading or ids[len(ids) - len(trailing) :] != trailing:
            raise CoremillError(
                f"These ids are not from this model's tokenizer, which starts a text with {leading} and ends it "
                f"with {trailing}. Give the text itself."
            )
        if len(ids) > self.limit:
            raise ContextFullError(f"There are {len(ids)} ids, and this bundle takes {self.limit}.")
        return EncodedText(ids, self._first_pooled(prompt))

    def _first_pooled(self, prompt: str) -> int:
        if self.recipe.pools_prompt or not prompt:
            return 0
        return len(self.recipe.leading_ids) + len(self._tokenizer.encode_start(prompt, self.limit))

    def encode(self, text: Text, prompt: str = "") -> EncodedText:
        """Ids already hold their prompt."""
        if not isinstance(text, str):
            return self._given_ids([int(id) for id in text], prompt)
        leading, trailing = self.recipe.leading_ids, self.recipe.trailing_ids
        room = self.limit - len(leading) - len(trailing)
        ids = self._tokenizer.encode_start(prompt + text, room + 1)
        return EncodedText([*leading, *ids[:room], *trailing], self._first_pooled(prompt), len(ids) > room)

    def pooled(self, text: EncodedText) -> Array:
        """The package's result, which an overflow leaves not finite. With no token to pool, it pools zeros."""
        count = len(text.ids)
        plan = min(
            (name for name, length in self.lengths.items() if length >= count), key=self.lengths.__getitem__
        )
        weights = np.zeros(self.lengths[plan], np.float32)
        places = np.arange(text.first_pooled, count)
        places = {"mean": places, "first": places[:1], "last": places[-1:]}[self.recipe.pooling]
        weights[places] = 1 / max(len(places), 1)
        tokens = replace(Tokens.of(text.ids or [0]), given={POOL_WEIGHTS: weights})
        result = self._runner.run(plan, Step.padded(tokens, len(weights))).result(VECTOR)
        return result.reshape(-1).astype(np.float32)

    def width(self, dimensions: int | None) -> int:
        return whole("dimensions", dimensions, 1, self.recipe.width) or self.recipe.width

    def vectors(
        self, texts: Sequence[Text], prompt: str, width: int, normalize: bool | None
    ) -> Iterator[Array]:
        scales = self.recipe.normalize if normalize is None else switch("normalize", normalize)
        cut = []
        for number, text in enumerate(progress.track("Embedding", texts), 1):
            try:
                encoded = self.encode(text, prompt)
                vector = self.pooled(encoded)[:width]
            except CoremillError as error:
                raise type(error)(f"Text {number}: {error}") if len(texts) > 1 else error from None
            if not np.isfinite(vector).all():
                raise CoremillError(
                    f"The vector of text {number} is not finite, as a value overflowed fp16. Run `verify()` to "
                    "find the op, or convert again with `fit_range=True`."
                )
            cut += [number] * encoded.is_cut
            yield vector / max(float(np.linalg.norm(vector)), _SMALLEST_NORM) if scales else vector
        if cut:
            which = (
                f"{len(cut)} texts, of which the first is number {cut[0]}, were"
                if cut[1:]
                else f"Text {cut[0]} was"
            )
            warn(f"{which} cut to {self.limit} tokens, which is this bundle's limit.")

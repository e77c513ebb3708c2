"""Embed texts. Each runs alone, so no text can change another's vector, and a long one runs in windows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from coremill import Bundle
from coremill.formats.tensors import Array
from coremill.pipelines.embed.recipe import EmbedRecipe
from coremill.pipelines.embed.run.passes import Text, TextEncoder, as_texts, naming_text
from coremill.runtime.runner import Runner
from coremill.utils import progress
from coremill.utils.keywords import check_bool, check_int, option_error

_SMALLEST_NORM = 1e-12


class Embedder(Bundle):
    """A bundle that embeds texts."""

    def __init__(self, runner: Runner, prefix_caches: int = 1) -> None:
        super().__init__(runner, prefix_caches)
        self._recipe: EmbedRecipe = runner.manifest.recipe
        self._embedder = TextEncoder(runner)

    def _width(self, dimensions: int | None) -> int:
        return check_int("dimensions", dimensions, 1, self._recipe.width) or self._recipe.width

    def _vectors(
        self, texts: Sequence[Text], prompt: str, width: int, normalize: bool | None, truncate: bool
    ) -> Iterator[Array]:
        """Yield each text's vector. That of a long text is the mean over its windows, weighted by their tokens."""
        scales = self._recipe.normalize if normalize is None else check_bool("normalize", normalize)
        for number, text in enumerate(progress.track("Embedding", texts), 1):
            with naming_text("Text", number, len(texts)):
                windows, counts = zip(*self._embedder.windows(text, prompt, truncate), strict=True)
                vector = np.average(
                    self._embedder.results(windows)[:, :width], 0, np.array(counts, np.float32)
                )
            yield vector / max(float(np.linalg.norm(vector)), _SMALLEST_NORM) if scales else vector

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
        start, width = self._embedder.choose_prompt(prompt, prompt_name), self._width(dimensions)
        return self._vectors(as_texts(texts), start, width, normalize, check_bool("truncate", truncate))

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
        width = self._width(dimensions)
        start = self._embedder.choose_prompt(prompt, prompt_name)
        rows = self._vectors(listed, start, width, normalize, check_bool("truncate", truncate))
        vectors = np.empty((len(listed), width), np.float32)
        for index, row in enumerate(rows):
            vectors[index] = row
        return vectors

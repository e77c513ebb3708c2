"""Rerank documents and classify texts. Each runs alone, and a long one runs in windows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from coremill import Bundle
from coremill.errors import ContextFullError, OptionError
from coremill.formats.manifest.recipes import filled
from coremill.formats.tensors import Array
from coremill.pipelines.embed.recipe import LabelActivation, ScoreRecipe
from coremill.pipelines.embed.run.passes import (
    MAX_CHARACTERS,
    EncodedText,
    TextEncoder,
    as_texts,
    naming_text,
    overlapping,
    refuse_huge,
)
from coremill.runtime.runner import Runner
from coremill.runtime.step import common_prefix
from coremill.utils import progress
from coremill.utils.keywords import check_bool, option_error


def _activated(logits: Array, activation: LabelActivation) -> Array:
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    if activation == "softmax":
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)))
    return logits


def _plain_texts(option: str, texts: Any) -> list[str]:
    listed = as_texts(texts, option)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise OptionError(f"`{option}` must hold texts, and item {index} is {text!r:.60}.", option)
    return list(map(str, listed))


def _longest_first(query: int, document: int, room: int) -> tuple[int, int]:
    """Return how many tokens of each are kept when the longer is cut first, as `tokenizers` does it."""
    shorter = min(query, document, room // 2)
    return (room - shorter, shorter) if query > document else (shorter, room - shorter)


class PairEncoder:
    """Joins one query with documents, in windows that each hold the whole query."""

    def __init__(self, runner: Runner, query: str, prompt: str, truncate: bool) -> None:
        recipe: ScoreRecipe = runner.manifest.recipe
        if recipe.pair is None:
            raise runner.manifest.cannot(f"rerank documents, as it has {len(recipe.labels)} labels")
        if not isinstance(query, str):
            raise option_error("query", "text", query)
        refuse_huge(len(prompt) + len(query), "query")
        self._frame = frame = recipe.pair
        self._tokenizer, self._truncate = runner.tokenizer, truncate
        self._limit = TextEncoder(runner).limit
        self._room = self._limit - len((*frame.leading_ids, *(frame.middle_ids or ()), *frame.trailing_ids))
        self._opening = filled(
            frame.prompted_template if prompt else frame.template, prompt=prompt, query=query
        )
        is_joined = frame.middle_ids is None
        self._query = (self._tokenizer.encode_as_text if is_joined else self._tokenizer.encode)(self._opening)

    def _parts(self, document: str) -> tuple[list[int], list[int]]:
        """Return the ids of the query and of the document, which fit together if they are to be truncated."""
        if not self._truncate:
            refuse_huge(len(document))
        document, query = document[:MAX_CHARACTERS], self._query
        if self._frame.middle_ids is None:
            ids = self._tokenizer.encode_as_text(self._opening + document)[
                : self._room if self._truncate else None
            ]
            shared = common_prefix(
                query, ids
            )  # the opening's last token may have joined the document's first
            return ids[:shared], ids[shared:]
        if not self._truncate:
            return query, self._tokenizer.encode(document)
        ids = self._tokenizer.encode_start(document, max(len(query), self._room))
        of_query, of_document = _longest_first(len(query), len(ids), self._room)
        return query[:of_query], ids[:of_document]

    def windows(self, document: str) -> list[EncodedText]:
        """Return the windows that together hold the whole document, or with `truncate` the one."""
        frame, (query, ids) = self._frame, self._parts(document)
        size = self._room - len(query)
        if len(ids) > size and size < max(self._room // 4, 1):
            raise ContextFullError(
                f"The query leaves too little of this bundle's {self._limit} tokens for the document. Shorten it, "
                "or give `truncate=True`."
            )
        opening = [*frame.leading_ids, *query]
        typed = None if frame.second_type is None else len(opening) + frame.second_type
        return [
            EncodedText([*opening, *(frame.middle_ids or ()), *part, *frame.trailing_ids], first_typed=typed)
            for part in overlapping(ids, size)
        ]


class Scorer(Bundle):
    """A bundle that reranks documents for a query, or classifies texts."""

    def __init__(self, runner: Runner, prefix_caches: int = 1) -> None:
        super().__init__(runner, prefix_caches)
        self._recipe: ScoreRecipe = runner.manifest.recipe
        self._encoder = TextEncoder(runner)

    @property
    def labels(self) -> tuple[str, ...]:
        """The classifier's labels. A decoder that answers yes or no has none."""
        return self._recipe.labels

    def _pairs(
        self, query: str, documents: list[str], prompt: str | None, prompt_name: str | None, truncate: bool
    ) -> Iterator[list[EncodedText]]:
        start = self._encoder.choose_prompt(prompt, prompt_name)
        pairs = PairEncoder(self._runner, query, start, check_bool("truncate", truncate))
        for number, document in enumerate(progress.track("Reranking", documents), 1):
            with naming_text("Document", number, len(documents)):
                windows = pairs.windows(document)
            yield windows

    def rerank(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Array:
        """Return each document's score, as float32 in the documents' order. A higher one answers the query better.

        Args:
            query: What is searched for.
            documents: One text, or several.
            prompt: The instruction of a model that takes one, or else a text to put before the query.
            prompt_name: In place of `prompt`, one of the model's own.
            truncate: Whether to cut a long pair, as sentence-transformers does. By default a long document is read
                in windows, and gets its best score.
        """
        pairs = self._pairs(query, _plain_texts("documents", documents), prompt, prompt_name, truncate)
        best = np.array([self._encoder.results(windows).max() for windows in pairs], np.float32)
        return _activated(best, self._recipe.score_activation)

    def count_tokens(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> int:
        """Return how many tokens `rerank` reads for the same arguments."""
        pairs = self._pairs(query, _plain_texts("documents", documents), prompt, prompt_name, truncate)
        return sum(len(window.ids) for windows in pairs for window in windows)

    def _probabilities(self, text: str, truncate: bool) -> Array:
        activation = self._recipe.label_activation
        is_detector = activation == "sigmoid"  # each label says whether something is there, wherever that is
        windows, counts = zip(*self._encoder.windows(text, "", truncate, overlap=is_detector), strict=True)
        each = _activated(self._encoder.results(windows), activation)
        return np.asarray(each.max(axis=0) if is_detector else np.average(each, axis=0, weights=counts))

    def classify(self, texts: str | Iterable[str], *, truncate: bool = False) -> list[dict[str, float]]:
        """Return, for each text, a dict from label to probability.

        Args:
            texts: One text, or several.
            truncate: Whether to read only a long text's start. By default all of it is read, in windows. Labels that
                exclude each other get their mean over those, and independent ones their highest.
        """
        if not self.labels:
            raise self._runner.manifest.cannot("classify texts, as it has no labels")
        listed, truncate, results = _plain_texts("texts", texts), check_bool("truncate", truncate), []
        for number, text in enumerate(progress.track("Classifying", listed), 1):
            with naming_text("Text", number, len(listed)):
                results.append(
                    dict(zip(self.labels, self._probabilities(text, truncate).tolist(), strict=True))
                )
        return results

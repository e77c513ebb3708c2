"""How far one array is from another. A row's error is relative to one of two things.

`compare` divides by the standard deviation of all the expected values, which suits logits and vectors.
The `*_row_error` functions divide by the row's own norm, which suits hidden states: the first token's can
be a thousand times the others'.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coremill.formats.tensors import Array

_ROWS_AT_ONCE = 64  # float64 copies of whole logits would take gigabytes


@dataclass(frozen=True)
class Comparison:
    """How far one of the bundle's results is from the reference's.

    Attributes:
        relative_errors: For each position, its RMS error over the standard deviation of all the reference's values.
        limit: The limit on the worst of those, or None when the figures only inform.
        kl: For logits, the mean KL divergence from the reference, in nats.
        top1_agreement: For logits, the share of positions with the same best token.
        is_decoder_input: Whether it is of values that go into the decoder, such as an encoder's vectors.
        cosine: For texts' embeddings, the lowest cosine similarity.
        is_apart: Whether it is of a component that neither feeds the decoder nor is fed by it here.
    """

    name: str
    largest_error: float
    mean_error: float
    relative_errors: list[float]
    limit: float | None
    kl: float | None = None
    top1_agreement: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    kl_limit: float | None = None
    is_decoder_input: bool = False
    cosine: float | None = None
    is_apart: bool = False

    @property
    def worst(self) -> float:
        """The largest relative error of any position."""
        return float(np.max(self.relative_errors))

    @property
    def passed(self) -> bool:
        """Whether the worst error and the KL divergence are within their limits."""
        within_kl = self.kl is None or self.kl_limit is None or self.kl <= self.kl_limit
        return within_kl and (self.limit is None or self.worst <= self.limit)


def compare(name: str, ours: Array, expected: Array, limit: float | None) -> Comparison:
    """Compare two arrays whose first axis is the position. A value that is not finite is an infinite error."""
    rows = expected.reshape(len(expected), -1)
    errors = np.nan_to_num(np.abs(ours.reshape(rows.shape) - rows), copy=False, nan=np.inf, posinf=np.inf)
    spread = float(rows.std()) or 1.0
    relative = np.sqrt(np.einsum("ij,ij->i", errors, errors, dtype=np.float64) / rows.shape[1]) / spread
    return Comparison(name, float(errors.max()), float(errors.mean()), relative.tolist(), limit)


def cosines(ours: Array, expected: Array) -> Array:
    """Return each row's cosine similarity. A row that is zero or not finite counts as -1."""
    ours, expected = ours.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(ours, axis=-1) * np.linalg.norm(expected, axis=-1)
        return np.asarray(np.nan_to_num((ours * expected).sum(axis=-1) / sizes, nan=-1))


def compare_vectors(name: str, ours: Array, expected: Array, limit: float | None) -> Comparison:
    """Compare embeddings, adding their lowest cosine similarity."""
    return replace(compare(name, ours, expected, limit), cosine=float(cosines(ours, expected).min()))


def log_softmax(logits: Array) -> Array:
    """Return the log-probabilities along the last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, count, _ROWS_AT_ONCE)]


def mean_kl(ours: Array, expected: Array) -> float:
    """Return KL(reference || ours) in nats, averaged over the positions."""
    if not np.isfinite(ours).all():
        return np.inf
    total = 0.0
    for rows in _blocks(len(ours)):
        truth = log_softmax(expected[rows])
        total += float((np.exp(truth) * (truth - log_softmax(ours[rows]))).sum())
    return max(total, 0.0) / len(ours)


def compare_logits(name: str, ours: Array, expected: Array, limit: float | None) -> Comparison:
    """Compare logits, adding their KL divergence and top-1 agreement."""
    agreement = float(np.mean(ours.argmax(axis=-1) == expected.argmax(axis=-1)))
    return replace(compare(name, ours, expected, limit), kl=mean_kl(ours, expected), top1_agreement=agreement)


def surprisals(logits: Array, following: Array) -> Array:
    """Return minus the log-probability of each id, where row i of `logits` comes before `following[i]`."""
    wanted, scores = following[:, None], logits[: len(following)]
    parts = (
        np.take_along_axis(log_softmax(scores[r]), wanted[r], axis=1)[:, 0] for r in _blocks(len(wanted))
    )
    return -np.concatenate([np.empty(0), *parts])


def perplexity(logits: Array, ids: Array) -> float | None:
    """Return the perplexity of `ids[1:]`, where row i of `logits` follows `ids[i]`. None if it is undefined."""
    if len(ids) < 2 or not np.isfinite(logits[: len(ids) - 1]).all():
        return None
    return float(np.exp(min(surprisals(logits, ids[1:]).mean(), 700)))


def joined(parts: Sequence[Comparison]) -> Comparison:
    """Merge comparisons into one over all their positions."""
    sizes = [len(part.relative_errors) for part in parts]

    def mean(figure: str, geometric: bool = False) -> Any:
        values = [getattr(part, figure) for part in parts]
        if None in values:
            return None
        if geometric:
            return float(np.exp(np.average(np.log(values), weights=sizes)))
        return float(np.average(values, weights=sizes))

    return replace(
        parts[0],
        largest_error=max(part.largest_error for part in parts),
        relative_errors=[error for part in parts for error in part.relative_errors],
        **{figure: mean(figure) for figure in ("mean_error", "kl", "top1_agreement")},
        **{figure: mean(figure, geometric=True) for figure in ("perplexity", "reference_perplexity")},
    )


def _errors_by_own_norm(ours: Array, expected: Array, least_norm: float) -> Array:
    """Return the norm of each row's error over its own norm. What is not finite counts as infinite."""
    ours, expected = (values.reshape(len(values), -1).astype(np.float64) for values in (ours, expected))
    with np.errstate(all="ignore"):
        error, size = (np.linalg.norm(rows, axis=1) for rows in (ours - expected, expected))
        return np.asarray(np.nan_to_num(error / np.maximum(size, least_norm), nan=np.inf, posinf=np.inf))


def worst_row_error(values: Array, expected: Array) -> float:
    """Return the largest error of any token, relative to its own norm. Tokens are on the last axis but one."""
    if not expected.size:
        return 0.0
    values, expected = (np.moveaxis(np.atleast_2d(each), -2, 0) for each in (values, expected))
    return float(_errors_by_own_norm(values, expected, 1e-4).max())


def rms_row_error(ours: Array, expected: Array) -> float:
    """Return the RMS over [tokens, width] of each token's error, relative to its own norm.

    For a layer's output the worst would mislead: where a sound model cancels the first token's large values,
    fp16 loses 3%.
    """
    return float(np.sqrt(np.mean(_errors_by_own_norm(ours, expected, 1e-20) ** 2)))


def word_errors(heard: Sequence[str], said: Sequence[str]) -> int:
    """Return the edit distance in words. Divided by `len(said)`, it is the word error rate."""
    words, places = np.array(heard, str), np.arange(len(heard) + 1)
    costs = places
    for count, word in enumerate(said, 1):
        costs = np.append(count, np.minimum(costs[1:] + 1, costs[:-1] + (words != word)))
        costs = np.minimum.accumulate(costs - places) + places
    return int(costs[-1])

"""The decoder's inputs: a run of tokens, and the padded part of it that one step takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors import Array

POSITION_AXES = 3  # time, row and column; text has the same position on all three

Embeds = Mapping[int, Array]  # start index -> [count, width]


@dataclass(frozen=True)
class Tokens:
    """Token ids, with the positions and input embeddings that images, audio and speakers add."""

    ids: Array
    positions: Array
    vectors: Mapping[int, Array] = field(default_factory=dict)
    given: Mapping[str, Array] = field(default_factory=dict)

    @staticmethod
    def of(ids: Sequence[int] | Array) -> Tokens:
        """Return plain text tokens at positions 0, 1, 2 and so on."""
        values = np.asarray(ids)
        if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
            raise CoremillError(
                f"Token ids must be a flat list of integers, not {values.dtype} {list(values.shape)}."
            )
        return Tokens(values.astype(np.int64), np.tile(np.arange(len(values)), (POSITION_AXES, 1)))

    @staticmethod
    def joined(runs: Sequence[Tokens]) -> Tokens:
        """Concatenate runs. Each one's positions continue from the highest before it."""
        positions = []
        vectors: dict[int, Array] = {}
        index = position = 0
        for run in runs:
            positions.append(run.positions + position)
            vectors |= {index + offset: vector for offset, vector in run.vectors.items()}
            index += len(run)
            position += int(run.positions.max(initial=-1)) + 1
        return Tokens(np.concatenate([run.ids for run in runs]), np.hstack(positions), vectors)

    def __len__(self) -> int:
        return len(self.ids)

    def with_vectors(self, start: int, vectors: Array) -> Tokens:
        """Return a copy in which `vectors`, [count, width], are the input embeddings from `start` on."""
        rows = np.asarray(vectors, np.float32)
        rows = rows[0] if rows.ndim == 3 and len(rows) == 1 else np.atleast_2d(rows)
        if rows.ndim != 2 or not 0 <= start <= len(self) - len(rows):
            raise CoremillError(
                f"Vectors of shape {list(rows.shape)} at index {start} do not fit {len(self)} tokens. "
                "Give [count, width], and one placeholder id for each vector."
            )
        if not np.isfinite(rows).all():
            raise CoremillError(f"The vectors at index {start} hold NaN or infinity. Check their encoder.")
        return replace(self, vectors={**self.vectors, **dict(enumerate(rows, start))})

    def with_embeds(self, embeds: Embeds | None) -> Tokens:
        """Return a copy with input embeddings, which are given by the index at which they start."""
        tokens = self
        for start, vectors in (embeds or {}).items():
            tokens = tokens.with_vectors(start, vectors)
        return tokens

    def cut(self, start: int, stop: int) -> Tokens:
        """Return the tokens from `start` up to `stop`, with their positions and input embeddings."""
        vectors = {at - start: self.vectors[at] for at in range(start, stop) if at in self.vectors}
        return Tokens(self.ids[start:stop], self.positions[:, start:stop], vectors, self.given)


@dataclass(frozen=True)
class Step:
    """The tokens of one plan run, padded to its width. The first `valid` are real.

    Slot and position differ, as images and packed questions pull them apart.
    """

    tokens: Tokens
    valid: int
    slot: int = 0
    segments: Array | None = None  # a token sees segment 0 and its own; padding is -1

    @staticmethod
    def padded(tokens: Tokens, width: int, slot: int = 0) -> Step:
        """Return a step of `tokens` padded to `width` with id 0, at the positions that follow."""
        extra = width - len(tokens)
        if not extra:
            return Step(tokens, width, slot)
        following = tokens.positions[:, -1:] + np.arange(1, extra + 1)
        ids, positions = np.pad(tokens.ids, (0, extra)), np.hstack([tokens.positions, following])
        return Step(replace(tokens, ids=ids, positions=positions), len(tokens), slot)

    @staticmethod
    def of_inputs(given: Mapping[str, Array]) -> Step:
        """Return a step with named inputs and no tokens, for an encoder."""
        return Step(replace(Tokens.of([]), given=given), valid=0)

    @property
    def width(self) -> int:
        """The number of tokens, padding included."""
        return len(self.tokens)


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the prefix that two sequences share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def require_finite_embeddings(values: Array, source: str, package: str) -> None:
    """Raise if an encoder's output is not finite. `source` is "image" or "audio", and `package` its encoder."""
    if not np.isfinite(values).all():
        raise CoremillError(
            f"The {source}'s vectors are not finite, most likely from an fp16 overflow in the {package} package. "
            f'`verify({source}=...)` names the op; converting with `precision="fp32"` avoids it.'
        )


def fill_placeholders(tokens: Tokens, placeholder: int, vectors: Array, source: str) -> Tokens:
    """Put `vectors` in place of the `placeholder` ids, in order. `source`, such as "image", is for errors."""
    places = np.flatnonzero(tokens.ids == placeholder)
    if len(places) != len(vectors):
        raise CoremillError(
            f"The {source} gives {len(vectors)} vectors, but the prompt has {len(places)} placeholders "
            f"(id {placeholder}). Give one for each vector."
        )
    breaks = np.flatnonzero(np.diff(places) > 1) + 1
    for run, rows in zip(np.split(places, breaks), np.split(vectors, breaks), strict=True):
        tokens = tokens.with_vectors(int(run[0]), rows) if len(run) else tokens
    return tokens

"""Put an encoder's vectors into a prompt."""

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.runtime.step import Tokens


def fill_placeholders(tokens: Tokens, placeholder: int, vectors: Array, source: str) -> Tokens:
    """`vectors` take the places of the `placeholder` ids, in order. `source` is such as "image"."""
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

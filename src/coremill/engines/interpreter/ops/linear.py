"""Matrix products and attention."""

import math

import numpy as np

from coremill.engines.interpreter.ops.activations import softmax
from coremill.engines.interpreter.ops.table import op
from coremill.formats.tensors import Array


@op
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Return x @ weight.T + bias."""
    product = x @ weight.T
    return product if bias is None else product + bias


@op
def matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    """Multiply matrices, with broadcasting."""
    left = x.mT if transpose_x and x.ndim > 1 else x
    right = y.mT if transpose_y and y.ndim > 1 else y
    return np.asarray(np.matmul(left, right))


@op
def einsum(values: list[Array], equation: str) -> Array:
    """Compute Core ML's one equation, nchw,nwhu->nchu, with or without n, in any letters."""
    left, right = values
    return np.asarray(np.matmul(left.swapaxes(-3, -2), right.swapaxes(-3, -2)).swapaxes(-3, -2))


@op
def scaled_dot_product_attention(
    query: Array, key: Array, value: Array, attn_mask: Array | None = None
) -> Array:
    """Compute attention, with a boolean or an additive mask."""
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    return softmax(scores) @ value

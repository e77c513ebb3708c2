"""The gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024).

For each head and token, with a state S of [head_k_dim, head_v_dim]:

    S <- S exp(g);   S <- S + k (x) beta (v - S'k);   output S'q

q, k and v are (1, heads, tokens, dim), and the log-decay `g` and `beta` (1, heads, tokens, 1).
"""

import numpy as np

from coremill.builder.graph import Tensor, concat
from coremill.formats.tensors import Array

SUB_BLOCK = 8  # the size that others have run on a Neural Engine; longer ones lose precision in fp16
_ROW, _COLUMN = np.indices((SUB_BLOCK, SUB_BLOCK))


def _exp_minus_one(x: Tensor) -> Tensor:
    """For x <= 0. Unlike exp(x) - 1, it keeps its precision near zero."""
    half = (x * 0.5).apply("tanh")
    tiny = x.combine("maximum", -(2.0**-12))  # here the answer is x itself, and half of x may be lost (N8)
    return half.combine("real_div", half * -0.5 + 0.5).combine("minimum", tiny)


def _updated(state: Tensor, decay: Tensor, written: Tensor) -> Tensor:
    # fp16 rounds a slow decay's factor to 1, and the state would drift. So the loss is summed with what is
    # written, and only then meets the state.
    return state + (state * decay + written)


def one_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The output of one token, and the state after it."""
    predicted, from_state = (concat([k, q], 2).matmul(state) * g.apply("exp")).split(2, 1, 1)
    delta = (v - predicted) * beta
    output = from_state + q.matmul(k, transpose_y=True) * delta
    return output, _updated(state, _exp_minus_one(g), k.transpose(0, 1, 3, 2) * delta)


def _square(like: Tensor, v: Array) -> Tensor:
    return like.graph.constant(v[None, None])


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """The inverse of the identity plus what lies under the diagonal of `matrix`.

    Diagonal blocks are inverted at sizes 2, 4 and 8. Powers of the matrix would cancel badly when keys
    repeat, as they do on a blank page, and would multiply a tensor by itself (S13).
    """

    def corners(size: int) -> Tensor:
        under = (_ROW // size == _COLUMN // size + 1) & (_COLUMN // size % 2 == 0)
        return matrix * _square(matrix, np.where(under, -1, 0))

    identity = _square(matrix, _ROW == _COLUMN)
    inverse, size = corners(1) + identity, 2
    while size < SUB_BLOCK:
        inverse, size = (inverse.matmul(corners(size)) + identity).matmul(inverse), 2 * size
    return inverse


def in_blocks(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs of T tokens, and the state after them. A token with zero `g` and `beta` leaves no trace."""
    _, heads, tokens, _ = k.shape
    count = -(-tokens // SUB_BLOCK)
    q, k, v, g, beta = (
        x.pad(2, count * SUB_BLOCK).reshape(heads, count, SUB_BLOCK, -1) for x in (q, k, v, g, beta)
    )
    # Each sum of decays is a product with a triangle, never a difference, so no exponent is above zero.
    up_to = _square(g, _ROW >= _COLUMN)
    since_start = up_to.matmul(g).apply("exp")
    until_end = _square(g, _ROW < _COLUMN).matmul(g).apply("exp")
    between = up_to.matmul(g * _square(g, _ROW > _COLUMN)).apply("exp") * up_to

    k_beta = k * beta  # `t` is the paper's T, which solves for the updates of a sub-block at once
    t = _unit_lower_inverse(k_beta.matmul(k, transpose_y=True) * between)
    parts = v * beta, k_beta * since_start, q * since_start, k * until_end, t
    decay = _exp_minus_one(g.sum(2))

    state = state.reshape(heads, 1, *state.shape[2:])
    from_state, deltas = [], []
    for block in range(count):
        v_block, w_block, q_block, k_block, t_block = (x.slice(1, block, block + 1) for x in parts)
        from_state.append(q_block.matmul(state))
        deltas.append(t_block.matmul(v_block - w_block.matmul(state)))
        written = k_block.matmul(deltas[-1], transpose_x=True)
        state = _updated(state, decay.slice(1, block, block + 1), written)
    within = (q.matmul(k, transpose_y=True) * between).matmul(concat(deltas, 1))
    outputs = (concat(from_state, 1) + within).reshape(1, heads, count * SUB_BLOCK, -1)
    return outputs.slice(2, 0, tokens), state.reshape(1, heads, *state.shape[2:])

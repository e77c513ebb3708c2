"""Recurrent layers. `x` is [steps, batch, features]."""

from collections.abc import Callable

import numpy as np

from coremill.engines.interpreter.ops import activations
from coremill.engines.interpreter.ops.linear import linear
from coremill.engines.interpreter.ops.table import Scalar, choose, op
from coremill.formats.tensors import Array

_ACTIVATIONS = {
    "hard_sigmoid": activations.sigmoid_hard,
    "linear": np.positive,
    "relu": activations.relu,
    "scaled_tanh": np.tanh,
    "sigmoid": activations.sigmoid,
    "sigmoid_hard": activations.sigmoid_hard,
    "tanh": np.tanh,
}
States = list[Array]  # the hidden state first


def _activation(name: str) -> Callable[[Array], Array]:
    activation: Callable[[Array], Array] = choose(_ACTIVATIONS, name.lower())
    return activation


def _scan(
    step: Callable[..., States],
    driven: Array,
    carried: States,
    direction: str,
    output_sequence: bool,
) -> list[Array]:
    """Run `step` over a sequence. The outputs are in the order in which they are made, in either direction."""
    order = slice(None, None, choose({"forward": 1, "reverse": -1}, direction))
    history = []
    for drive in driven[order]:
        carried = step(drive, *carried)
        history.append(carried[0])
    return [np.stack(history if output_sequence else history[-1:]), *carried]


@op
def rnn(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> list[Array]:
    """Run a plain recurrent layer, and return its outputs and last hidden state."""

    def step(drive: Array, hidden: Array) -> States:
        return [_activation(activation)(drive + hidden @ weight_hh.T)]

    return _scan(step, linear(x, weight_ih, bias), [initial_h], direction, output_sequence)


@op
def gru(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
) -> list[Array]:
    """Run a GRU. The reset gate acts before the product, as in coremltools' tests and unlike in torch."""
    gate = _activation(recurrent_activation)
    to_reset, to_new, to_update = np.split(weight_hh, 3)

    def step(drive: Array, hidden: Array) -> States:
        reset, new, update = np.split(drive, 3, -1)
        reset, update = gate(reset + hidden @ to_reset.T), gate(update + hidden @ to_update.T)
        return [(1 - update) * _activation(activation)(new + (reset * hidden) @ to_new.T) + update * hidden]

    return _scan(step, linear(x, weight_ih, bias), [initial_h], direction, output_sequence)


@op
def lstm(
    x: Array,
    initial_h: Array,
    initial_c: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    peephole: Array | None = None,
    weight_ih_back: Array | None = None,
    weight_hh_back: Array | None = None,
    bias_back: Array | None = None,
    peephole_back: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: Scalar = np.inf,
) -> list[Array]:
    """Run an LSTM in one direction or both, and return its outputs and last hidden and cell states."""
    gate, squash, emit = map(_activation, (recurrent_activation, cell_activation, activation))

    def one_way(
        way: str, carried: States, driven: Array, feedback: Array, peeks: Array | None
    ) -> list[Array]:
        peek_in, peek_forget, peek_out = np.split(np.zeros(3, np.float32) if peeks is None else peeks, 3)

        def step(drive: Array, hidden: Array, cell: Array) -> States:
            admit, forget, out, new = np.split(drive + hidden @ feedback.T, 4, -1)
            cell = gate(forget + peek_forget * cell) * cell + gate(admit + peek_in * cell) * squash(new)
            cell = np.clip(cell, -clip, clip)
            return [gate(out + peek_out * cell) * emit(cell), cell]

        return _scan(step, driven, carried, way, output_sequence)

    if direction != "bidirectional":
        return one_way(direction, [initial_h, initial_c], linear(x, weight_ih, bias), weight_hh, peephole)
    if weight_ih_back is None or weight_hh_back is None:
        raise ValueError("it has no weights for the reverse direction")
    hidden, cell = np.split(initial_h, 2, -1), np.split(initial_c, 2, -1)
    forth = one_way("forward", [hidden[0], cell[0]], linear(x, weight_ih, bias), weight_hh, peephole)
    back = one_way(
        "reverse", [hidden[1], cell[1]], linear(x, weight_ih_back, bias_back), weight_hh_back, peephole_back
    )
    back[0] = back[0][::-1]  # here the two halves of a step belong to one input
    return [np.concatenate(pair, -1) for pair in zip(forth, back, strict=True)]

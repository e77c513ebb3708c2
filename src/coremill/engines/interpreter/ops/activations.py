"""Activation functions."""

import math

import numpy as np

from coremill.engines.interpreter.ops.elementwise import erf
from coremill.engines.interpreter.ops.table import Scalar, choose, op
from coremill.formats.tensors import Array


def per_channel(values: Array, x: Array) -> Array:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 2))


@op
def clamped_relu(x: Array, alpha: Array, beta: Array) -> Array:
    return np.minimum(leaky_relu(x, alpha), beta)


@op
def elu(x: Array, alpha: Array) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


_GELU_GATES = {
    "EXACT": lambda x: 0.5 + 0.5 * erf(x * math.sqrt(0.5)),
    "TANH_APPROXIMATION": lambda x: 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "SIGMOID_APPROXIMATION": lambda x: sigmoid(1.702 * x),
}


@op
def gelu(x: Array, mode: str = "EXACT") -> Array:
    return np.asarray(x * choose(_GELU_GATES, mode)(x))


@op
def leaky_relu(x: Array, alpha: Scalar = 0.01) -> Array:
    return np.where(x >= 0, x, np.multiply(x, alpha))


@op
def linear_activation(x: Array, alpha: Array, beta: Scalar = 0.0) -> Array:
    return np.asarray(np.add(alpha * x, beta))


@op
def prelu(x: Array, alpha: Array) -> Array:
    return leaky_relu(x, per_channel(alpha, x))


@op
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@op
def relu6(x: Array) -> Array:
    return np.clip(x, 0, 6)


@op
def scaled_tanh(x: Array, alpha: Scalar = 1.0, beta: Scalar = 1.0) -> Array:
    return np.multiply(alpha, np.tanh(np.multiply(x, beta)))


@op
def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


@op
def sigmoid_hard(x: Array, alpha: Scalar = 0.2, beta: Scalar = 0.5) -> Array:
    return np.clip(np.add(np.multiply(x, alpha), beta), 0, 1)


@op
def silu(x: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-x)))


@op
def softmax(x: Array, axis: Array | int = -1) -> Array:
    weights = x - np.maximum.reduce(x, int(axis), keepdims=True)
    np.exp(weights, out=weights)
    weights /= np.add.reduce(weights, int(axis), keepdims=True)
    return weights


@op
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@op
def softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    return per_channel(alpha, x) * softplus(per_channel(beta, x) * x)


@op
def softsign(x: Array) -> Array:
    return np.asarray(x / (1 + np.abs(x)))


@op
def thresholded_relu(x: Array, alpha: Scalar = 1.0) -> Array:
    return np.where(x >= alpha, x, 0)

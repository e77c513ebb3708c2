"""Activation functions."""

import math

import numpy as np

from coremill.engines.interpreter.ops.elementwise import erf
from coremill.engines.interpreter.ops.table import Scalar, choose, op
from coremill.formats.tensors import Array


def per_channel(values: Array, x: Array) -> Array:
    """Reshape a vector to broadcast along axis 1 of `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 2))


@op
def clamped_relu(x: Array, alpha: Array, beta: Array) -> Array:
    """Return leaky ReLU, capped at `beta`."""
    return np.minimum(leaky_relu(x, alpha), beta)


@op
def elu(x: Array, alpha: Array) -> Array:
    """Return x if it is positive, or else alpha * (exp(x) - 1)."""
    return np.where(x > 0, x, alpha * np.expm1(x))


_GELU_GATES = {
    "EXACT": lambda x: 0.5 + 0.5 * erf(x * math.sqrt(0.5)),
    "TANH_APPROXIMATION": lambda x: 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "SIGMOID_APPROXIMATION": lambda x: sigmoid(1.702 * x),
}


@op
def gelu(x: Array, mode: str = "EXACT") -> Array:
    """Return GELU, exact or approximated."""
    return np.asarray(x * choose(_GELU_GATES, mode)(x))


@op
def leaky_relu(x: Array, alpha: Scalar = 0.01) -> Array:
    """Return x if it is not negative, or else alpha * x."""
    return np.where(x >= 0, x, np.multiply(x, alpha))


@op
def linear_activation(x: Array, alpha: Array, beta: Scalar = 0.0) -> Array:
    """Return alpha * x + beta."""
    return np.asarray(np.add(alpha * x, beta))


@op
def prelu(x: Array, alpha: Array) -> Array:
    """Return leaky ReLU with a slope for each channel."""
    return leaky_relu(x, per_channel(alpha, x))


@op
def relu(x: Array) -> Array:
    """Return max(x, 0)."""
    return np.maximum(x, 0)


@op
def relu6(x: Array) -> Array:
    """Return x clipped to [0, 6]."""
    return np.clip(x, 0, 6)


@op
def scaled_tanh(x: Array, alpha: Scalar = 1.0, beta: Scalar = 1.0) -> Array:
    """Return alpha * tanh(beta * x)."""
    return np.multiply(alpha, np.tanh(np.multiply(x, beta)))


@op
def sigmoid(x: Array) -> Array:
    """Return 1 / (1 + exp(-x))."""
    return np.asarray(1 / (1 + np.exp(-x)))


@op
def sigmoid_hard(x: Array, alpha: Scalar = 0.2, beta: Scalar = 0.5) -> Array:
    """Return alpha * x + beta, clipped to [0, 1]."""
    return np.clip(np.add(np.multiply(x, alpha), beta), 0, 1)


@op
def silu(x: Array) -> Array:
    """Return x * sigmoid(x)."""
    return np.asarray(x / (1 + np.exp(-x)))


@op
def softmax(x: Array, axis: Array | int = -1) -> Array:
    """Return the softmax along `axis`."""
    weights = x - np.maximum.reduce(x, int(axis), keepdims=True)
    np.exp(weights, out=weights)
    weights /= np.add.reduce(weights, int(axis), keepdims=True)
    return weights


@op
def softplus(x: Array) -> Array:
    """Return log(1 + exp(x))."""
    return np.logaddexp(x, 0)


@op
def softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    """Return alpha * softplus(beta * x), with both for each channel."""
    return per_channel(alpha, x) * softplus(per_channel(beta, x) * x)


@op
def softsign(x: Array) -> Array:
    """Return x / (1 + |x|)."""
    return np.asarray(x / (1 + np.abs(x)))


@op
def thresholded_relu(x: Array, alpha: Scalar = 1.0) -> Array:
    """Return x if it is at least `alpha`, or else 0."""
    return np.where(x >= alpha, x, 0)

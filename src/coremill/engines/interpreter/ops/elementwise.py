"""Arithmetic, comparison and logic, element by element."""

import numpy as np

from coremill.engines.interpreter.ops.table import Scalar, define, op
from coremill.formats.tensors import Array

UNARY: dict[str, np.ufunc] = {
    "abs": np.absolute,
    "acos": np.arccos,
    "asin": np.arcsin,
    "atan": np.arctan,
    "atanh": np.arctanh,
    "ceil": np.ceil,
    "cos": np.cos,
    "cosh": np.cosh,
    "exp": np.exp,
    "exp2": np.exp2,
    "floor": np.floor,
    "logical_not": np.logical_not,
    "sign": np.sign,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "square": np.square,
    "tan": np.tan,
    "tanh": np.tanh,
}
BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "equal": np.equal,
    "floor_div": np.floor_divide,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mod": np.mod,
    "mul": np.multiply,
    "not_equal": np.not_equal,
    "pow": np.power,
    "real_div": np.true_divide,
    "sub": np.subtract,
}


def _define_ufunc(name: str, ufunc: np.ufunc) -> None:
    define(name, (lambda x: ufunc(x)) if ufunc.nin == 1 else (lambda x, y: ufunc(x, y)))


for _name, _ufunc in (UNARY | BINARY).items():
    _define_ufunc(_name, _ufunc)


@op
def cast(x: Array, dtype: str) -> Array:
    """Return `x`, as the caller casts every result to its declared type."""
    return x


@op
def clip(x: Array, alpha: Array, beta: Array) -> Array:
    """Return x clipped to [alpha, beta]."""
    return np.minimum(np.maximum(x, alpha), beta)


ERF_SLOPE = 0.3275911
ERF_TAIL = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


@op
def erf(x: Array) -> Array:
    """Return erf(x) by Abramowitz and Stegun 7.1.26, within 2e-7. Near zero, that is too coarse, so use a series."""
    t = 1 / (1 + ERF_SLOPE * np.abs(x))
    a, b, c, d, e = ERF_TAIL
    tail = t * (a + t * (b + t * (c + t * (d + t * e))))
    squared = x * x
    series = x * (1.1283791671 + squared * (-0.3761263890 + squared * 0.1128379167))
    return np.asarray(np.where(squared < 0.01, series, np.copysign(1 - tail * np.exp(-squared), x)))


@op
def inverse(x: Array, epsilon: Scalar = 1e-4) -> Array:
    """Return 1 / (x + epsilon)."""
    return np.reciprocal(np.add(x, epsilon))


@op
def log(x: Array, epsilon: Scalar = 1e-45) -> Array:
    """Return log(x + epsilon)."""
    return np.log(np.add(x, epsilon))


@op
def rsqrt(x: Array, epsilon: Scalar = 1e-12) -> Array:
    """Return 1 / sqrt(x + epsilon)."""
    return np.reciprocal(np.sqrt(np.add(x, epsilon)))


@op
def round(x: Array) -> Array:
    """Round to the nearest integer, with ties to even."""
    return np.round(x)


@op
def select(cond: Array, a: Array, b: Array) -> Array:
    """Return `a` where `cond` holds, and `b` elsewhere."""
    return np.where(cond, a, b)


@op
def threshold(x: Array, alpha: Array) -> Array:
    """Return max(x, alpha)."""
    return np.maximum(x, alpha)

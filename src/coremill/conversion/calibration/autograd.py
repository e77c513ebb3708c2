"""Run a decoder's ops in torch, for their gradients. Only the extra `tune` brings torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from coremill.errors import UnsupportedError
from coremill.formats.mil import Argument, Constant, Operation


def _conv(x: Any, weight: Any, bias: Any = None, **_: Any) -> Any:
    """A decoder's are all 1 by 1."""
    product = weight.flatten(1) @ x[0].flatten(1)
    return (product if bias is None else product + bias[:, None]).reshape(1, -1, *x.shape[2:])


def _layer_norm(x: Any, axes: Sequence[int], epsilon: Any) -> Any:
    centred = x - x.mean(axes, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + epsilon)


def _matmul(x: Any, y: Any, transpose_x: bool, transpose_y: bool) -> Any:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _pad(x: Any, pad: Sequence[int], **_: Any) -> Any:
    return functional.pad(x, np.reshape(pad, (-1, 2))[::-1].reshape(-1).tolist())


def _of_one(function: Any) -> Callable[..., Any]:
    return lambda x, **_: function(x)


def _of_two(function: Any) -> Callable[..., Any]:
    return lambda x, y: function(x, y)


_OPS: dict[str, Callable[..., Any]] = {
    **{name: _of_one(getattr(torch, name)) for name in ("abs", "exp", "log", "relu", "sigmoid", "tanh")},
    **{name: _of_two(getattr(torch, name)) for name in ("add", "sub", "mul", "maximum", "minimum")},
    "concat": lambda values, axis, **_: torch.cat(values, axis),
    "conv": _conv,
    "gelu": lambda x, mode: functional.gelu(x, approximate="none" if mode == "EXACT" else "tanh"),
    "identity": lambda x: x,
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "pad": _pad,
    "real_div": _of_two(torch.div),
    "reduce_max": lambda x, axes, keep_dims: x.amax(axes, keep_dims),
    "reduce_sum": lambda x, axes, keep_dims: x.sum(axes, keep_dims),
    "reshape": lambda x, shape: x.reshape(shape),
    "slice_by_index": lambda x, begin, end, **_: x[tuple(map(slice, begin, end))],
    "softmax": lambda x, axis: x.softmax(axis),
    "transpose": lambda x, perm: x.permute(perm),
}


class TorchOps:
    """Holds the weights of `operations`."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            if operation.type not in _OPS:
                raise UnsupportedError(
                    f"There are no gradients for the op {operation.type}. Use `tune=False`."
                )
        self._operations = operations
        self._constants: dict[Argument, Any] = {
            constant: torch.tensor(constant.array())
            if constant.type.dtype.is_float
            else constant.array().tolist()
            for operation in operations
            for constant in operation.arguments()
            if isinstance(constant, Constant)
        }

    def run(self, values: dict[str, Any]) -> Iterator[tuple[Operation, dict[str, Any], Any]]:
        """Adds each result to `values`. Yields each op with its inputs and its result."""
        for operation in self._operations:
            inputs = {}
            for name, arguments in operation.inputs.items():
                given = [self._constants[a] if isinstance(a, Constant) else values[a.name] for a in arguments]
                inputs[name] = given if name == "values" else given[0]
            result = values[operation.outputs[0].name] = _OPS[operation.type](**inputs)
            yield operation, inputs, result

"""Measure how the KL divergence depends on each weight's outputs, by a backward pass, a layer at a time.

With labels drawn from the model's own predictions, the covariance G of the gradients is the KL's Hessian. An error D
in a weight whose inputs have the covariance H then costs about tr(G D H Dt).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from coremill.builder.compress.compressor import Compressor
from coremill.builder.compress.forms import Stored
from coremill.builder.compress.gptq import Hessian, RowFeedback
from coremill.builder.layers.network import VocabularyHead
from coremill.conversion.calibration.graphs import CalibrationGraph
from coremill.conversion.calibration.palettes import damped, palette_matrix, quieted
from coremill.conversion.calibration.sweep import Values, cut_into_layers
from coremill.errors import UnsupportedError
from coremill.formats.mil import Argument, Constant, Function, Operation
from coremill.formats.mil.program import needed
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.utils import progress
from coremill.utils.threads import in_parallel

Convs = dict[str, tuple[LazyTensor, Argument]]  # by op: its weight and its input
Sums = defaultdict[Any, Any]  # covariances, of an input or of a block of an op's rows


def _conv(x: Any, weight: Any, bias: Any = None, **_: Any) -> Any:
    """Compute a 1x1 convolution, the only kind that a decoder has."""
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
    """Runs MIL ops in torch, so that autograd can differentiate them."""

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
        """Run the ops, adding each result to `values`. Yield each op with its inputs and its result."""
        for operation in self._operations:
            inputs = {}
            for name, arguments in operation.inputs.items():
                given = [self._constants[a] if isinstance(a, Constant) else values[a.name] for a in arguments]
                inputs[name] = given if name == "values" else given[0]
            result = values[operation.outputs[0].name] = _OPS[operation.type](**inputs)
            yield operation, inputs, result


@dataclass
class Gradients:
    """What the backward pass found for each weight: the error feedback between its rows, and its sensitivity."""

    outputs: dict[str, Callable[[], Sequence[RowFeedback]]] = field(default_factory=dict)  # by tensor name
    sensitivities: dict[LazyTensor, float] = field(default_factory=dict)


def _covariance(values: Any, rows: slice = slice(None)) -> Array:
    columns = values.detach()[0].flatten(1).numpy()
    columns = columns[rows] * quieted(columns)
    return np.asarray(columns @ columns.T)


def _loss_gradients(head: VocabularyHead, states: Sequence[Array]) -> list[Array]:
    """Return the loss's gradient for each normed hidden state, of shape (1, hidden_size, 1, T)."""
    weight = torch.from_numpy(head.project.weight.floats())

    def gradient(number: int) -> Array:
        x = torch.tensor(states[number], requires_grad=True)
        logits = x[0, :, 0].T @ weight.T
        logits = (logits / head.cap).tanh() * head.cap if head.cap else logits
        draws = torch.from_numpy(np.random.default_rng(number).random((len(logits), 1), np.float32))
        totals = logits.detach().softmax(1).cumsum(1)
        labels = torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]
        torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
        return np.asarray(x.grad.numpy())

    return list(in_parallel(gradient, range(len(states))))


def _row_feedback(fetch: Callable[[], Stored]) -> list[RowFeedback]:
    parts = list(fetch().values())
    return [RowFeedback(rows, f.astype(np.float32)) for rows, f in zip(parts[::2], parts[1::2], strict=True)]


class _BackwardPass:
    def __init__(self, graph: CalibrationGraph, compressor: Compressor) -> None:
        self._graph = graph
        self._compressor = compressor
        self.found = Gradients()

    def _blocks(self, tensor: LazyTensor) -> list[slice]:
        """Split a weight's rows into blocks no larger than the hidden size, which bounds the memory of G."""
        rows = tensor.shape[0]
        size = -(-rows // -(-rows // self._graph.result.type.static_shape[1]))
        return [slice(start, start + size) for start in range(0, rows, size)]

    def _keep(self, tensor: LazyTensor, inputs: Hessian, covariances: Sequence[Array]) -> None:
        squares = np.square(tensor.floats().reshape(tensor.shape[0], -1))
        stored = Stored()
        # The cost of rounding is weighted by each side's Cholesky pivots, and by the weights' mean square.
        column_cost = squares.mean(axis=0)[inputs.order] @ inputs.importance
        row_cost = 0.0
        for block, covariance in zip(self._blocks(tensor), covariances, strict=True):
            outputs = Hessian.of(damped(covariance, tensor, "outputs"))
            rows = block.start + outputs.order
            row_cost += squares.mean(axis=1)[rows] @ outputs.importance
            stored |= {f"rows {block}": rows, f"feedback {block}": outputs.feedback.astype(np.float16)}
        self.found.sensitivities[tensor] = float(row_cost * column_cost / (squares.mean() or 1))
        fetch = self._compressor.spill.store(f"feedback {tensor.name}", stored)
        self.found.outputs[tensor.name] = partial(_row_feedback, fetch)

    def _sample(
        self, layer: Function, ops: TorchOps, convs: Convs, known: Values, later: Values, sums: Sums
    ) -> None:
        given = self._graph.inputs[0]
        leaves = {
            v.name: torch.tensor(known[v.name], requires_grad=v.name not in given) for v in layer.inputs
        }
        values = dict(leaves)
        products = {}
        inputs = {}
        for operation, arguments, result in ops.run(values):
            if operation.name in convs:
                products[operation.name] = result.requires_grad_()
                inputs[convs[operation.name][1]] = arguments["x"]
                result.retain_grad()
        ends = [v.name for v in layer.outputs if v.name in later and values[v.name].requires_grad]
        torch.autograd.backward([values[n] for n in ends], [torch.from_numpy(later.pop(n)) for n in ends])
        for name, leaf in leaves.items():
            if leaf.grad is not None:
                later[name] = later.get(name, 0) + leaf.grad.numpy()
        for x, activations in inputs.items():
            sums[x] += _covariance(activations)
        for name, product in products.items():
            for block in self._blocks(convs[name][0]):
                sums[name, block.start] += _covariance(product.grad, block)

    def through(
        self, layer: Function, saved: Sequence[Callable[[], Stored]], gradients: Sequence[Values]
    ) -> None:
        """Replace each sample's gradients of the layer's outputs with those of its inputs."""
        ops, convs = TorchOps(layer.operations), Convs()
        for operation in layer.operations:
            weight = operation.inputs["weight"][0] if operation.type == "conv" else None
            matrix = palette_matrix(self._graph, weight, self._compressor)
            if matrix and matrix[1] is Part.BODY:
                convs[operation.name] = matrix[0], operation.inputs["x"][0]

        def half(first: int) -> Sums:
            sums = Sums(float)
            for number in range(first, len(saved), 2):
                known = self._graph.inputs[number] | saved[number]()
                self._sample(layer, ops, convs, known, gradients[number], sums)
            return sums

        sums, others = in_parallel(half, range(2))
        for key, more in others.items():
            sums[key] += more
        hessians = {}
        for name, (tensor, x) in convs.items():
            if x not in hessians:
                hessians[x] = Hessian.of(damped(sums.pop(x), tensor, "inputs"))
            self._keep(tensor, hessians[x], [sums.pop((name, block.start)) for block in self._blocks(tensor)])


@contextmanager
def _one_thread() -> Iterator[None]:
    """Limit torch to one thread. Ours take a sample each, and its own would spin against them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@_one_thread()
def measure_gradients(graph: CalibrationGraph, head: VocabularyHead, compressor: Compressor) -> Gradients:
    """Run the forward and backward passes. Each layer's inputs wait on disk, so memory holds one layer."""
    function = replace(graph.function, operations=needed(graph.function.operations, [graph.result]))
    layers = cut_into_layers(function, [graph.result])
    samples = graph.fresh_inputs()
    saved: list[list[Callable[[], Stored]]] = []
    for layer in progress.track("Running forwards", layers):
        names = [variable.name for variable in layer.function.inputs if variable not in graph.function.inputs]
        parts = ({name: values[name] for name in names} for values in samples)
        saved.append(
            [compressor.spill.store(f"input {len(saved)} {n}", each) for n, each in enumerate(parts)]
        )
        layer.advance(samples)
    result = graph.result.name
    gradients = [{result: each} for each in _loss_gradients(head, [values[result] for values in samples])]
    backward = _BackwardPass(graph, compressor)
    for layer, inputs in progress.track("Running backwards", list(zip(layers, saved, strict=True))[::-1]):
        backward.through(layer.function, inputs, gradients)
    return backward.found

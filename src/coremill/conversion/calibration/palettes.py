"""Fit each palette to the inputs that it will really get: those of the layers already rounded.

The exact model runs beside the rounded one, on some of the samples. Before a weight is rounded, it is corrected by
least squares for the drift between the two, so that later weights make up for earlier ones.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from coremill.builder.compress.compressor import Compressor
from coremill.builder.compress.forms import Stored
from coremill.builder.compress.gptq import Hessian, RowFeedback, damping
from coremill.builder.layers.rotation import RotatedWeight
from coremill.conversion.calibration.graphs import CalibrationGraph
from coremill.conversion.calibration.sweep import GraphSlice, Values, cut
from coremill.formats.mil import Argument
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.utils import progress
from coremill.utils.threads import in_parallel

_LOUDEST_TOKEN = 30  # times the median token's norm
_LARGEST_DRIFT = 5  # likewise
_TOKENS_AT_ONCE = 2048
_EXACT_EVERY = 3  # pairs of samples
_FEWEST_EXACT = 16  # samples

OutputFeedback = Mapping[str, Callable[[], Sequence[RowFeedback]]]  # by tensor name


def palette_matrix(
    graph: CalibrationGraph, weight: Argument | None, compressor: Compressor
) -> tuple[LazyTensor, Part] | None:
    """Return a conv's weight and its part, if it is a projection that gets palettized."""
    matrix = graph.store.origins.get(weight) if weight else None
    is_projection = matrix and matrix[0].shape[2:] == (1, 1) and matrix[1] is not Part.FINE
    return matrix if matrix and is_projection and compressor.palette_for(*matrix) else None


def quieted(columns: Array, most: float = _LOUDEST_TOKEN) -> Array:
    """Return a factor for each token that caps its norm at `most` times the median.

    A first token's values can be a thousand times the others', and must not drown them.
    """
    norms = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    return np.asarray(np.minimum(1, most * np.median(norms) / np.maximum(norms, 1e-30)), np.float32)


def damped(covariance: Array, tensor: LazyTensor, side: str) -> Array:
    """Add GPTQ's damping to a covariance. A rotated side is damped unrotated, where outliers stay apart."""
    if isinstance(tensor, RotatedWeight) and tensor.side == side and len(covariance) in tensor.shape:
        own = tensor.rotation.inverse.around(covariance)
        return np.asarray(covariance + tensor.rotation.around(np.diag(damping(np.diag(own)))))
    return np.asarray(covariance + np.diag(damping(np.diag(covariance))))


def _columns(stream: Mapping[int, Values], samples: Sequence[int], name: str) -> Array:
    """Join some samples' values of `name` into one matrix of [channels, tokens]."""
    values = (stream[number][name] for number in samples)
    return np.hstack([each.swapaxes(0, 1).reshape(each.shape[1], -1) for each in values])


def _summed(product: Callable[[Sequence[int]], Array], samples: Sequence[int], tokens: int) -> Array:
    """Sum `product` over batches of the samples, each of which has `tokens` tokens."""
    count = max(1, _TOKENS_AT_ONCE // tokens)
    parts = (product(samples[start : start + count]) for start in range(0, len(samples), count))
    return reduce(lambda total, more: np.add(total, more, out=total), parts)


def exact_samples(count: int) -> list[int]:
    """Return the samples on which the exact model runs too: pairs of an even and an odd one, evenly spread."""
    every = max(1, min(_EXACT_EVERY, count // _FEWEST_EXACT))
    return [number for number in range(count) if number // 2 % every == 0]


class _Streams:
    """The live values of every sample in the rounded model, and of some in the exact model."""

    def __init__(self, graph: CalibrationGraph) -> None:
        self._given = {variable.name for variable in graph.function.inputs}
        self.rounded = dict(enumerate(graph.fresh_inputs()))
        self.exact = {number: dict(self.rounded[number]) for number in exact_samples(len(self.rounded))}

    def _each(self) -> Iterator[tuple[str, Values]]:
        for kind, stream in (("rounded", self.rounded), ("exact", self.exact)):
            yield from ((f"{kind} {number}", values) for number, values in stream.items())

    def saved(self) -> Stored:
        """Return the values that were computed so far."""
        return {
            f"{sample}:{name}": value
            for sample, values in self._each()
            for name, value in values.items()
            if name not in self._given
        }

    def restore(self, saved: Stored) -> None:
        """Put back the values that `saved` gave."""
        samples = dict(self._each())
        for key, value in saved.items():
            sample, _, name = key.partition(":")
            samples[sample][name] = value

    def _covariance(self, x: str, samples: Sequence[int]) -> Array:
        inputs = _columns(self.rounded, samples, x)
        inputs *= quieted(inputs)
        return np.asarray(inputs @ inputs.T)

    def _drift(self, x: str, weights: Array | None, residual: str | None, samples: Sequence[int]) -> Array:
        inputs = _columns(self.rounded, samples, x)
        moved = _columns(self.exact, samples, x) - inputs
        if residual:
            moved = weights @ moved
            moved += _columns(self.exact, samples, residual) - _columns(self.rounded, samples, residual)
        shares = quieted(inputs)
        moved *= shares
        moved *= shares * quieted(moved, _LARGEST_DRIFT)
        return np.asarray(moved @ inputs.T)

    def hessian(self, x: str, tensor: LazyTensor) -> Hessian:
        """Return the Hessian of input `x`."""
        tokens, numbers = _columns(self.rounded, [0], x).shape[1], list(self.rounded)
        halves = filter(None, (numbers[::2], numbers[1::2]))
        sums = in_parallel(lambda half: _summed(partial(self._covariance, x), half, tokens), halves)
        return Hessian.of(damped(reduce(np.add, sums), tensor, "inputs"))

    def drifts(self, x: str, hessian: Hessian, weights: Array | None, residual: str | None) -> list[Array]:
        """Return, for each half of the samples, the drift's whitened covariance with input `x`.

        The drift is that of `x` itself, or with `residual` that of the sum to which `weights` add.
        """
        tokens, numbers = _columns(self.rounded, [0], x).shape[1], list(self.exact)
        weight = np.float32(len(self.rounded) / len(numbers))  # as the Hessian sums over all samples

        def drift(half: Sequence[int]) -> Array:
            return hessian.whitened(
                weight * _summed(partial(self._drift, x, weights, residual), half, tokens)
            )

        return list(in_parallel(drift, filter(None, (numbers[::2], numbers[1::2]))))


def _correction(hessian: Hessian, drifts: Sequence[Array]) -> Array | float:
    """Return the least-squares correction for drift, shrunk to the share on which both halves of the samples agree."""
    if len(drifts) < 2:
        return 0
    whole, gap = drifts[0] + drifts[1], drifts[0] - drifts[1]
    energy, noise = (float(np.einsum("ij,ij->", each, each, dtype=np.float64)) for each in (whole, gap))
    if energy <= noise:
        return 0
    whole *= np.float32(1 - noise / energy)
    return np.concatenate(list(in_parallel(hessian.solution, np.array_split(whole, 2))))


def calibrate_palettes(
    graph: CalibrationGraph, compressor: Compressor, outputs: OutputFeedback, name: str
) -> None:
    """Palettize each projection in order with GPTQ, on the outputs of those already rounded.

    After each layer its progress is spilled under `name`, and a later run goes on from there.
    """
    streams, pieces, done = _Streams(graph), cut(graph.function), 0
    if name in compressor.spill:
        saved = compressor.spill.fetch(name)
        done = int(saved.pop("done"))
        streams.restore(saved)
        del saved
    has_layers = any(piece.ends_layer for piece in pieces)
    # By input, of which only the latest is kept: q, k and v share one, and so do gate and up.
    hessians: dict[str, Hessian] = {}
    input_drifts: dict[str, list[Array]] = {}

    def fitted(piece: GraphSlice, tensor: LazyTensor, part: Part) -> GraphSlice:
        x = piece.input
        if x not in hessians:
            hessians.clear()
            input_drifts.clear()
            hessians[x] = streams.hessian(x, tensor)
        hessian = hessians[x]
        if part is Part.HEAD:
            compressor.head_hessian = hessian
            return piece
        weights = tensor.floats().reshape(tensor.shape[0], -1)
        if piece.residual:
            drifts = streams.drifts(x, hessian, weights, piece.residual)
        else:
            if x not in input_drifts:
                input_drifts[x] = streams.drifts(x, hessian, None, None)
            drifts = list(in_parallel(weights.__matmul__, input_drifts[x]))
        feedback = outputs[tensor.name]() if tensor.name in outputs else ()
        return piece.with_weight(
            compressor.calibrate(tensor, hessian, _correction(hessian, drifts), feedback)
        )

    for number, piece in enumerate(progress.track("Calibrating", pieces)):
        matrix = palette_matrix(graph, piece.weight, compressor)
        if number < done:
            if matrix and matrix[1] is not Part.HEAD:
                compressor.take_up(matrix[0])
            continue
        (fitted(piece, *matrix) if matrix else piece).advance(streams.rounded.values())
        piece.advance(streams.exact.values())
        if piece.ends_layer if has_layers else piece.residual:
            compressor.spill.store(name, streams.saved() | {"done": np.array(number + 1)})

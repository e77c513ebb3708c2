"""Fit each palette to the inputs that it will really get: those of the layers already rounded.

The exact model runs beside the rounded one. Before a weight is rounded, it is corrected by least squares for the
drift between the two, so that later weights make up for earlier ones.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from coremill.builder.compress.compressor import Compressor
from coremill.builder.compress.gptq import Hessian, RowFeedback, damping
from coremill.builder.layers.rotation import RotatedWeight
from coremill.conversion.calibration.graphs import CalibrationGraph
from coremill.conversion.calibration.sweep import GraphSlice, Values, cut
from coremill.formats.mil import Argument, Variable
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array, LazyTensor
from coremill.utils import progress
from coremill.utils.threads import in_parallel

_LOUDEST_TOKEN = 30  # times the median token's norm
_LARGEST_DRIFT = 5  # likewise
_TOKENS_AT_ONCE = 2048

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


def _columns(samples: Sequence[Values], name: str) -> Array:
    """Join the samples' values of `name` into one matrix of [channels, tokens]."""
    return np.hstack([values[name].swapaxes(0, 1).reshape(values[name].shape[1], -1) for values in samples])


@dataclass(frozen=True)
class _Streams:
    rounded: list[Values]
    exact: list[Values]

    def _sums(self, x: str, drift: Callable[[Array], Array], residual: str | None, half: int) -> list[Array]:
        rounded, exact = self.rounded[half::2], self.exact[half::2]
        count = max(1, _TOKENS_AT_ONCE // _columns(rounded[:1], x).shape[1])

        def sums(part: slice) -> list[Array]:
            inputs = _columns(rounded[part], x)
            moved = drift(_columns(exact[part], x) - inputs)
            shares = quieted(inputs)
            if residual:
                moved += _columns(exact[part], residual) - _columns(rounded[part], residual)
            inputs *= shares
            moved *= shares
            moved *= quieted(moved, _LARGEST_DRIFT)
            return [inputs @ inputs.T, moved @ inputs.T]

        parts = (sums(slice(start, start + count)) for start in range(0, len(rounded), count))
        return reduce(
            lambda total, more: [np.add(a, b, out=a) for a, b in zip(total, more, strict=True)], parts
        )

    def moments(
        self, x: str, tensor: LazyTensor, drift: Callable[[Array], Array], residual: str | None
    ) -> tuple[Hessian, list[Array]]:
        """Return the Hessian of input `x`, and for each half of the samples the drift's covariance with that input."""
        halves = range(min(2, len(self.rounded)))
        sums = in_parallel(lambda half: self._sums(x, drift, residual, half), halves)
        covariances, drifts = zip(*sums, strict=True)
        return Hessian.of(damped(reduce(np.add, covariances), tensor, "inputs")), list(drifts)


def _correction(hessian: Hessian, drifts: Sequence[Array]) -> Array | float:
    """Return the least-squares correction for drift, shrunk to the share on which both halves of the samples agree."""
    if len(drifts) < 2:
        return 0
    whole = hessian.solve(drifts[0] + drifts[1])
    first, second = (float(np.vdot(whole, drift)) for drift in drifts)
    noise = float(np.vdot(hessian.solve(drifts[0] - drifts[1]), drifts[0] - drifts[1]))
    return whole * np.float32(1 - noise / (first + second)) if first + second > noise else 0


def calibrate_palettes(graph: CalibrationGraph, compressor: Compressor, outputs: OutputFeedback) -> None:
    """Palettize each projection in order with GPTQ, on the outputs of those already rounded."""
    streams = _Streams(graph.fresh_inputs(), graph.fresh_inputs())
    latest: dict[str, tuple[Hessian, list[Array]]] = {}  # q, k and v read one input, and so do gate and up

    def fitted(piece: GraphSlice, tensor: LazyTensor, part: Part) -> GraphSlice:
        nonlocal latest
        x = piece.conv and piece.conv.inputs["x"][0]
        assert isinstance(x, Variable)
        weights = tensor.floats().reshape(tensor.shape[0], -1)
        if piece.residual:
            hessian, drifts = streams.moments(x.name, tensor, weights.__matmul__, piece.residual)
        else:
            if x.name not in latest:
                latest = {x.name: streams.moments(x.name, tensor, lambda moved: moved, None)}
            hessian, drifts = latest[x.name][0], [weights @ drift for drift in latest[x.name][1]]
        if part is Part.HEAD:
            compressor.head_hessian = hessian
            return piece
        feedback = outputs[tensor.name]() if tensor.name in outputs else ()
        correction = _correction(hessian, drifts)
        return piece.with_weight(compressor.calibrate(tensor, hessian, correction, feedback))

    for piece in progress.track("Calibrating", cut(graph.function)):
        matrix = palette_matrix(graph, piece.weight, compressor)
        (fitted(piece, *matrix) if matrix else piece).advance(streams.rounded)
        piece.advance(streams.exact)

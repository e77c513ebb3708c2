"""GPTQ for palettes: fit to the layer's outputs rather than to its weights.

Each rounding error is passed on to the columns that are still to be rounded. Scales on the
rows and the columns spend the tables' few entries where errors cost most. Given the Hessian of the outputs too,
errors are also passed on to later rows, as in YAQA.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coremill.builder.compress.palette import Palette, group_runs, representable
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array
from coremill.utils.threads import in_parallel

# A short sample overstates how correlated the inputs are, and misses those that are rarely active.
_OWN_DAMPING = 0.05  # of each input's energy
_COMMON_DAMPING = 0.3  # of the median input's energy
_BLOCK_COLUMNS = 64
_SOLVED_COLUMNS = 128
_COLUMN_SCALE_RANGE = (1 / 4, 4)  # the scale multiplies activations, which must stay within fp16
_ROW_BATCHES = 64  # rows that are rounded together pass nothing to each other
_TINY = 1e-30


def damping(energy: Array) -> Array:
    """Return what to add to a measured covariance's diagonal, which is `energy`."""
    energy = energy.astype(np.float64)
    typical = np.median(energy)
    return np.asarray(_OWN_DAMPING * energy + _COMMON_DAMPING * typical + 1e-6 * energy.max() + _TINY)


@dataclass(frozen=True)
class Hessian:
    """The factored Hessian of the output error, which is the inputs' covariance. Weights with one input share it."""

    order: Array  # the columns, most energetic first
    covariance: Array  # in that order, damped, and over its largest entry
    feedback: Array  # in that order: how much of column i's error later column j takes up
    importance: Array  # in that order: the cost of a unit error that remains

    @staticmethod
    def of(damped: Array) -> "Hessian":
        """Sort and factor a damped covariance."""
        order = np.argsort(-np.diag(damped), kind="stable")
        scale = float(np.diag(damped).max())
        # The covariance is U D Ut with U unit upper triangular: a Cholesky factor, taken in reverse order.
        backwards = damped[np.ix_(order[::-1], order[::-1])] / np.float64(scale)
        factor = np.linalg.cholesky(backwards)[::-1, ::-1]
        pivots = np.diag(factor)
        feedback = (factor / pivots).astype(np.float32)
        return Hessian(order, backwards[::-1, ::-1].astype(np.float32), feedback, scale * pivots**2)

    def _substituted(self, rows: Array, is_transposed: bool) -> Array:
        """Return `rows` times the inverse of `feedback` or of its transpose, a block of columns at a time."""
        solved, count = np.array(rows, np.float32), len(self.order)
        triangle = self.feedback.T if is_transposed else self.feedback
        starts = range(0, count, _SOLVED_COLUMNS)
        for start in reversed(starts) if is_transposed else starts:
            block = slice(start, start + _SOLVED_COLUMNS)
            known = slice(block.stop, count) if is_transposed else slice(0, start)
            rest = solved[:, block] - solved[:, known] @ triangle[known, block]
            solved[:, block] = rest @ np.linalg.inv(triangle[block, block])
        return solved

    def whitened(self, rows: Array) -> Array:
        """Return `rows` in the basis in which a dot product is the one under the covariance's inverse."""
        return self._substituted(rows[:, self.order], True) / np.sqrt(self.importance, dtype=np.float32)

    def solution(self, whitened: Array) -> Array:
        """Return rows times the covariance's inverse, given their `whitened` form."""
        solved = self._substituted(whitened / np.sqrt(self.importance, dtype=np.float32), False)
        return np.asarray(solved[:, np.argsort(self.order)])


@dataclass(frozen=True)
class RowFeedback:
    """A `Hessian`'s parts for some of a weight's rows, from the covariance of the loss's gradients."""

    rows: Array
    feedback: Array


def _scales(weights: Array, importance: Array, group: int, dtype: DataType) -> tuple[Array, Array]:
    squares = np.square(weights, dtype=np.float64) + _TINY
    # Theory for Gaussians gives a power of 1/4. That leaves heavy tails, and 1/8 measures better.
    spread = np.mean(squares / squares.mean(axis=1, keepdims=True), axis=0)
    columns = (spread / importance) ** 0.125
    columns = np.clip(columns / np.median(columns), *_COLUMN_SCALE_RANGE)
    rows = np.sqrt(np.mean(squares / columns**2, axis=1)).reshape(-1, group)
    rows = np.maximum(rows / rows.max(axis=1, keepdims=True), 1 / 16)
    rows /= rows.min(axis=1, keepdims=True)  # at least 1, so the product is never larger before its scale
    row_scales = representable(rows.reshape(-1), dtype, "row scales")
    return row_scales, representable(columns, dtype, "column scales")


def _round(weights: Array, steps: Array, tables: Array, hessian: Hessian) -> Array:
    from coremill.builder.compress.clustering import assign_with_feedback, revisit

    feedback = hessian.feedback
    codes, errors = np.empty(weights.shape, np.uint8), np.empty_like(weights)
    for start in range(0, weights.shape[1], _BLOCK_COLUMNS):
        block = slice(start, start + _BLOCK_COLUMNS)
        exact, step, within = (
            np.array(a, order="C") for a in (weights[:, block], steps[:, block], feedback[block, block])
        )
        target = exact + errors[:, :start] @ feedback[:start, block]
        block_codes, block_errors = np.empty(exact.shape, np.uint8), np.empty_like(exact)
        assign_with_feedback(exact, target, step, tables, within, block_codes, block_errors)
        codes[:, block], errors[:, block] = block_codes, block_errors
    revisit(steps, tables, hessian.covariance, errors @ hessian.covariance, codes)
    return codes


def _round_both_ways(weights: Array, steps: Array, tables: Array, hessian: Hessian, feedback: Array) -> Array:
    """Round with error feedback along both columns and rows. Each row has a table, and `feedback` is [rows, rows]."""
    codes, errors = np.empty(weights.shape, np.uint8), np.empty_like(weights)
    size = max(4, len(weights) // _ROW_BATCHES)
    for start in range(0, len(weights), size):
        batch = slice(start, start + size)
        shares = np.linalg.solve(feedback[batch, batch].T, feedback[:start, batch].T)
        codes[batch] = _round(weights[batch] + shares @ errors[:start], steps[batch], tables[batch], hessian)
        errors[batch] = weights[batch] - np.take_along_axis(tables[batch], codes[batch], 1) * steps[batch]
    return codes


def fit_gptq(
    weights: Array,
    hessian: Hessian,
    bits: int,
    group: int,
    dtype: DataType,
    name: str,
    outputs: Sequence[RowFeedback] = (),
) -> Palette:
    """Palettize float32 [rows, columns] with GPTQ. `outputs`, if there are any, cover all the rows."""
    from coremill.builder.compress.clustering import fit_tables

    order = hessian.order
    importance = hessian.importance / hessian.importance.mean()
    row_scales, column_scales = _scales(weights[:, order], importance, group, dtype)
    column_costs = importance * column_scales**2
    codes = np.empty(weights.shape, np.uint8)
    tables = np.empty((len(weights) // group, 1 << bits), np.float32)

    def fit(run: slice) -> None:
        rows = slice(run.start * group, run.stop * group)
        wanted = np.take(weights[rows], order, axis=1)
        steps = row_scales[rows, None] * column_scales
        row_costs = np.square(row_scales[rows], dtype=np.float64).reshape(-1, group)
        fit_tables((wanted / steps).reshape(*row_costs.shape, -1), row_costs, column_costs, tables[run])
        tables[run] = representable(tables[run], dtype, name)
        if not outputs:
            codes[rows, order] = _round(wanted, steps, tables[run], hessian)

    def round_rows(block: RowFeedback) -> None:
        places = np.ix_(block.rows, order)
        steps = row_scales[block.rows, None] * column_scales
        row_tables = tables[block.rows // group]
        codes[places] = _round_both_ways(weights[places], steps, row_tables, hessian, block.feedback)

    list(in_parallel(fit, group_runs(len(tables), group * min(weights.shape[1], 2048))))
    list(in_parallel(round_rows, outputs))
    return Palette(codes, tables, row_scales, column_scales[np.argsort(order)])

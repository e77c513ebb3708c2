"""One-dimensional k-means, solved on a histogram instead of iterated from a guess.

Charging a price for each cluster turns the choice of k runs of bins into one pass of dynamic
programming. A few passes find the price that gives k runs, and Lloyd's steps on the finer histogram
then settle the borders.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache

from coremill.formats.tensors import Array

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_LLOYD_STEPS = 8
_PRICE_TRIES = 40
_REVISITS = 3


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """numba's disk cache, made optional: one that is damaged or cannot be written must not stop a conversion."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # unpickling raises many kinds
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(Exception):
            super().save_overload(*arguments)


def _compiled(function: Kernel) -> Kernel:
    """Compile `function` with numba at its first call, and cache it on disk for later processes."""
    kernel: Any = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # there is no folder that it may write to
        kernel._cache = _OptionalCache(function)
    return cast(Kernel, kernel)


@_compiled
def _partition(mass: Array, moment: Array, edges: Array, price: float, cuts: Array) -> int:
    """Find the cheapest runs between `edges`, which index the prefix sums. Fill `cuts`, and return the run count."""
    count = len(edges)
    masses, moments = mass[edges], moment[edges]
    cost, previous = np.zeros(count), np.zeros(count, np.int64)
    for end in range(1, count):
        best, best_start = np.inf, 0
        for start in range(previous[end - 1], end):  # the best start never moves left
            total = moments[end] - moments[start]
            candidate = cost[start] - total * total / (masses[end] - masses[start])
            if candidate < best:
                best, best_start = candidate, start
        cost[end], previous[end] = best + price, best_start
    runs, end = 0, count - 1
    while end:
        runs, end = runs + 1, previous[end]
    end = count - 1
    for run in range(runs, -1, -1):
        cuts[run], end = edges[end], previous[end]
    return runs


@_compiled
def _coarse_edges(bins: Array, most: int) -> Array:
    """Return the edges of at most `most` merged bins. Bins merge by position, so a far outlier keeps its own."""
    edges = np.empty(len(bins) + 1, np.int64)
    shift = 0
    while True:
        count = 0
        for index in range(len(bins)):
            if index == 0 or bins[index] >> shift != bins[index - 1] >> shift:
                edges[count] = index
                count += 1
        if count <= most:
            edges[count] = len(bins)
            return edges[: count + 1]
        shift += 1


@_compiled
def _centres(mass: Array, moment: Array, bins: Array, price: float, centres: Array) -> float:
    """Fill `centres` in rising order, repeating the last if fewer will do. Return the price that was used."""
    wanted, count = len(centres), len(bins)
    cuts, runs = np.arange(count + 1), count
    if count > wanted:
        edges, trial = _coarse_edges(bins, max(160, 8 * wanted)), np.empty(count + 1, np.int64)
        cuts[1], runs = count, 1
        too_low, too_high = 0.0, np.inf
        for _ in range(_PRICE_TRIES):
            found = _partition(mass, moment, edges, price, trial)
            if runs < found <= wanted:
                cuts[: found + 1], runs = trial[: found + 1], found
            if wanted - wanted // 128 <= found <= wanted:
                break
            too_low, too_high = (price, too_high) if found > wanted else (too_low, price)
            price *= (found / wanted) ** 3  # the error falls with the square of the count
            if not too_low < price < too_high:
                price = np.sqrt(too_low * too_high)
    for _ in range(_LLOYD_STEPS):
        for run in range(runs):
            first, last = cuts[run], cuts[run + 1]
            centres[run] = (moment[last] - moment[first]) / (mass[last] - mass[first])
        for run in range(1, runs):
            border, cut = (centres[run - 1] + centres[run]) / 2, cuts[run]
            while cut + 1 < cuts[run + 1] and moment[cut + 1] - moment[cut] < border * (
                mass[cut + 1] - mass[cut]
            ):
                cut += 1
            while cut - 1 > cuts[run - 1] and moment[cut] - moment[cut - 1] > border * (
                mass[cut] - mass[cut - 1]
            ):
                cut -= 1
            cuts[run] = cut
    centres[runs:] = centres[runs - 1]
    return price


@_compiled
def fit_tables(values: Array, row_weights: Array, column_weights: Array, tables: Array) -> None:
    """Fill `tables` [groups, entries] for `values` [groups, rows, columns], by weighted squared error."""
    groups, rows, columns = values.shape
    entries = tables.shape[1]
    size = max(2048, 64 * entries)
    histogram = np.zeros((size, 2))
    mass, moment, bins = np.zeros(size + 1), np.zeros(size + 1), np.empty(size, np.int64)
    relative_price = 4.0 / entries**3  # near the answer for a Gaussian, then carried from group to group
    for group in range(groups):
        low = high = values[group, 0, 0]
        for row in range(rows):
            for column in range(columns):
                low, high = min(low, values[group, row, column]), max(high, values[group, row, column])
        if low == high:
            tables[group] = low
            continue
        density, energy = (size - 1) / (np.float64(high) - low), 0.0
        for row in range(rows):
            for column in range(columns):
                value = np.float64(values[group, row, column])
                weight, place = row_weights[group, row] * column_weights[column], int((value - low) * density)
                histogram[place, 0] += weight
                histogram[place, 1] += weight * value
        count = 0
        for place in range(size):
            if mass[count] + histogram[place, 0] > mass[count]:
                mass[count + 1] = mass[count] + histogram[place, 0]
                moment[count + 1] = moment[count] + histogram[place, 1]
                energy += histogram[place, 1] ** 2 / histogram[place, 0]
                bins[count] = place
                count += 1
        histogram[:] = 0
        relative_price = _centres(mass, moment, bins[:count], relative_price * energy, tables[group]) / energy


@_compiled
def _nearest(table: Array, value: float) -> int:
    """Return the index of the entry nearest to `value`. `table` is sorted, and its length is a power of two."""
    index, step = 0, len(table) >> 1
    while step:
        index += step * (table[index + step - 1] + table[index + step] < value + value)
        step >>= 1
    return index


@_compiled
def assign(values: Array, tables: Array, codes: Array) -> float:
    """Fill `codes` with each value's nearest entry, and return the summed squared error."""
    error, entries = 0.0, tables.shape[1]
    # A search for each value would mispredict its branches, so a fine grid gives the place to start from.
    starts, borders = np.empty(32 * entries, np.uint8), np.full(entries, np.inf, np.float32)
    for group in range(values.shape[0]):
        table = tables[group]
        borders[:-1] = (table[:-1] + table[1:]) / 2
        low, step, code = table[0], max((table[-1] - table[0]) / len(starts), 1e-30), 0
        for cell in range(len(starts)):
            while borders[code] < low + cell * step:
                code += 1
            starts[cell] = code
        density, last = np.float32(1 / step), np.float32(len(starts) - 1)
        for row in range(values.shape[1]):
            for column in range(values.shape[2]):
                value = values[group, row, column]
                code = starts[np.uint32(min(max((value - low) * density, np.float32(0)), last))]
                while borders[code] < value:
                    code += 1
                codes[group, row, column] = code
                error += (value - table[code]) ** 2
    return error


@_compiled
def assign_with_feedback(
    weights: Array, targets: Array, steps: Array, tables: Array, feedback: Array, codes: Array, errors: Array
) -> None:
    """Round [rows, n] a column at a time, adding each error to the later `targets` through `feedback` [n, n].

    A code stands for its table entry times `steps`.
    """
    rows, columns = weights.shape
    for row in range(rows):
        table, target = tables[row * len(tables) // rows], targets[row]
        for column in range(columns):
            code = _nearest(table, target[column] / steps[row, column])
            error = weights[row, column] - table[code] * steps[row, column]
            codes[row, column], errors[row, column] = code, error
            later, shares = target[column + 1 :], feedback[column, column + 1 :]
            for index in range(len(later)):
                later[index] += error * shares[index]


@_compiled
def revisit(steps: Array, tables: Array, covariance: Array, slopes: Array, codes: Array) -> None:
    """Change any one code that lowers the output error, given all the others.

    `slopes` is the weights' errors times `covariance`, and is kept so.
    """
    rows, columns = codes.shape
    for row in range(rows):
        table, slope = tables[row * len(tables) // rows], slopes[row]
        for _ in range(_REVISITS):
            for column in range(columns):
                step, old = steps[row, column], codes[row, column]
                new = _nearest(table, table[old] + slope[column] / (covariance[column, column] * step))
                if new != old:
                    change, coupling = (table[new] - table[old]) * step, covariance[column]
                    codes[row, column] = new
                    for index in range(columns):
                        slope[index] -= change * coupling[index]

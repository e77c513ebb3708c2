"""A program's weights, by shape and by the form that they are stored in."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from coremill.formats.mil import Constant, Operation
from coremill.formats.mil.views import FunctionView, PackageView, argument, shape_of
from coremill.formats.tensors import Shape


@dataclass(frozen=True)
class WeightGroup:
    """Matrices that are alike. `bytes` is for all of them, with their palettes and the scales inside their ops."""

    shape: Shape
    form: str
    count: int
    bytes: int

    @property
    def values(self) -> int:
        return self.count * math.prod(self.shape)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / self.values


def _steps(view: FunctionView, last: Operation) -> list[Operation]:
    """The ops that decompress one weight, ending in `last`."""
    earlier = filter(None, map(view.producer, last.arguments()))
    return [
        *(step for each in earlier if each.type.startswith("constexpr_") for step in _steps(view, each)),
        last,
    ]


def _form(step: Operation, largest: Constant) -> str:
    if "lut" in step.type:
        entries = math.prod(shape_of(argument(step, "lut"))[-2:][:1])
        return f"{entries.bit_length() - 1}-bit palette"
    return "sparse" if "sparse" in step.type else largest.type.dtype.text


def _matrices(view: FunctionView) -> Iterator[tuple[Shape, str, set[Constant]]]:
    def decompresses(operation: Operation) -> bool:
        return operation.type.startswith("constexpr_")

    for operation in filter(decompresses, view.operations):
        if operation.outputs and not any(map(decompresses, view.users(operation.outputs[-1]))):
            steps = _steps(view, operation)
            if parts := {part for step in steps for part in step.arguments() if isinstance(part, Constant)}:
                largest = max(parts, key=lambda part: part.type.size)
                yield shape_of(operation.outputs[-1]), _form(steps[0], largest), parts
    for constant in view.constants:
        if constant.type.dtype.is_float and not any(map(decompresses, view.users(constant))):
            yield shape_of(constant), constant.type.dtype.text, {constant}


def weight_groups(packages: Iterable[PackageView]) -> list[WeightGroup]:
    """The largest first. A weight that functions share counts once, and gains and biases do not count."""
    counts: Counter[tuple[Shape, str]] = Counter()
    sizes: Counter[tuple[Shape, str]] = Counter()
    seen: set[Constant] = set()
    for view in (view for package in packages for view in package.functions):
        for shape, form, parts in _matrices(view):
            axes = tuple(size for size in shape if size != 1)
            if len(axes) > 1 and all(axes) and not parts <= seen:
                counts[axes, form] += 1
                sizes[axes, form] += sum(part.type.byte_count for part in parts - seen)
                seen |= parts
    return [WeightGroup(*key, counts[key], size) for key, size in sizes.most_common()]


def mean_bits(groups: list[WeightGroup]) -> float | None:
    return (
        8 * sum(group.bytes for group in groups) / sum(group.values for group in groups) if groups else None
    )

"""What `inspect` shows."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from coremill.checks.inspection.compute_plan import Placement, read_placement
from coremill.checks.inspection.ladder import LadderStep, ladder_steps
from coremill.errors import warn
from coremill.formats.manifest import FunctionEntry, Manifest, roles
from coremill.formats.manifest.schema import Loss
from coremill.formats.mil import Constant, DataType, Operation, Variable
from coremill.formats.mil.views import FunctionView, PackageView, argument, layers_in, shape_of
from coremill.formats.opening import OpenedModel, open_model
from coremill.formats.tensors import Shape
from coremill.runtime.rewinding import Rewinding
from coremill.utils.files import PathLike, size_on_disk


@dataclass(frozen=True)
class WeightGroup:
    """Matrices that are alike. `bytes` is for all of them, with their palettes and the scales inside their ops."""

    shape: Shape
    form: str
    count: int
    bytes: int

    @property
    def values(self) -> int:
        """The number of weights in all the matrices."""
        return self.count * math.prod(self.shape)

    @property
    def bits_per_weight(self) -> float:
        """The mean stored size of one weight."""
        return 8 * self.bytes / self.values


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
            steps = view.decompression(operation)
            if parts := {part for step in steps for part in step.arguments() if isinstance(part, Constant)}:
                largest = max(parts, key=lambda part: part.type.size)
                yield shape_of(operation.outputs[-1]), _form(steps[0], largest), parts
    for constant in view.constants:
        if constant.type.dtype.is_float and not any(map(decompresses, view.users(constant))):
            yield shape_of(constant), constant.type.dtype.text, {constant}


def weight_groups(packages: Iterable[PackageView]) -> list[WeightGroup]:
    """Group the matrices by shape and form, largest first. A shared weight counts once, and vectors do not count."""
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
    """Return the mean bits per weight over all groups, or None if there are none."""
    if not groups:
        return None
    return 8 * sum(group.bytes for group in groups) / sum(group.values for group in groups)


@dataclass(frozen=True)
class PortInfo:
    """An input, output or state of a function."""

    name: str
    type: str
    shape: tuple[int | None, ...] | None
    shapes: str | None  # those that a flexible input takes
    role: str | None


@dataclass(frozen=True)
class FunctionInfo:
    """A function's interface, layers and op counts."""

    name: str
    target: str  # the oldest systems that load it
    layers: list[int]
    inputs: list[PortInfo]
    outputs: list[PortInfo]
    states: list[PortInfo]
    op_counts: dict[str, int]
    placement: Placement | None


@dataclass(frozen=True)
class PackageInfo:
    """A package's sizes and functions."""

    path: str
    file_bytes: int
    weight_bytes: int
    bits_per_weight: float | None
    default_function: str
    functions: list[FunctionInfo]


@dataclass(frozen=True)
class BundleInfo:
    """The main facts of a bundle's manifest."""

    layout: str
    model: str
    architecture: str
    precision: str
    context: int
    vocabulary: int
    step: int | None  # the tokens that one decode step can check; None if it decodes nothing
    why_no_proposals: str | None  # what keeps it from speculative decoding


@dataclass(frozen=True)
class MemoryInfo:
    """Memory use in bytes, worked out from shapes. Core ML's own working memory is not known."""

    weights: int
    weights_unshared: int  # if each function holds its own copy (Q10)
    cache: int  # states, and the arrays that the host keeps between steps
    host_tables: int


@dataclass(frozen=True)
class Description:
    """Everything that `inspect` shows. `bundle` is None for a single model."""

    path: str
    bundle: BundleInfo | None
    packages: list[PackageInfo]
    tables: dict[str, int]  # the bytes of each of the host's files
    weights: list[WeightGroup]
    bits_per_weight: float | None
    memory: MemoryInfo
    steps: list[LadderStep]
    loss: Loss | None  # as `convert` measured it


def _function(view: FunctionView, entry: FunctionEntry | None, placement: Placement | None) -> FunctionInfo:
    function = view.function
    ports = (*entry.inputs, *entry.outputs) if entry else ()
    meanings = {port.name: roles.describe(port.role) for port in ports}

    def described(port: Variable) -> PortInfo:
        shapes = str(function.flexible[port.name]) if port.name in function.flexible else None
        return PortInfo(port.name, port.type.dtype.text, port.type.shape, shapes, meanings.get(port.name))

    return FunctionInfo(
        function.name,
        function.opset.label,
        layers_in(function),
        list(map(described, function.inputs)),
        list(map(described, function.outputs)),
        list(map(described, function.states)),
        dict(Counter(operation.type for operation in view.operations).most_common()),
        placement,
    )


def _package(model: OpenedModel, path: str, package: PackageView, compute_units: str | None) -> PackageInfo:
    listed = model.manifest.packages if model.manifest else ()
    entries = {function.name: function for each in listed if each.path == path for function in each.functions}
    placements = read_placement(model.folder / path, compute_units) if compute_units else {}
    return PackageInfo(
        path,
        size_on_disk(model.folder / path),
        package.weight_bytes,
        mean_bits(weight_groups([package])),
        model.programs[path].default_function,
        [
            _function(v, entries.get(v.function.name), placements.get(v.function.name))
            for v in package.functions
        ],
    )


def _cache_bytes(views: list[FunctionView], manifest: Manifest | None) -> int:
    """Return the bytes of all caches. A state that functions share counts once, at the longest context."""
    plans = manifest.plans.values() if manifest else ()
    shorter = {call.function for plan in plans if plan.phase for call in plan.calls[:1]}
    views = [view for view in views if view.function.name not in shorter]
    states = {(s.name, s.type) for view in views for s in view.function.states if s.type.is_static}
    kept = {
        port.role.key: math.prod(port.shape) * DataType(port.type).bits // 8
        for package in (manifest.packages if manifest else ())
        for function in package.functions
        for port in function.inputs
        if isinstance(port.role, roles.Memory) and function.name not in shorter
    }
    return sum(type.byte_count for _, type in states) + sum(kept.values())


def _memory(packages: Mapping[str, PackageView], manifest: Manifest | None, host_tables: int) -> MemoryInfo:
    views = [view for package in packages.values() for view in package.functions]
    return MemoryInfo(
        sum(package.weight_bytes for package in packages.values()),
        sum(constant.type.byte_count for view in views for constant in view.constants),
        _cache_bytes(views, manifest),
        host_tables,
    )


def _bundle(manifest: Manifest) -> BundleInfo:
    source = manifest.source
    rewinding = Rewinding.of(manifest) if "decode" in manifest.plans else None
    return BundleInfo(
        manifest.layout,
        source.model,
        source.architecture,
        manifest.precision,
        manifest.context,
        manifest.vocabulary,
        rewinding.step if rewinding else None,
        rewinding.why_no_proposals if rewinding else None,
    )


def describe(path: PathLike, compute_units: str | None = None) -> Description:
    """Describe a bundle or a model. With `compute_units`, also ask Core ML where it would run each op."""
    model = open_model(path)
    manifest = model.manifest
    packages = {name: PackageView(each) for name, each in model.programs.items()}
    files = manifest.table_files if manifest else []
    tables = {file: size_on_disk(model.folder / file) for file in files}
    weights = weight_groups(packages.values())
    if absent := model.absent_files:
        warn(
            f"Only a Git LFS pointer stands for {', '.join(absent)}, so sizes on disk leave the weights out."
        )
    return Description(
        os.fspath(path),
        _bundle(manifest) if manifest else None,
        [_package(model, name, package, compute_units) for name, package in packages.items()],
        tables,
        weights,
        mean_bits(weights),
        _memory(packages, manifest, sum(tables.values())),
        ladder_steps(manifest, model.programs) if manifest else [],
        manifest.loss if manifest else None,
    )

"""Compressed weights, and how functions share them."""

import math
from collections.abc import Iterator

from coremill.checks.linting import rule as at
from coremill.checks.linting.rule import Evidence, Hits, PackageHits, each_function, rule
from coremill.formats.mil import Constant, DataType, Immediate, Mapped, Operation
from coremill.formats.mil.views import FunctionView, PackageView, argument, setting, shape_of
from coremill.utils.units import format_bytes

_PALETTE = "constexpr_lut_to_dense"
_BLOCKWISE = "constexpr_blockwise_shift_scale"
_SAMPLE_BYTES = 256
_LARGE_BYTES = 1 << 16
_FORGE_NOTES = at.FORGE + "QUANTIZATION_NOTES.md"
_BENCHMARK = at.GUIDE + "opt-opt1_3.md"
_OPERATING_POINT = at.COREML_LLM + "QWEN3VL_2B_INT6_OPERATING_POINT.md"


def _output_axis(view: FunctionView, weight: Operation) -> int | None:
    """Return the axis of a projection's weight that holds its output rows, or None for any other weight."""
    result = weight.outputs[0]
    for user in view.users(result):
        if user.type in ("conv", "linear", "conv_transpose") and argument(user, "weight") is result:
            return int(user.type == "conv_transpose")
        if user.type == "matmul" and argument(user, "y") is result:
            return len(shape_of(result)) - 1 - int(setting(user, "transpose_y", 0))
        if user.type == _BLOCKWISE and argument(user, "data") is result:
            return _output_axis(view, user)
    return None


def _groupings(view: FunctionView, op_type: str) -> Iterator[tuple[Operation, int, int]]:
    """Yield each weight of this op type, with its group counts along the output rows and along the other axes."""
    for operation in view.of_type(op_type):
        groups = shape_of(argument(operation, "lut"))[:-2] or shape_of(argument(operation, "scale"))
        if (axis := _output_axis(view, operation)) is not None and 0 <= axis < len(groups):
            yield operation, groups[axis], math.prod(groups[:axis] + groups[axis + 1 :])


def _is_on_palette(view: FunctionView, scaling: Operation) -> bool:
    return view.producer(argument(scaling, "data"), _PALETTE) is not None


@rule(
    "Q1",
    "info",
    "A palette of 3 or 6 bits",
    effect="On an M6 and an M5 Max it took the time of 4 or 8 bits. On iPhones and the M4, 6 bits were faster than 8.",
    cure="None is needed, unless speed on those Macs matters more than size: then the next width up loses less.",
    evidence=[Evidence.SEVERAL],
    sources=[_FORGE_NOTES, _OPERATING_POINT],
)
@each_function
def odd_palettes(view: FunctionView) -> Hits:
    """Find a palette of 3 or 6 bits."""
    for operation in view.of_type(_PALETTE):
        table = shape_of(argument(operation, "lut"))
        if (entries := math.prod(table[-2:][:1])) in (8, 64):
            yield operation, f"has {entries.bit_length() - 1} bits"


@rule(
    "Q2",
    "warning",
    "Palettes for groups of fewer than 4 rows",
    effect="On an iPhone 15 Pro, groups of 2 rows took twice the time of groups of 8, and single rows four times.",
    cure="Convert with `group=8` or more.",
    evidence=[Evidence.APPLE],
    sources=[_BENCHMARK],
)
@each_function
def small_groups(view: FunctionView) -> Hits:
    """Find palettes for groups of fewer than 4 rows."""
    for operation, groups, _ in _groupings(view, _PALETTE):
        rows = shape_of(operation.outputs[0])[_output_axis(view, operation) or 0]
        if groups > 1 and rows // groups < 4:
            yield operation, f"has {groups} palettes for {rows} rows"


@rule(
    "Q3",
    "error",
    "Palettes, or their scales, grouped along input channels",
    effect="The model fails to load with error -14, or runs on the CPU.",
    cure="Group along output rows only.",
    evidence=[Evidence.SEVERAL],
    sources=[at.COREML_LLM + "DECODE_STATE_LAYOUTS.md", _FORGE_NOTES],
)
@each_function
def input_groups(view: FunctionView) -> Hits:
    """Find palettes, or their scales, grouped along input channels."""
    for operation, _, groups in (*_groupings(view, _PALETTE), *_groupings(view, _BLOCKWISE)):
        if groups > 1 and (operation.type == _PALETTE or _is_on_palette(view, operation)):
            yield operation, f"has {groups} groups along its input channels"


@rule(
    "Q4",
    "warning",
    "Integers with a scale for each block",
    effect="This format is for the GPU, and the projection leaves the Neural Engine.",
    cure="Convert with `lut`, or with `int8=True` for a scale on each row.",
    evidence=[Evidence.APPLE, Evidence.ONE],
    sources=[_BENCHMARK, at.EXECUTORCH_LLAMA + "export_static_llm_coreml.py"],
)
@each_function
def blockwise_integers(view: FunctionView) -> Hits:
    """Find integers with a scale for each block."""
    for operation, _, blocks in _groupings(view, _BLOCKWISE):
        if blocks > 1 and not _is_on_palette(view, operation):
            yield operation, f"has {blocks} blocks in each row"


@rule(
    "Q5",
    "info",
    "4-bit integers with a scale for each row",
    effect="Others ran them on the Neural Engine. They needed training to keep their quality, and were slower "
    "than a 4-bit palette in one test.",
    cure="Convert with `lut=4` and `calibrate=True`.",
    evidence=[Evidence.APPLE, Evidence.SEVERAL],
    sources=[_BENCHMARK, at.EXECUTORCH_LLAMA + "readme.md", _OPERATING_POINT],
)
@each_function
def four_bit_rows(view: FunctionView) -> Hits:
    """Find 4-bit integers with a scale for each row."""
    for operation, _, blocks in _groupings(view, _BLOCKWISE):
        if blocks == 1 and (data := argument(operation, "data")) and data.type.dtype.bits == 4:
            yield operation, f"holds {data.type.dtype.text}"


@rule(
    "Q6",
    "error",
    "A palette that feeds constexpr_blockwise_shift_scale",
    effect="Loading crashed on macOS 26. It ran on macOS 27.",
    cure="Apply the row scales with a mul after the projection.",
    evidence=[Evidence.APPLE, Evidence.SEVERAL],
    sources=[
        at.COREMLTOOLS + "#2688",
        _OPERATING_POINT,
        _FORGE_NOTES,
        at.PASSES + "optimize_quantization.py",
    ],
)
@each_function
def scaled_palettes(view: FunctionView) -> Hits:
    """Find a palette that feeds constexpr_blockwise_shift_scale."""
    return ((op, "scales a palette's values") for op in view.of_type(_BLOCKWISE) if _is_on_palette(view, op))


@rule(
    "Q7",
    "warning",
    "A vector palette",
    effect="It has been shown only on an M5 and an M6, with one table for the tensor, vectors of at most 16 "
    "along the output rows, and at most 256 values.",
    cure="Use scalar palettes.",
    evidence=[Evidence.ONE],
    sources=[at.FORGE + "docs/history/VECTOR_LUT_README.md"],
)
@each_function
def vector_palettes(view: FunctionView) -> Hits:
    """Find a vector palette."""
    for operation in view.of_type(_PALETTE):
        if len(table := shape_of(argument(operation, "lut"))) > 2 and table[-1] > 1:
            yield operation, f"has {table[-2]} vectors of width {table[-1]} in each table"


@rule(
    "Q8",
    "warning",
    "Integer palette entries, quantised activations, or a palettised depthwise kernel",
    effect="Ops left the Neural Engine, and quality collapsed.",
    cure="Keep palette entries, activations and depthwise kernels in fp16.",
    evidence=[Evidence.ONE],
    sources=[
        at.COREML_LLM + f"{name}.md"
        for name in ("REJECTED_APPROACHES", "STAGE1_W4A8_FINAL", "LFM2_CONVERSION_FINDINGS")
    ],
)
@each_function
def harsh_compression(view: FunctionView) -> Hits:
    """Find integer palette entries, quantised activations, or a palettised depthwise kernel."""
    yield from ((operation, "quantises an activation") for operation in view.of_type("quantize"))
    for operation in view.of_type(_PALETTE):
        table, result = argument(operation, "lut"), operation.outputs[0]
        if view.producer(table) or (table and table.type.dtype in (DataType.INT8, DataType.UINT8)):
            yield operation, "has a table of integers"
        elif shape_of(result)[1:2] == (1,) and any(
            setting(u, "groups", 1) > 1 for u in view.users(result, "conv")
        ):
            yield operation, "is a depthwise kernel"


def _identity(view: FunctionView, constant: Constant) -> object:
    """Return what two copies of a weight share: the name of a palette's op, or else their first bytes."""
    if palettes := view.users(constant, _PALETTE):
        return constant.type, palettes[0].name
    if isinstance(constant, Mapped) and constant.type.byte_count >= _LARGE_BYTES:
        return constant.type, constant.stored[:_SAMPLE_BYTES].tobytes()
    return constant


@rule(
    "Q9",
    "warning",
    "Functions that each hold their own copy of a weight",
    effect="The package grows, and one unshared table makes the compiler duplicate the whole weight.",
    cure="Compress once, and build every function from those same constants.",
    evidence=[Evidence.APPLE, Evidence.ONE],
    sources=[at.PASSES + "cleanup/const_deduplication.py", at.ANEMLL_NOTES],
)
def unshared_weights(package: PackageView) -> PackageHits:
    """Find functions that each hold their own copy of a weight."""
    first, *others = package.functions
    for view in others:
        shared = set(first.constants) & set(view.constants)
        theirs = {_identity(first, each): each for each in first.constants if each not in shared}
        for constant in view.constants:
            if constant not in shared and (twin := theirs.get(_identity(view, constant))):
                are_literals = isinstance(constant, Immediate) and isinstance(twin, Immediate)
                if not (are_literals and (constant.array() == twin.array()).all()):
                    yield view, view.users(constant)[0], f"repeats a weight of function {first.function.name}"


@rule(
    "Q10",
    "info",
    "Functions that share weights",
    effect="They share them on disk only: each function that was loaded held its own copy in memory.",
    cure="If memory is short, load one function at a time.",
    evidence=[Evidence.ONE],
    sources=[at.FORGE + "FEEDBACK_ANE_MULTIFUNCTION_MEMORY.md"],
)
def shared_weights(package: PackageView) -> PackageHits:
    """Find functions that share weights."""
    first, *others = package.functions
    for view in others:
        shared = sum(constant.type.byte_count for constant in set(first.constants) & set(view.constants))
        if shared >= _LARGE_BYTES:
            size = format_bytes(shared)
            yield view, None, f"It shares {size} of weights with function {first.function.name}"

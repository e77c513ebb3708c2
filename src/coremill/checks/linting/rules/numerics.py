"""Ops that give wrong numbers. Only fp16 ops count, as no other runs on the Neural Engine."""

import math
from collections.abc import Iterator

from coremill.checks.linting import rule as at
from coremill.checks.linting.rule import Evidence, Hits, each_function, rule
from coremill.formats.mil import Argument, DataType, Operation, Variable
from coremill.formats.mil.views import MOVES, FunctionView, argument, is_half, setting, shape_of, small_values
from coremill.formats.tensors.casting import FP16_MAX

_EXACT_UP_TO = {DataType.FP16: 2048, DataType.INT16: 32767, DataType.UINT16: 65535}
_WIDEST_HEAD = 512


def _sums_of_squares(view: FunctionView) -> Iterator[tuple[Operation, str]]:
    """Yield each op that squares values for a norm, and what those are: `scaled`, `residual` or `other`."""
    squares = [
        *view.of_type("square"),
        *(op for op in view.of_type("pow") if setting(op, "y", 0) == 2),
        *(op for op in view.of_type("mul") if argument(op) is argument(op, "y")),
    ]
    summed = [op for op in squares if view.feeds(op.outputs[0], "reduce_mean", "reduce_sum")]
    for operation in filter(is_half, summed + view.of_type("reduce_sum_square", "reduce_l2_norm")):
        origin = view.origin(argument(operation))
        division = view.maker(argument(operation), "real_div")
        divisor = argument(division, "y") if division else None
        if view.producer(view.origin(divisor, MOVES | {"clip", "maximum", "add"}), "reduce_max"):
            yield operation, "scaled"
        elif origin in view.function.inputs or view.producer(origin, "add", "sub", "gather"):
            yield operation, "residual"
        else:
            yield operation, "other"


@rule(
    "N1",
    "error",
    "A norm that squares the residual stream",
    effect="Squares overflow fp16 from 256 on, and residuals reach 15000. One model's logits were all zero.",
    cure="Join x with -x, apply layer_norm without a gain, and keep the first half.",
    evidence=[Evidence.APPLE, Evidence.SEVERAL],
    sources=[at.TORCH_OPS, at.ANEMLL + "docs/FP16_SCALING.md", at.MOBIUS_ASR],
)
@each_function
def squared_residual(view: FunctionView) -> Hits:
    """Find a norm that squares the residual stream."""
    for operation, kind in _sums_of_squares(view):
        if kind == "residual":
            yield operation, "squares an unscaled input or sum"


@rule(
    "N2",
    "info",
    "A norm that squares other values",
    effect="It overflows if a value reaches 256. The RMS norm that is proven on devices squares nothing.",
    cure="Join x with -x, apply layer_norm without a gain, and keep the first half.",
    evidence=[Evidence.SEVERAL],
    sources=[at.MOBIUS_ASR, at.ANEMLL + "anemll/models/qwen_model.py"],
)
@each_function
def squaring_norm(view: FunctionView) -> Hits:
    """Find a norm that squares other values."""
    return ((op, "squares unscaled values") for op, kind in _sums_of_squares(view) if kind == "other")


@rule(
    "N3",
    "info",
    "A norm that divides by the largest magnitude first",
    effect="It cannot overflow. But coremltools' form adds an unscaled epsilon, and has no guard for a zero row.",
    cure="Check such rows with `verify()`, or use layer_norm as in N1.",
    evidence=[Evidence.APPLE, Evidence.INFERRED],
    sources=[at.TORCH_OPS],
)
@each_function
def scaled_norm(view: FunctionView) -> Hits:
    """Find a norm that divides by the largest magnitude first."""
    return (
        (op, "squares values over their largest") for op, kind in _sums_of_squares(view) if kind == "scaled"
    )


@rule(
    "N5",
    "error",
    "The native softplus",
    effect="The Neural Engine returns 0 for inputs above about 10.4, which turns off a delta layer's decay.",
    cure="Write it as relu(x) + log(1 + exp(-abs(x))).",
    evidence=[Evidence.SEVERAL],
    sources=[at.COREMLTOOLS + "#2687", at.FORGE + "COREAI_PORT_NOTES.md"],
)
@each_function
def softplus(view: FunctionView) -> Hits:
    """Find the native softplus."""
    return ((op, "is a softplus in fp16") for op in view.of_type("softplus") if is_half(op))


@rule(
    "N6",
    "error",
    "The native reduce_log_sum_exp",
    effect="The Neural Engine returns 0 once the sum overflows.",
    cure="Subtract the maximum, then use exp, reduce_sum and log.",
    evidence=[Evidence.ONE],
    sources=[at.COREMLTOOLS + "#2690"],
)
@each_function
def log_sum_exp(view: FunctionView) -> Hits:
    """Find the native reduce_log_sum_exp."""
    for operation in filter(is_half, view.of_type("reduce_log_sum_exp")):
        shift = view.maker(argument(operation), "sub")
        if not (shift and view.maker(argument(shift, "y"), "reduce_max")):
            yield operation, "takes fp16 values whose maximum was not subtracted"


@rule(
    "N7",
    "warning",
    "The native silu",
    effect="Its error near zero is about 0.001, which was 5% of an MLP's output and far more in a delta layer.",
    cure="Write it as h (1 + tanh(h)) with h = x / 2.",
    evidence=[Evidence.ONE],
    sources=[at.FORGE + "ANE_DELTANET_NUMERICS.md"],
)
@each_function
def silu(view: FunctionView) -> Hits:
    """Find the native silu."""
    yield from ((op, "is a silu in fp16") for op in view.of_type("silu") if is_half(op))
    for sigmoid in filter(is_half, view.of_type("sigmoid")):
        for product in view.users(sigmoid.outputs[0], "mul"):
            if any(value is argument(sigmoid) for value in product.arguments()):
                yield product, "is x times sigmoid(x), which the compiler fuses into silu"


@rule(
    "N9",
    "warning",
    "The fused attention op",
    effect="It gave wrong numbers on the Neural Engine under iOS 26.",
    cure="Write attention as matmul, add, softmax and matmul.",
    evidence=[Evidence.ONE, Evidence.APPLE_CORE_AI],
    sources=[at.EXECUTORCH + "#16057", at.EXECUTORCH + "#16144", at.APPLE_RULES],
)
@each_function
def fused_attention(view: FunctionView) -> Hits:
    """Find the fused attention op."""
    return ((op, f"is a {op.type}") for op in view.of_type("scaled_dot_product_attention") if is_half(op))


@rule(
    "N10",
    "warning",
    "A mask that is not finite",
    effect="Apple says that the Neural Engine mishandles minus infinity, though others ship it.",
    cure="Mask with -10000, and never add two masks of -40000.",
    evidence=[Evidence.APPLE_CORE_AI, Evidence.SEVERAL],
    sources=[at.APPLE_RULES, at.COREML_LLM + "SESSION_2026_04_25_MASK_VALUE.md"],
)
@each_function
def infinite_mask(view: FunctionView) -> Hits:
    """Find a mask that is not finite."""
    floors: dict[Argument | None, float] = {}  # of the values that hold a mask
    for constant in view.constants:
        is_half_float = constant.type.dtype is DataType.FP16
        is_masking = is_half_float and view.users(constant, "add", "select", "mul", "fill")
        if is_masking and (values := small_values(constant)) is not None and values.min() < -1000:
            floors[constant] = float(values.min())
    for operation in view.operations if floors else ():
        if operation.type in ("add", "select", "mul", "fill") and is_half(operation):
            parts = [floors.get(view.origin(value), 0) for value in operation.arguments()]
            floor = sum(parts) if operation.type == "add" else min(parts)
            if floor < -FP16_MAX:
                phrase = "uses minus infinity" if -math.inf in parts else "adds masks that overflow fp16"
                yield operation, phrase
            elif floor:
                floors[operation.outputs[0]] = floor


def _narrowed_types(view: FunctionView, index: Argument | None) -> Iterator[DataType]:
    """Yield the types that a run-time index has passed through."""
    seen, waiting = {index}, [index]
    while waiting:
        if isinstance(value := waiting.pop(), Variable):
            yield value.type.dtype
            if producer := view.producer(value, "add", "sub", "select", "concat", *MOVES):
                fresh = set(producer.arguments()) - seen
                waiting += fresh
                seen |= fresh


@rule(
    "N14",
    "error",
    "A position or a token id in a type that cannot hold it",
    effect="fp16 holds whole numbers only up to 2048, so later positions and larger ids silently go wrong.",
    cure="Keep indices in int32, and work out rotary angles on the host.",
    evidence=[Evidence.SEVERAL],
    sources=[at.COREMLMODELS + "docs/AGENTS.md", at.EXECUTORCH + "#7616"],
)
@each_function
def narrow_indices(view: FunctionView) -> Hits:
    """Find a position or a token id in a type that cannot hold it."""
    for operation in view.of_type("gather", "slice_update"):
        sizes, is_gather = shape_of(argument(operation)) or (1,), operation.type == "gather"
        count = sizes[int(setting(operation, "axis", 0)) % len(sizes)] if is_gather else max(sizes)
        for dtype in _narrowed_types(view, argument(operation, "indices" if is_gather else "begin")):
            if count - 1 > _EXACT_UP_TO.get(dtype, math.inf):
                yield operation, f"indexes {count} rows with a value that was {dtype.text}"
    if waves := list(filter(is_half, view.of_type("sin", "cos"))):
        integers = [port for port in view.function.inputs if not port.type.dtype.is_float]
        angles = view.downstream(integers, MOVES | {"add", "mul", "matmul", "linear", "concat", "tile"})
        yield from (
            (op, "takes fp16 angles made from an integer input") for op in waves if argument(op) in angles
        )


def _last_axis_offset(operation: Operation) -> int:
    shape = shape_of(argument(operation))
    if operation.type == "split":
        is_last = shape and int(setting(operation, "axis", 0)) % len(shape) == len(shape) - 1
        return shape_of(operation.outputs[0])[-1] if is_last and len(operation.outputs) > 1 else 0
    begin, masks = (small_values(argument(operation, name)) for name in ("begin", "begin_mask"))
    if begin is None or not shape or (masks is not None and masks[-1]):
        return 0
    return int(begin[-1]) % max(shape[-1], 1)


@rule(
    "N16",
    "warning",
    "A slice of the last axis that does not start at 0",
    effect="It gave wrong values in one delta-layer graph, and infinity for values above 4094 on an M1 and an "
    "M2. The slices of rotary embedding hold small values, and are not reported.",
    cure="Move that axis away from the last place before slicing.",
    evidence=[Evidence.ONE, Evidence.HEARSAY],
    sources=[at.FORGE_CHUNK, at.SILICON],
)
@each_function
def offset_slices(view: FunctionView) -> Hits:
    """Find a slice of the last axis that does not start at 0."""
    for operation in view.of_type("slice_by_index", "slice_by_size", "split"):
        if (offset := _last_axis_offset(operation)) and is_half(operation):
            shape = shape_of(argument(operation))
            rejoined = view.feeds(operation.outputs[-1], "concat", "stack", through={"mul", "add", "sub"})
            if not (len(shape) >= 3 and shape[-1] <= _WIDEST_HEAD and rejoined):
                yield operation, f"starts at {offset} on the last axis of {list(shape)}"

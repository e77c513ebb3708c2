"""Shapes, types and size."""

import math

from coremill.checks.linting import rule as at
from coremill.checks.linting.rule import Evidence, Hits, PackageHits, each_function, rule
from coremill.formats.mil import Argument, DataType, Variable
from coremill.formats.mil.views import MOVES, FunctionView, PackageView, argument, layers_in, shape_of
from coremill.utils.units import format_bytes

LONGEST_AXIS = 16384
_MOST_SHAPES = 128
_MOST_BYTES = 10**9
_MOST_LAYERS = 21
_ROW_BYTES = 64


@rule(
    "G1",
    "error",
    "A tensor of rank above 5",
    effect="Core ML does not load the model.",
    cure="Fold axes together with a reshape.",
    evidence=[Evidence.APPLE],
    sources=[at.CONVERTER + "mil/program.py"],
)
@each_function
def rank_above_five(view: FunctionView) -> Hits:
    """Find a tensor of rank above 5."""
    ports = view.function.inputs + view.function.states
    yield from ((port, f"is {port.type}") for port in ports if len(port.type.shape or ()) > 5)
    yield from ((op, f"is {made.type}") for op, made in view.results if len(made.type.shape or ()) > 5)
    for constant in view.constants:
        if len(constant.type.static_shape) > 5:
            users = (user for user in view.users(constant) if not user.type.startswith("constexpr_"))
            yield from ((user, f"takes a constant of {constant.type}") for user in users)


@rule(
    "G2",
    "warning",
    "A rank-5 tensor in attention",
    effect="It is likely to be slower. One project gained 10 to 15% by not repeating keys and values, "
    "and advises caches of rank 4.",
    cure="Fold the query groups into the row axis, or split attention by key head.",
    evidence=[Evidence.ONE, Evidence.INFERRED],
    sources=[at.EXECUTORCH_LLAMA + "readme.md", at.EXECUTORCH + "#16144"],
)
@each_function
def rank_five_attention(view: FunctionView) -> Hits:
    """Find a rank-5 tensor in attention."""
    attention = ("matmul", "softmax", "scaled_dot_product_attention")
    if view.of_type(*attention[1:]):
        for operation in view.of_type("tile", *attention):
            result = operation.outputs[0]
            if len(shape_of(result)) == 5 and (operation.type != "tile" or view.feeds(result, *attention)):
                yield operation, f"is {result.type}"


@rule(
    "G3",
    "warning",
    "Arithmetic in fp32",
    effect="The Neural Engine computes only in fp16, so these ops go to the CPU or the GPU.",
    cure='Convert with `precision="fp16"`, adding `fit_range=True` if values overflow.',
    evidence=[Evidence.APPLE_CORE_AI, Evidence.HEARSAY],
    sources=[at.APPLE_RULES, at.EXECUTORCH_LLAMA + "export_static_llm_coreml.py"],
)
@each_function
def single_precision(view: FunctionView) -> Hits:
    """Find arithmetic in fp32."""
    for operation, result in view.results:
        if result.type.dtype is DataType.FP32 and operation.type not in MOVES:
            yield operation, f"({operation.type}) computes in fp32"


@rule(
    "G4",
    "warning",
    "A shape that is not static",
    effect="A range of shapes stays on the Neural Engine only with a hint at load time. A reshape to a "
    "computed shape, or more than 128 enumerated shapes, leaves it.",
    cure="Use fixed shapes, with one function for each size.",
    evidence=[Evidence.APPLE],
    sources=[at.GUIDE + "faqs.md", at.GUIDE + "flexible-inputs.md"],
)
@each_function
def dynamic_shapes(view: FunctionView) -> Hits:
    """Find a shape that is not static."""
    flexible = view.function.flexible
    for port in view.function.inputs:
        if port in view.ranged_inputs:
            yield port, f"takes the range of shapes {flexible.get(port.name, port.type)}"
        elif port.name in flexible and (count := len(flexible[port.name].enumerated)) > _MOST_SHAPES:
            yield port, f"has {count} enumerated shapes"
    for operation in view.of_type("reshape"):
        if isinstance(argument(operation, "shape"), Variable):
            yield operation, "reshapes to a shape that is computed at run time"


@rule(
    "G5",
    "error",
    "A range of shapes in a package with several functions",
    effect="Such a package did not load.",
    cure="Give each function fixed shapes, or save the functions as separate packages.",
    evidence=[Evidence.ONE],
    sources=["kasper0406/gemma-coreml-chat:benchmarks/multifunction_rangedim_bug.py"],
)
def ranges_in_multifunction(package: PackageView) -> PackageHits:
    """Find a range of shapes in a package with several functions."""
    if len(package.functions) > 1:
        for view in package.functions:
            yield from ((view, port, "takes a range of shapes") for port in view.ranged_inputs)


@rule(
    "G6",
    "warning",
    "An axis longer than 16384",
    effect="Older Neural Engines do not take the op. Newer ones stop at 65536.",
    cure="Cut the tensor into pieces. For a cache, use a smaller `context`: history and new tokens both count.",
    evidence=[Evidence.HEARSAY, Evidence.ONE],
    sources=[at.SILICON, at.FORGE + "COREAI_PORT_NOTES.md"],
)
@each_function
def long_axes(view: FunctionView) -> Hits:
    """Find an axis longer than 16384."""
    types = {result.type for _, result in view.results}
    too_long = {type for type in types if any((size or 0) > LONGEST_AXIS for size in type.shape or ())}
    if too_long:
        yield from ((op, f"is {result.type}") for op, result in view.results if result.type in too_long)


@rule(
    "G7",
    "info",
    "A projection with more than 16384 rows",
    effect="It may leave older Neural Engines, though one of 262144 rows ran well on an iPhone 17 Pro.",
    cure="To be cautious, cut the head into slices of at most 16384 rows.",
    evidence=[Evidence.HEARSAY, Evidence.ONE],
    sources=[
        at.COREMLMODELS + "src/coremlmodels/chunked_lm_head.py",
        at.COREML_LLM + "REJECTED_APPROACHES.md",
    ],
)
@each_function
def tall_projections(view: FunctionView) -> Hits:
    """Find a projection with more than 16384 rows."""
    for operation in view.of_type("conv", "linear"):
        if (rows := math.prod(shape_of(argument(operation, "weight"))[:1])) > LONGEST_AXIS:
            yield operation, f"has {rows} rows"


@rule(
    "G8",
    "error",
    "A package above 1 GB",
    effect="An iPhone falls back to the GPU without a word, or kills the app. Macs take about 2 GB, and "
    "1.4 GB passed on an iPhone 17 Pro.",
    cure="Convert with more `chunks`, or compress with `lut`.",
    evidence=[Evidence.APPLE, Evidence.SEVERAL],
    sources=[
        at.GUIDE + "mlmodel-utilities.md",
        at.ANEMLL + "docs/convert.md",
        at.COREML_LLM + "QWEN35_LESSONS.md",
    ],
)
def large_package(package: PackageView) -> PackageHits:
    """Find a package above 1 GB."""
    if package.weight_bytes > _MOST_BYTES:
        yield package.functions[0], None, f"The package holds {format_bytes(package.weight_bytes)} of weights"


def _layer_count(view: FunctionView) -> int:
    """Count the layers by coremill's op names, or else by the longest chain of softmaxes."""
    if named := len(layers_in(view.function)):
        return named
    attention = {*view.of_type("softmax", "scaled_dot_product_attention"), *view.written_out_softmaxes}
    if len(attention) <= _MOST_LAYERS:
        return len(attention)
    depths: dict[Argument, int] = {}
    for operation in view.operations:
        depth = max((depths.get(value, 0) for value in operation.arguments()), default=0)
        depths.update(dict.fromkeys(operation.outputs, depth + (operation in attention)))
    return max(depths.values())


@rule(
    "G9",
    "warning",
    "More than 21 layers in one function",
    effect="Graphs of 24 and 35 layers broke the iPhone's compiler. 6 or 7 are well proven, and 21 has passed.",
    cure="Convert with more `chunks`, where the layout has them.",
    evidence=[Evidence.ONE],
    sources=[
        at.COREML_LLM + "SESSION_2026_04_28_QWEN35_2K_ANE.md",
        at.COREML_LLM + "SESSION_2026_04_26_STAGE3_PREFILL_BN.md",
        at.COREML_LLM + "E4B_MULTIMODAL_BUILD.md",
    ],
)
def many_layers(package: PackageView) -> PackageHits:
    """Find more than 21 layers in one function."""
    for view in package.functions:
        if (layers := _layer_count(view)) > _MOST_LAYERS:
            yield view, None, f"The function has {layers} layers"


@rule(
    "G10",
    "info",
    "A large port with a narrow last axis",
    effect="The last axis of each input and output is padded to 64 bytes, which multiplies its memory.",
    cure="Put the wide axis last.",
    evidence=[Evidence.APPLE_CORE_AI],
    sources=[at.APPLE_RULES],
)
@each_function
def padded_ports(view: FunctionView) -> Hits:
    """Find a large port with a narrow last axis."""
    for port in view.function.inputs + view.function.outputs:
        *rows, width = shape_of(port) or (1,)
        padded = math.prod(rows) * _ROW_BYTES
        if width * port.type.dtype.bits // 8 <= _ROW_BYTES // 2 and padded > 1 << 20:
            yield port, f"is {port.type}, which is padded to {format_bytes(padded)}"


@rule(
    "G11",
    "error",
    "Two outputs that are one tensor",
    effect="One of them comes back as zeros, or the model does not load.",
    cure="Return the tensor once.",
    evidence=[Evidence.ONE],
    sources=[at.FORGE_CHUNK],
)
@each_function
def aliased_outputs(view: FunctionView) -> Hits:
    """Find two outputs that are one tensor."""
    seen: dict[Argument | None, str] = {}
    for port in view.function.outputs:
        origin = view.origin(port, {"identity"})
        if origin in seen:
            yield port, f"is the same tensor as {seen[origin]}"
        seen.setdefault(origin, port.name)


@rule(
    "G12",
    "warning",
    "An empty axis, or an input of rank 0",
    effect="Core ML has refused such models.",
    cure="Give each input at least one axis, and each axis at least one element.",
    evidence=[Evidence.SEVERAL],
    sources=[at.MOBIUS_ASR, at.COREML_LLM + "CONVERSION.md"],
)
@each_function
def empty_shapes(view: FunctionView) -> Hits:
    """Find an empty axis, or an input of rank 0."""
    for port in view.function.inputs:
        if port.type.shape == () or 0 in (port.type.shape or ()):
            yield port, f"is {port.type}"
    yield from ((op, f"is {result.type}") for op, result in view.results if 0 in (result.type.shape or ()))

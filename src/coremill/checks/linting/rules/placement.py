"""Ops that send work off the Neural Engine."""

from coremill.checks.linting import rule as at
from coremill.checks.linting.rule import Evidence, Hits, each_function, rule
from coremill.formats.mil.views import PRODUCTS, FunctionView, argument, setting, shape_of

_SMALLEST_VOCABULARY = 32000
_MANY_GROUPS = 1024


@rule(
    "N11",
    "info",
    "A softmax written by hand",
    effect="The native op is as fast. A softmax that was split in two parts sent its graph to the CPU.",
    cure="Use one softmax over all the keys, unless its shares would be too small for fp16.",
    evidence=[Evidence.SEVERAL],
    sources=[at.COREML_LLM + "NATIVE_SOFTMAX_PROBE.md", at.FORGE_CHUNK],
)
@each_function
def written_out_softmax(view: FunctionView) -> Hits:
    """Find a softmax written by hand."""
    return ((operation, "is summed, and divided by that sum") for operation in view.written_out_softmaxes)


@rule(
    "N12",
    "info",
    "A projection as linear",
    effect="Apple says that it may leave the Neural Engine, though it was as fast as conv on an iPhone 17 Pro.",
    cure="Use a 1x1 conv on (1, channels, 1, tokens).",
    evidence=[Evidence.APPLE_CORE_AI, Evidence.ONE],
    sources=[at.APPLE_RULES, at.COREML_LLM + "SESSION_2026_04_26_STATEFUL_PLAN3_PHASE2A.md"],
)
@each_function
def linear_projections(view: FunctionView) -> Hits:
    """Find a projection that is a `linear` op."""
    return ((operation, "is a linear op") for operation in view.of_type("linear"))


@rule(
    "N13",
    "warning",
    "A scatter, or a gather in the midst of the graph",
    effect="It runs on the CPU, so the work goes there and back. A gather at the very start does no harm.",
    cure="Write with slice_update, and select with a one-hot matmul or on the host.",
    evidence=[Evidence.APPLE, Evidence.ONE],
    sources=[at.TORCH_OPS, at.COREMLMODELS + "docs/AGENTS.md"],
)
@each_function
def scatter_and_gather(view: FunctionView) -> Hits:
    """Find a scatter, or a gather in the midst of the graph."""
    yield from ((op, f"is a {op.type}") for op in view.of_type("scatter", "scatter_nd", "scatter_along_axis"))
    if gathers := view.of_type("gather", "gather_nd", "gather_along_axis"):
        computed = view.downstream([op.outputs[0] for op in view.of_type(*PRODUCTS)])
        for gather in gathers:
            is_size = view.maker(argument(gather), "shape")
            if computed.intersection(gather.arguments()) and not is_size:
                yield gather, "gathers after a projection"


@rule(
    "N15",
    "warning",
    "An argmax over the whole vocabulary",
    effect="It ran on the CPU, and was slower than returning the logits. An argmax for each piece has shipped.",
    cure="Return the logits, or the best index and value of each slice.",
    evidence=[Evidence.ONE],
    sources=[at.COREML_LLM + "QWEN35_LESSONS.md", at.ANEMLL_NOTES],
)
@each_function
def whole_argmax(view: FunctionView) -> Hits:
    """Find an argmax over the whole vocabulary."""
    for operation in view.of_type("reduce_argmax"):
        sizes = shape_of(argument(operation)) or (1,)
        if (count := sizes[int(setting(operation, "axis", -1)) % len(sizes)]) >= _SMALLEST_VOCABULARY:
            yield operation, f"searches {count} values"


@rule(
    "N17",
    "warning",
    "A convolution with 1024 groups or more",
    effect="It fell to the CPU.",
    cure="Write a short causal convolution as shifted multiply-adds, along an axis that is not the last.",
    evidence=[Evidence.ONE],
    sources=[at.COREML_LLM + "LFM2_CONVERSION_FINDINGS.md"],
)
@each_function
def depthwise_convolutions(view: FunctionView) -> Hits:
    """Find a convolution with 1024 groups or more."""
    for operation in view.of_type("conv"):
        if (groups := setting(operation, "groups", 1)) >= _MANY_GROUPS:
            yield operation, f"has {groups:.0f} groups"


@rule(
    "N18",
    "warning",
    "A loop, a branch, a recurrent op or a custom layer",
    effect="It does not run on the Neural Engine. A coremltools maintainer confirmed that for recurrent ops.",
    cure="Unroll loops, replace branches with select, and write a recurrent cell as plain ops.",
    evidence=[Evidence.ONE, Evidence.HEARSAY],
    sources=[
        at.COREMLTOOLS + "#1780",
        at.COREMLTOOLS + "#2208",
        "hollance/neural-engine:docs/unsupported-layers.md",
    ],
)
@each_function
def control_flow(view: FunctionView) -> Hits:
    """Find a loop, a branch, a recurrent op or a custom layer."""
    found = view.of_type("while_loop", "cond", "lstm", "gru", "rnn", "custom_layer")
    return ((operation, f"is of the type {operation.type}") for operation in found)

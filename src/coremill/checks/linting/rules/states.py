"""Core ML states."""

import math
from itertools import pairwise

from coremill.checks.linting import rule as at
from coremill.checks.linting.rule import Evidence, Hits, PackageHits, each_function, rule
from coremill.formats.mil import Argument, DataType, Function, Operation, Variable
from coremill.formats.mil.views import (
    RESHAPES,
    SLICES,
    FunctionView,
    PackageView,
    argument,
    setting,
    shape_of,
)


def _accesses(view: FunctionView, state: Argument, kind: str) -> list[Operation]:
    return view.users(state, f"{kind}_state")


@rule(
    "S1",
    "error",
    "A state that is not fp16 with a static shape",
    effect="Core ML does not load the model.",
    cure="Declare the state as fp16 with a fixed shape, and cast around it.",
    evidence=[Evidence.APPLE],
    sources=[at.CONVERTER + "backend/mil/load.py"],
)
@each_function
def state_types(view: FunctionView) -> Hits:
    """Find a state that is not fp16 with a static shape."""
    for state in view.function.states:
        if state.type.dtype is not DataType.FP16 or not state.type.is_static:
            yield state, f"is {state.type}"


@rule(
    "S2",
    "error",
    "A state whose last axis is not a multiple of 32",
    effect="The model fails on the Neural Engine: a width of 270 failed where 256 ran.",
    cure="Pad the last axis, as the native layout does, or pass the tensor as an input and an output.",
    evidence=[Evidence.ONE],
    sources=[at.COREMLTOOLS + "#2631"],
)
@each_function
def state_width(view: FunctionView) -> Hits:
    """Find a state whose last axis is not a multiple of 32."""
    for state in view.function.states:
        if state.type.is_static and math.prod(shape_of(state)[-1:]) % 32:
            yield state, f"is {state.type}"


def _is_written_at_a_position(view: FunctionView, state: Variable) -> bool:
    writes = _accesses(view, state, "write")
    updates = (view.maker(argument(write, "data"), "slice_update") for write in writes)
    return any(update and isinstance(argument(update, "begin"), Variable) for update in updates)


@rule(
    "S3",
    "warning",
    "More than two states, or states of different kinds",
    effect="One state is safest, and a pair for keys and values works. A cache beside a convolution's or a "
    "recurrence's state compiled, and then failed at prediction (status 0x1d).",
    cure="Keep all keys and values in one state, and pass other memories as inputs and outputs.",
    evidence=[Evidence.ONE],
    sources=[at.COREML_LLM + "MLSTATE_PATTERN.md", at.COREML_LLM + "LFM2_CONVERSION_FINDINGS.md"],
)
@each_function
def many_states(view: FunctionView) -> Hits:
    """Find more than two states, or states of different kinds."""
    states = view.function.states
    if len(states) > 2:
        yield states[0], f"is one of {len(states)} states"
    elif len({(len(shape_of(state)), _is_written_at_a_position(view, state)) for state in states}) > 1:
        yield states[1], f"is a different kind of state from {states[0].name}"


@rule(
    "S4",
    "warning",
    "States of different shapes",
    effect="The model does not compile on an M1 or an A14.",
    cure="Pad the states to one shape, or join them into one.",
    evidence=[Evidence.ONE],
    sources=[at.ANEMLL_NOTES],
)
@each_function
def mixed_state_shapes(view: FunctionView) -> Hits:
    """Find states of different shapes."""
    states = view.function.states
    for state in states[1:]:
        if state.type.shape != states[0].type.shape:
            yield state, f"is {state.type}, and {states[0].name} is {states[0].type}"


@rule(
    "S5",
    "error",
    "A state's old value reaches an output without passing through its write",
    effect="No execution plan can be built for the Neural Engine.",
    cure="Write the state first, and compute from the value that is read back.",
    evidence=[Evidence.ONE],
    sources=[at.FORGE_CHUNK],
)
@each_function
def bypassed_write(view: FunctionView) -> Hits:
    """Find a state's old value that reaches an output around its write."""
    for state in view.function.states:
        written = {argument(write, "data") for write in _accesses(view, state, "write")}
        if not written or (first := view.users(state)[0]).type != "read_state":
            continue
        old, waiting = set(first.outputs), list(first.outputs)
        while waiting:
            made = {result for user in view.users(waiting.pop()) for result in user.outputs}
            fresh = [result for result in made - old if result not in written]
            waiting += fresh
            old.update(fresh)
        if port := next((port for port in view.function.outputs if port in old), None):
            yield first, f"reads {state.name}, and reaches {port.name} around the write"


@rule(
    "S6",
    "warning",
    "A state's write is not in the form that coremltools gives it",
    effect="Core ML may copy the whole state rather than update it in place.",
    cure="Put the write straight after the op that makes its value, and have later ops read the state again.",
    evidence=[Evidence.APPLE],
    sources=[at.PASSES + "optimize_state.py"],
)
@each_function
def distant_write(view: FunctionView) -> Hits:
    """Find a state write that is not in coremltools' form."""
    for before, write in pairwise(view.operations if view.function.states else ()):
        if write.type == "write_state" and (producer := view.producer(argument(write, "data"))):
            last_user = view.users(write.inputs["data"][0])[-1]
            if producer is not before and before.type != "write_state":
                yield write, f"does not directly follow {producer.name}"
            elif last_user.type != "write_state":
                yield last_user, f"uses {producer.name} after it was written, and not the state"


@rule(
    "S7",
    "error",
    "A state shifted by slice and concat",
    effect="The model fails to load with error -14, or with bad_cast.",
    cure="Write a sliding window as a ring, or pass it as an input and an output.",
    evidence=[Evidence.SEVERAL],
    sources=[at.COREML_LLM + "DECODE_STATE_LAYOUTS.md", at.FORGE_CHUNK],
)
@each_function
def shifted_state(view: FunctionView) -> Hits:
    """Find a state shifted by slice and concat."""
    for write in view.of_type("write_state"):
        data = argument(write, "data")
        update = view.maker(data, "slice_update")
        if join := view.maker(argument(update, "update") if update else data, "concat"):
            reads = (view.maker(part, "read_state") for part in join.inputs["values"])
            if any(read and argument(read, "input") is argument(write, "input") for read in reads):
                yield join, "joins a part of a state with new values, and is written back to it"


def _before_copying(view: FunctionView, value: Argument | None) -> Argument | None:
    value = view.origin(value, RESHAPES)
    copy = view.producer(value, "mul", "add")
    if copy and setting(copy, "y", math.nan) == (copy.type == "mul"):
        return _before_copying(view, argument(copy))
    return value


@rule(
    "S8",
    "error",
    "A slice of a state as an output",
    effect="An iPhone failed with bad_cast on Gemma 4 E4B, even when the slice was copied. E2B passed.",
    cure='Pass that cache as inputs and outputs, as `cache="io"` does.',
    evidence=[Evidence.ONE],
    sources=[at.COREML_LLM + "E4B_MULTIMODAL_BUILD.md"],
)
@each_function
def state_slice_output(view: FunctionView) -> Hits:
    """Find a slice of a state as an output."""
    for port in view.function.outputs:
        piece = _before_copying(view, port)
        if view.producer(piece, *SLICES) and view.maker(piece, "read_state"):
            yield port, "is a slice of a state"


@rule(
    "S9",
    "warning",
    "A state together with a range of shapes",
    effect="The whole model ran on the CPU.",
    cure="Use fixed shapes, with one function for prefill and one for decode.",
    evidence=[Evidence.ONE],
    sources=[at.COREMLTOOLS + "#2600"],
)
@each_function
def state_with_ranges(view: FunctionView) -> Hits:
    """Find a state together with a range of shapes."""
    for port in view.ranged_inputs if view.function.states else ():
        yield port, "takes a range of shapes in a function with a state"


@rule(
    "S10",
    "error",
    "A slice_update whose data and update differ in type",
    effect="OS 26 is said to refuse to load the model.",
    cure="Cast the update to the type of the data.",
    evidence=[Evidence.HEARSAY],
    sources=[],
)
@each_function
def mixed_update(view: FunctionView) -> Hits:
    """Find a slice_update whose data and update differ in type."""
    for operation in view.of_type("slice_update"):
        data, update = argument(operation), argument(operation, "update")
        if data and update and data.type.dtype is not update.type.dtype:
            yield operation, f"writes {update.type.dtype.text} into {data.type.dtype.text}"


def _ladder_length(function: Function) -> str | None:
    """Return the context length that ends a function's name, if its states hold it. Each length has its own state."""
    length = function.name.rpartition("_")[2]
    if not (length.isdecimal() and len(length) < 10):
        return None
    slacks = ((0, 0, *shape_of(state))[-2] - int(length) for state in function.states)
    return length if all(slack == 0 or 16 <= slack < int(length) + 16 for slack in slacks) else None


@rule(
    "S11",
    "warning",
    "A state that is unused, or on which functions disagree",
    effect="An unused state stopped one project's conversion, and may stop a load. One state object cannot "
    "serve functions that disagree. The lengths of a ladder, such as decode_512, each have their own.",
    cure="Declare only the states that are used, with the same names and shapes in each function.",
    evidence=[Evidence.INFERRED],
    sources=[at.ANEMLL + "tests/dev/TODO_gemma3_state_fixes.md"],
)
def state_declarations(package: PackageView) -> PackageHits:
    """Find a state that is unused, or on which functions disagree."""
    firsts: dict[str | None, Function] = {}
    for view in (view for view in package.functions if view.function.states):
        first = firsts.setdefault(_ladder_length(view.function), view.function)
        declared = {state.name: state.type for state in first.states}
        for state in view.function.states:
            if not view.users(state):
                yield view, state, "is never read or written"
            elif declared.get(state.name) != state.type:
                yield view, state, f"is {state.type}, which function {first.name} does not declare"


def _token_count(view: FunctionView) -> int:
    """Return the number of tokens that the first projection takes."""
    for operation in view.operations:
        if operation.type in ("conv", "linear"):
            shape = shape_of(argument(operation))
            return math.prod(shape[:1] + shape[2:] if operation.type == "conv" else shape[:-1])
    return 1


def _head_sizes(view: FunctionView) -> set[tuple[int, ...]]:
    """Return the last axis of each attention's result."""
    attentions = [*view.of_type("scaled_dot_product_attention")]
    waiting = [*view.of_type("softmax")]
    while waiting:
        users = view.users(waiting.pop().outputs[0])
        attentions += [each for each in users if each.type == "matmul"]
        waiting += [each for each in users if each.type in ("reshape", "transpose", "cast")]
    return {shape_of(each.outputs[0])[-1:] for each in attentions}


@rule(
    "S12",
    "warning",
    "Several functions, a state written in blocks, and attention heads of different sizes",
    effect="This failed on iPhones for Gemma 4, and ran on Macs. Models with one size of head have run on iPhones "
    "in that form: ANEMLL's, and Qwen3-VL.",
    cure='If the package fails on a device, convert with `separate=True` or with `cache="io"`.',
    evidence=[Evidence.ONE],
    sources=[
        at.COREML_LLM + "SESSION_2026_04_26_STAGE3_PREFILL_BN.md",
        at.COREML_LLM + "MLSTATE_MULTIMODAL_PROBE.md",
    ],
)
def stateful_prefill(package: PackageView) -> PackageHits:
    """Find several functions, a state written in blocks, and attention heads of different sizes."""
    for view in package.functions if len(package.functions) > 1 else ():
        is_written = view.of_type("write_state") and view.function.states
        if is_written and len(_head_sizes(view)) > 1 and (tokens := _token_count(view)) > 1:
            yield view, view.function.states[0], f"is written {tokens} tokens at a time"


@rule(
    "S13",
    "error",
    "A self-product or a chained solve in a function with a state",
    effect="The model fails to load with error -14.",
    cure="Avoid a matmul of a tensor with itself, and three steps in a row of the form B - N X. "
    'Or convert with `cache="io"`.',
    evidence=[Evidence.ONE],
    sources=[at.FORGE_CHUNK],
)
@each_function
def self_products(view: FunctionView) -> Hits:
    """Find a self-product or a chained solve in a function with a state."""
    if not view.function.states:
        return
    for product in view.of_type("matmul"):
        if view.origin(argument(product), RESHAPES) is view.origin(argument(product, "y"), RESHAPES):
            yield product, "multiplies a tensor by itself"
    steps: dict[Argument | None, int] = {}
    for difference in view.of_type("sub"):
        if taken := view.maker(argument(difference, "y"), "matmul"):
            earlier = max(steps.get(view.origin(value, RESHAPES), 0) for value in taken.arguments())
            steps[difference.outputs[0]] = earlier + 1
            if earlier == 2:
                yield difference, "is the third step in a row of the form B - N X"


@rule(
    "S14",
    "info",
    "A state written through slice_update",
    effect="On the GPU under macOS 26, such a state lost its earlier rows. Apple's own examples use this form.",
    cure="Keep it off the GPU with the compute units cpu-and-ne. `doctor()` shows whether a Mac has the fault.",
    evidence=[Evidence.ONE],
    sources=["kasper0406/gemma-coreml-chat:tests/test_sliding_state_write.py"],
)
@each_function
def sliced_write(view: FunctionView) -> Hits:
    """Find a state written through slice_update."""
    for state in view.function.states:
        if _is_written_at_a_position(view, state):
            yield state, "is read, updated in part and written back"


@rule(
    "S15",
    "warning",
    "An output that is also written to a state",
    effect="Core ML crashed while loading a model that returned the tensor that it wrote to its cache.",
    cure='Pass that cache as inputs and outputs, as `cache="io"` does, or keep the layers that share it in one chunk.',
    evidence=[Evidence.ONE],
    sources=[at.COREMLTOOLS + "#2713"],
)
@each_function
def written_output(view: FunctionView) -> Hits:
    """Find an output that is also written to a state."""
    written = set()
    for write in view.of_type("write_state"):
        data = argument(write, "data")
        update = view.maker(data, "slice_update")
        sources = (data, argument(update, "update")) if update else (data,)
        written |= {view.origin(value, RESHAPES | {"pad"}) for value in sources}
    for port in view.function.outputs:
        if view.origin(port, RESHAPES) in written:
            yield port, "is also written to a state"

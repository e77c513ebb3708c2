"""For each rule, a program that breaks it and a near twin that does not.

Each case takes `bad`. It uses coremltools' builder, or else a `Sketch` where that refuses the broken form.
"""

from dataclasses import dataclass, field

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, get_new_symbol, types

from tests.support.programs import FP16, FP32, Sketch

CASES = {}  # by rule id, with a suffix where a rule has several
HALF = np.float16
IMAGE, STATE = (1, 8, 1, 1), (1, 2, 8, 32)


def case(*names):
    def add(build):
        CASES.update(dict.fromkeys(names, build))
        return build

    return add


@dataclass
class Built:
    program: Program
    inputs: list = field(default_factory=list)


def tensor(*shape, dtype=types.fp16):
    return mb.TensorSpec(shape, dtype)


def state(*shape):
    return mb.StateTensorSpec(shape or STATE, types.fp16)


def build(body, **ports):
    with Function(ports, opset_version=ct.target.iOS18) as function:
        result = body(**function.inputs)
        function.set_outputs(list(result) if isinstance(result, list | tuple) else [result])
    program = Program()
    program.add_function("main", function)
    return Built(program)


def on(shape, body):
    return build(body, x=tensor(*shape))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(HALF)


def written(s, value):
    return mb.coreml_update_state(state=s, value=value)


def accumulate(s, x):
    return mb.relu(x=written(s, mb.add(x=mb.read_state(input=s), y=x)))


def flexible(bad, body, **states):
    built = build(body, x=tensor(get_new_symbol(), 32), **states)
    shape = (ct.RangeDim(1, 4), 32) if bad else ct.EnumeratedShapes([(1, 32), (4, 32)])
    return Built(built.program, [ct.TensorType("x", shape, HALF)])


@case("G1")
def rank(bad):
    sketch, shape = Sketch(), (1,) * (4 + bad) + (8,)
    return sketch.returns(y=sketch.op("reshape", shape, x=sketch.input("x", (8,)), shape=shape))


@case("G2")
def grouped_attention(bad):
    shape = (1, 2, 2, 4, 8) if bad else (1, 2, 8, 8)
    return on(shape, lambda x: mb.softmax(x=mb.matmul(x=x, y=mb.relu(x=x), transpose_y=True)))


@case("G3")
def precision(bad):
    def body(x):
        return mb.cast(x=mb.relu(x=x), dtype="fp16") if bad else mb.relu(x=mb.cast(x=x, dtype="fp16"))

    return build(body, x=tensor(8, dtype=types.fp32))


@case("G4")
def ranges(bad):
    return flexible(bad, lambda x: mb.relu(x=x))


@case("G4-reshape")
def computed_reshape(bad):
    return flexible(False, lambda x: mb.reshape(x=mb.relu(x=x), shape=mb.shape(x=x) if bad else [-1, 32]))


@case("G5")
def ranges_in_two_functions(bad):
    return [ranges(bad), ranges(bad)]


@case("G6")
def long_axis(bad):
    return on((1, 16384 + bad), lambda x: mb.relu(x=x))


@case("G7")
def tall_head(bad):
    return on(IMAGE, lambda x: mb.conv(x=x, weight=noise(16384 + bad, 8, 1, 1)))


@case("G9")
def layers(bad):
    def body(x):
        for _ in range(21 + bad):  # two heads side by side are one layer
            x = mb.add(x=mb.softmax(x=x), y=mb.softmax(x=x, axis=0))
        return x

    return on((2, 8), body)


@case("G10")
def narrow_port(bad):
    return on((64, 512, 1) if bad else (64, 1, 512), lambda x: mb.relu(x=x))


@case("G11")
def aliases(bad):
    return on((8,), lambda x: [y := mb.relu(x=x), (mb.identity if bad else mb.tanh)(x=y)])


@case("G12")
def empty_axis(bad):
    return on(
        (8,), lambda x: mb.concat(values=[x, mb.slice_by_index(x=x, begin=[0], end=[int(not bad)])], axis=0)
    )


@case("S1")
def state_type(bad):
    sketch, dtype = Sketch(), FP32 if bad else FP16
    sketch.input("x", (1,))
    declared = sketch.state("s", STATE)
    declared.type = type(declared.type)(dtype, STATE)
    return sketch.returns(
        y=sketch.op("relu", STATE, dtype, x=sketch.op("read_state", STATE, dtype, input=declared))
    )


@case("S2")
def state_width(bad):
    return build(accumulate, s=state(1, 270 if bad else 256), x=tensor(1))


def several_states(*shapes):
    states = {f"s{number}": state(*shape) for number, shape in enumerate(shapes)}
    return build(lambda x, **each: [accumulate(s, x) for s in each.values()], x=tensor(1), **states)


@case("S3")
def state_count(bad):
    return several_states(*[STATE] * (2 + bad))


@case("S3-kinds", "S4")
def state_shapes(bad):
    return several_states(STATE, (4, 32) if bad else STATE)


@case("S5")
def old_value(bad):
    def body(s, x):
        old = mb.read_state(input=s)
        new = written(s, mb.add(x=old, y=x))
        return mb.mul(x=new, y=old if bad else x)

    return build(body, s=state(), x=tensor(1))


@case("S6")
def stale_reader(bad):
    def body(s, x):
        value = mb.add(x=mb.read_state(input=s), y=x)
        new = written(s, value)
        return mb.mul(x=new, y=value if bad else x)

    return build(body, s=state(), x=tensor(1))


@case("S6-distance")
def distant_write(bad):
    def body(s, x):
        early = None if bad else mb.relu(x=x)
        value = mb.add(x=mb.read_state(input=s), y=x)
        other = mb.relu(x=x) if bad else early
        return mb.mul(x=written(s, value), y=other)

    return build(body, s=state(), x=tensor(1))


@case("S7")
def shift(bad):
    def body(s, past, x):
        kept = mb.slice_by_size(
            x=mb.read_state(input=s) if bad else past, begin=[0, 0, 1, 0], size=[1, 2, 7, 32]
        )
        return mb.relu(x=written(s, mb.concat(values=[kept, x], axis=2)))

    return build(body, s=state(), past=tensor(*STATE), x=tensor(1, 2, 1, 32))


@case("S8")
def slice_out(bad):
    def body(s, x):
        new = written(s, mb.add(x=mb.read_state(input=s), y=x))
        return mb.mul(x=mb.slice_by_size(x=new, begin=[0] * 4, size=[1, 1, 8, 32]), y=HALF(1 if bad else 2))

    return build(body, s=state(), x=tensor(1))


@case("S14")
def sliced_write(bad):
    def body(s, x, at):
        old = mb.read_state(input=s)
        new = mb.slice_update(x=old, update=x, begin=at, end=mb.add(x=at, y=1)) if bad else mb.add(x=old, y=x)
        return mb.relu(x=written(s, new))

    return build(body, s=state(), x=tensor(1, 1, 1, 1), at=tensor(4, dtype=types.int32))


@case("S15")
def written_output(bad):
    def body(s, x):
        new = mb.add(x=mb.read_state(input=s), y=x)
        return [mb.relu(x=written(s, new)), new if bad else mb.tanh(x=x)]

    return build(body, s=state(), x=tensor(1))


@case("S9")
def state_and_ranges(bad):
    return flexible(bad, lambda x, s: accumulate(s, mb.reduce_sum(x=x, axes=[0])), s=state())


@case("S10")
def update_type(bad):
    sketch = Sketch()
    x, update = sketch.input("x", (8,)), sketch.input("update", (1,), FP32 if bad else FP16)
    return sketch.returns(y=sketch.op("slice_update", (8,), x=x, update=update, begin=[0], end=[1]))


@case("S11")
def unused_state(bad):
    sketch = Sketch()
    x, declared = sketch.input("x", STATE), sketch.state("s", STATE)
    return sketch.returns(y=sketch.op("add", STATE, x=x, y=x if bad else sketch.read(declared)))


@case("S11-functions")
def disagreeing_functions(bad):
    return [several_states(STATE), several_states((1, 2, 16, 32) if bad else STATE)]


@case("S12")
def stateful_prefill(bad):
    def body(s, x):
        weights = mb.softmax(x=mb.conv(x=x, weight=noise(8, 8, 1, 1)))
        heads = [mb.matmul(x=weights, y=noise(x.shape[3], size)) for size in (16, 32 if bad else 16)]
        return accumulate(s, mb.reduce_sum(x=mb.concat(values=heads, axis=3), keep_dims=True))

    return [build(body, s=state(), x=tensor(1, 8, 1, tokens)) for tokens in (1, 4)]


@case("S13")
def self_product(bad):
    def body(s, x):
        return accumulate(s, mb.matmul(x=x, y=x if bad else mb.relu(x=x)))

    return build(body, s=state(32, 32), x=tensor(32, 32))


@case("S13-chain")
def chained_solve(bad):
    def body(s, n, b):
        x = b
        for _ in range(2 + bad):
            x = mb.sub(x=b, y=mb.matmul(x=n, y=x))
        return accumulate(s, x)

    return build(body, s=state(32, 32), n=tensor(32, 32), b=tensor(32, 32))


def squaring_norm(x):
    return mb.mul(
        x=x,
        y=mb.rsqrt(x=mb.reduce_mean(x=mb.pow(x=x, y=HALF(2)), axes=[1], keep_dims=True), epsilon=HALF(1e-5)),
    )


def over_largest(x):
    return mb.real_div(x=x, y=mb.reduce_max(x=mb.abs(x=x), axes=[1], keep_dims=True))


@case("N1")
def residual_norm(bad):
    def body(x):
        residual = mb.add(x=x, y=mb.relu(x=x))
        return squaring_norm(residual if bad else over_largest(residual))

    return on(IMAGE, body)


@case("N1-magnitude")
def square_without_norm(bad):
    return on(IMAGE, lambda x: (mb.reduce_mean if bad else mb.sqrt)(x=mb.mul(x=x, y=x)))


@case("N2")
def head_norm(bad):
    def body(x):
        x = mb.conv(x=x, weight=noise(8, 8, 1, 1))
        doubled = mb.concat(values=[x, mb.mul(x=x, y=HALF(-1))], axis=1)
        return squaring_norm(x) if bad else mb.layer_norm(x=doubled, axes=[1], epsilon=HALF(1e-5))

    return on(IMAGE, body)


@case("N3")
def scaled_norm(bad):
    return on(IMAGE, lambda x: squaring_norm(over_largest(x) if bad else x))


@case("N5")
def softplus(bad):
    def stable(x):
        tail = mb.add(x=mb.exp(x=mb.mul(x=mb.abs(x=x), y=HALF(-1))), y=HALF(1))
        return mb.add(x=mb.relu(x=x), y=mb.log(x=tail, epsilon=HALF(0)))

    return on((8,), lambda x: mb.softplus(x=x) if bad else stable(x))


@case("N6")
def log_sum_exp(bad):
    return on(
        (2, 8), lambda x: mb.reduce_log_sum_exp(x=x if bad else mb.sub(x=x, y=mb.reduce_max(x=x)), axes=[1])
    )


@case("N7")
def silu(bad):
    return on((8,), lambda x: mb.silu(x=x) if bad else mb.mul(x=x, y=mb.tanh(x=x)))


@case("N7-fused")
def sigmoid_product(bad):
    return on((8,), lambda x: mb.mul(x=x if bad else mb.relu(x=x), y=mb.sigmoid(x=x)))


@case("N9")
def attention(bad):
    def body(x):
        if bad:
            return mb.scaled_dot_product_attention(query=x, key=x, value=x)
        return mb.matmul(x=mb.softmax(x=mb.matmul(x=x, y=x, transpose_y=True)), y=x)

    return on(STATE, body)


@case("N10")
def mask(bad):
    return on((2,), lambda x: mb.add(x=x, y=HALF([0, -np.inf if bad else -1e4])))


@case("N10-sum")
def two_masks(bad):
    values = HALF([0, -40000 if bad else -1e4])
    return on((2,), lambda x: mb.add(x=mb.add(x=x, y=values), y=values))


@case("N11")
def softmax(bad):
    return on(
        (8,), lambda x: mb.real_div(x=(e := mb.exp(x=x)), y=mb.reduce_sum(x=e)) if bad else mb.softmax(x=x)
    )


@case("N12")
def projection(bad):
    if bad:
        return on((1, 8), lambda x: mb.linear(x=x, weight=noise(8, 8)))
    return on(IMAGE, lambda x: mb.conv(x=x, weight=noise(8, 8, 1, 1)))


def indexed(body, *shape):
    return build(body, x=tensor(*shape), i=tensor(1, dtype=types.int32))


@case("N13")
def scatter(bad):
    return indexed(
        lambda x, i: mb.scatter(data=x, indices=i, updates=noise(1)) if bad else mb.gather(x=x, indices=i), 8
    )


@case("N13-gather")
def late_gather(bad):
    def body(x, i):
        if bad:
            return mb.gather(x=mb.matmul(x=x, y=noise(8, 8)), indices=i)
        return mb.matmul(x=mb.gather(x=x, indices=i), y=noise(8, 8))

    return indexed(body, 4, 8)


@case("N14")
def short_ids(bad):
    return indexed(lambda x, i: mb.gather(x=noise(32768 + bad, 1), indices=mb.cast(x=i, dtype="int16")), 1)


@case("N14-half")
def half_ids(bad):
    return on((1,), lambda x: mb.gather(x=noise(2049 + bad, 1), indices=mb.cast(x=x, dtype="int32")))


@case("N14-angles")
def angles(bad):
    return indexed(lambda x, i: mb.cos(x=mb.mul(x=mb.cast(x=i, dtype="fp16") if bad else x, y=noise(8))), 1)


@case("N15")
def argmax(bad):
    return on((1, 49152) if bad else (3, 16384), lambda x: mb.reduce_argmax(x=x, axis=1))


@case("N16")
def offset_slice(bad):
    return on(STATE, lambda x: mb.relu(x=mb.slice_by_size(x=x, begin=[0, 0, 1, int(bad)], size=[1, 2, 4, 4])))


@case("N16-rotary")
def halves(bad):
    def body(x):
        first, second = mb.split(x=x, num_splits=2, axis=-1)
        return (
            mb.mul(x=first, y=second)
            if bad
            else mb.concat(values=[mb.mul(x=second, y=HALF(-1)), first], axis=-1)
        )

    return on(STATE, body)


@case("N17")
def depthwise(bad):
    groups = 1024 if bad else 512
    return on((1, groups, 1, 4), lambda x: mb.conv(x=x, weight=noise(groups, 1, 1, 4), groups=groups))


@case("N18")
def branch(bad):
    def body(x):
        test = mb.greater(x=mb.reduce_sum(x=x), y=HALF(0))
        if bad:
            return mb.cond(pred=test, _true_fn=lambda: mb.relu(x=x), _false_fn=lambda: mb.tanh(x=x))
        return mb.select(cond=test, a=mb.relu(x=x), b=mb.tanh(x=x))

    return on((8,), body)


def palette(bits=4, groups=(1, 1), width=1, shape=(8, 8), seed=0, dtype=HALF):
    codes = np.zeros(
        (shape[0] // width, shape[1], 1, 1), types.nptype_from_builtin(types.string_to_builtin(f"uint{bits}"))
    )
    table = noise(*groups, 1, 1, 1 << bits, width, seed=seed).astype(dtype)
    return mb.constexpr_lut_to_dense(
        indices=codes, lut=table, vector_axis=0 if width > 1 else None, name="palette"
    )


def scaled(data, blocks=1):
    return mb.constexpr_blockwise_shift_scale(data=data, scale=noise(8, blocks, 1, 1))


def integers(name):
    return np.ones((8, 8, 1, 1), types.nptype_from_builtin(types.string_to_builtin(name)))


def projected(weight):
    return on(IMAGE, lambda x: mb.conv(x=x, weight=weight()))


CASES |= {
    "Q1": lambda bad: projected(lambda: palette(bits=6 if bad else 4)),
    "Q2": lambda bad: projected(lambda: palette(groups=(4 if bad else 2, 1))),
    "Q3": lambda bad: projected(lambda: palette(groups=(1, 2) if bad else (2, 1))),
    "Q3-scales": lambda bad: projected(lambda: scaled(palette(), 2 if bad else 1)),
    "Q4": lambda bad: projected(lambda: scaled(integers("int4"), 2 if bad else 1)),
    "Q5": lambda bad: projected(lambda: scaled(integers("int4" if bad else "int8"))),
    "Q6": lambda bad: projected(lambda: scaled(palette()) if bad else palette()),
    "Q7": lambda bad: projected(lambda: palette(width=2 if bad else 1)),
    "Q8": lambda bad: projected(lambda: scaled(palette(dtype=np.int8 if bad else HALF))),
}


@case("Q3-matmul")
def matmul_groups(bad):
    def body(x):
        codes = np.zeros((8, 8), np.uint8)
        weight = mb.constexpr_lut_to_dense(indices=codes, lut=noise(2, 1, 256, 1))
        return mb.matmul(x=x, y=weight, transpose_y=not bad)

    return on((1, 8), body)


@case("Q8-activations")
def quantised_activations(bad):
    return on(
        (8,),
        lambda x: (
            mb.dequantize(input=mb.quantize(input=x, scale=HALF(1), output_dtype="int8"), scale=HALF(1))
            if bad
            else mb.relu(x=x)
        ),
    )


@case("Q8-depthwise")
def palettised_kernel(bad):
    return on(
        IMAGE, lambda x: mb.conv(x=x, weight=palette(shape=(8, 1 if bad else 8)), groups=8 if bad else 1)
    )


@case("Q9")
def two_fits(bad):
    def fitted(seed):
        return on((1, 64, 1, 1), lambda x: mb.conv(x=x, weight=palette(8, shape=(64, 64), seed=seed)))

    return [fitted(0), fitted(int(bad))]


@case("Q10")
def sharing(bad):
    def dense(seed):
        return on((1, 256, 1, 1), lambda x: mb.conv(x=x, weight=noise(256, 256, 1, 1, seed=seed)))

    return [dense(0), dense(int(not bad))]


def save(made, folder):
    """A list is the functions of one package."""
    folder.mkdir()
    if isinstance(made, Sketch):
        return made.save(folder)
    path = folder / "model.mlpackage"
    if isinstance(made, list):
        functions = ct.utils.MultiFunctionDescriptor()
        for number, each in enumerate(made):
            functions.add_function(str(save(each, folder / str(number))), "main", f"function_{number}")
        functions.default_function_name = "function_0"
        ct.utils.save_multifunction(functions, str(path))
        return path
    ct.convert(
        made.program,
        inputs=made.inputs or None,
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT32,  # which leaves every type as it was built
        pass_pipeline=ct.PassPipeline.EMPTY,
        skip_model_load=True,
    ).save(str(path))
    return path

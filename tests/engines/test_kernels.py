"""The compiled loops, through saved packages, against products in float64."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coremill import CoremillError
from coremill.engines.interpreter import compiled, constants, planning
from coremill.engines.interpreter.constants import Folded
from coremill.engines.interpreter.kernels import jit, vectors
from coremill.engines.interpreter.ops import OPS
from coremill.formats import mil
from tests.support.programs import FP16, FP32, INT32, Sketch

pytestmark = pytest.mark.skipif(not jit.host().is_supported, reason="the processor lacks AVX2")

ROWS, COLUMNS = 44, 128  # the rows fill no whole number of tiles


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(planning, "LARGE_MODEL", 0)


@pytest.fixture
def stays_packed(monkeypatch):
    monkeypatch.setattr(Folded, "array", lambda self: pytest.fail("the weight was made dense"))


def plain(dtype):
    def make(sketch, rng, shape):
        weight = rng.normal(size=shape).astype(dtype)
        return weight, weight

    return make


def palette(bits, groups, dtype=np.float16):
    def make(sketch, rng, shape):
        codes = rng.integers(1 << bits, size=shape, dtype=np.uint8)
        tables = rng.normal(size=(groups, 1 << bits)).astype(dtype)
        weight = sketch.op(
            "constexpr_lut_to_dense",
            shape,
            mil.DataType.of(tables.dtype),
            indices=mil.Immediate(codes, mil.DataType(f"uint{bits}")),
            lut=tables.reshape(groups, *[1] * (len(shape) - 1), -1, 1),
        )
        return weight, np.stack([tables[row * groups // ROWS][codes[row]] for row in range(ROWS)])

    return make


def affine(name, low, high, blocks, has_offsets=True):
    def make(sketch, rng, shape):
        dtype, per_block = mil.DataType(name), (ROWS, blocks, *shape[2:])
        steps, offset = (rng.integers(low, high, size).astype(dtype.numpy) for size in (shape, per_block))
        offset *= has_offsets
        scale = rng.uniform(0.01, 0.02, per_block).astype(np.float16)
        data, shift = mil.Immediate(steps, dtype), mil.Immediate(offset, dtype)
        weight = sketch.op("constexpr_blockwise_shift_scale", shape, data=data, scale=scale, offset=shift)
        width = COLUMNS // blocks
        return weight, (steps.astype(float) - offset.repeat(width, 1)) * scale.repeat(width, 1)

    return make


WEIGHTS = {
    "fp16": plain(np.float16),
    "fp32": plain(np.float32),
    **{f"palette{bits}": palette(bits, 11) for bits in (1, 2, 3, 4, 6, 8)},
    "one palette": palette(4, 1),
    "fp32 palette": palette(6, 4, np.float32),
    "small fp32 palette": palette(4, 4, np.float32),
    "int8 rows": affine("int8", -128, 128, 1),
    "int8 rows without offsets": affine("int8", -128, 128, 1, has_offsets=False),
    "uint8 blocks": affine("uint8", 0, 256, 2),
    "int4 blocks": affine("int4", -8, 8, 4),
    "uint4 rows": affine("uint4", 0, 16, 1),
}


@pytest.mark.parametrize("tokens", [1, 19, 530])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_pointwise_conv_reads_each_stored_form(kind, tokens, tmp_path, stays_packed):
    sketch, rng = Sketch(), np.random.default_rng(0)
    weight, dense = WEIGHTS[kind](sketch, rng, (ROWS, COLUMNS, 1, 1))
    x, bias = rng.normal(size=(1, COLUMNS, 1, tokens)).astype(np.float32), rng.normal(size=ROWS)
    y = sketch.op(
        "conv", (1, ROWS, 1, tokens), FP32, x=sketch.input("x", x.shape, FP32), weight=weight, bias=bias
    )
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    expected = dense[:, :, 0, 0].astype(float) @ x[0, :, 0] + bias[:, None]
    np.testing.assert_allclose(result[0, :, 0], expected, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 48, 96, 700])
@pytest.mark.parametrize(("bits", "columns", "room"), [(4, 96, 0), (8, 96, 0), (8, 96, 1 << 20), (8, 128, 0)])
def test_each_tile_and_each_way_to_read_a_palette(
    bits, columns, room, tokens, tmp_path, monkeypatch, stays_packed
):
    """96 columns are too few for AVX-512's palettes. With room, a slow one is copied to fp16."""
    monkeypatch.setattr(constants, "_DECODED_BYTES", room)
    sketch, rng = Sketch(), np.random.default_rng(0)
    weight, dense = palette(bits, 11)(sketch, rng, (ROWS, columns))
    x = rng.normal(size=(tokens, columns)).astype(np.float32)
    y = sketch.op("linear", (tokens, ROWS), FP32, x=sketch.input("x", x.shape, FP32), weight=weight)
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    np.testing.assert_allclose(result, x @ dense.T.astype(float), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "area", "taps", "dilation", "pad"),
    [
        ("fp16", (1, 37), 11, 5, (25, 25)),
        ("palette4", (1, 48), 3, 1, (0, 0)),
        ("fp32", (1,), 4, 2, (1, 5)),
        ("fp16", (1, 1101), 3, 3, (3, 3)),
    ],
)
def test_a_conv_along_time_reads_its_taps_in_place(kind, area, taps, dilation, pad, tmp_path, stays_packed):
    sketch, rng, ones = Sketch(), np.random.default_rng(0), [1] * (len(area) - 1)
    weight, dense = WEIGHTS[kind](sketch, rng, (ROWS, COLUMNS, *ones, taps))
    x = rng.normal(size=(1, COLUMNS, *area)).astype(np.float32)
    padded = np.pad(x.reshape(COLUMNS, -1), [(0, 0), pad]).astype(float)
    steps = padded.shape[1] - (taps - 1) * dilation
    expected = sum(
        dense[..., tap].reshape(ROWS, -1) @ padded[:, tap * dilation :][:, :steps] for tap in range(taps)
    )
    settings = {"dilations": [*ones, dilation], "pad_type": "custom", "pad": [*[0, 0] * len(ones), *pad]}
    port = sketch.input("x", x.shape, FP32)
    y = sketch.op("conv", (1, ROWS, *ones, steps), FP32, x=port, weight=weight, **settings)
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    np.testing.assert_allclose(result.reshape(ROWS, steps), expected, atol=3e-4)


@pytest.mark.parametrize("kind", ["fp16", "palette4", "int8 rows"])
def test_linear_matmul_gather_and_the_observer_read_packed_weights(kind, tmp_path, stays_packed):
    sketch, rng = Sketch(), np.random.default_rng(1)
    weight, dense = WEIGHTS[kind](sketch, rng, (ROWS, COLUMNS))
    x, ids = sketch.input("x", (2, 3, COLUMNS), FP32), sketch.input("ids", (1, 3), INT32)
    model = sketch.returns(
        linear=sketch.op("linear", (2, 3, ROWS), FP32, x=x, weight=weight),
        matmul=sketch.op("matmul", (2, 3, ROWS), FP32, x=x, y=weight, transpose_y=True),
        rows=sketch.op("gather", (1, 3, COLUMNS), FP32, x=weight, indices=ids, axis=0),
    ).model(tmp_path)
    given, seen = {"x": rng.normal(size=(2, 3, COLUMNS)), "ids": [[5, -1, 0]]}, []
    outputs = model.predict(given, observer=lambda op, results: seen.append(results[0]))
    for name in ("linear", "matmul"):
        np.testing.assert_allclose(outputs[name], given["x"] @ dense.T, atol=1e-4)
    np.testing.assert_allclose(outputs["rows"][0], dense[[5, -1, 0]], atol=1e-6)
    if kind != "fp16":
        np.testing.assert_allclose(seen[0], dense, atol=1e-6)
    with pytest.raises(CoremillError, match=r"gather.*out of range for 44 rows"):
        model.predict(given | {"ids": [[0, 0, ROWS]]})


def test_fp16_rounds_dequantized_weights_before_the_product(tmp_path, stays_packed):
    sketch, rng = Sketch(), np.random.default_rng(2)
    weight, dense = WEIGHTS["int8 rows"](sketch, rng, (ROWS, COLUMNS))
    y = sketch.op("linear", (COLUMNS, ROWS), FP32, x=sketch.input("x", (COLUMNS, COLUMNS)), weight=weight)
    result = sketch.returns(y=y).model(tmp_path, "fp16").predict({"x": np.eye(COLUMNS)})["y"]
    np.testing.assert_array_equal(result, dense.T.astype(np.float16))


@pytest.mark.parametrize("settings", [{"strides": [1, 2]}, {"pad_type": "custom", "pad": [0, 0, 1, 0]}])
def test_a_stride_or_padding_is_not_taken_for_a_pointwise_conv(settings, tmp_path):
    sketch, rng = Sketch(), np.random.default_rng(3)
    weight, x = rng.normal(size=(ROWS, COLUMNS, 1, 1)), rng.normal(size=(1, COLUMNS, 1, 4))
    full = weight[:, :, 0, 0] @ x[0, :, 0]
    expected = full[:, ::2] if "strides" in settings else np.pad(full, [(0, 0), (1, 0)])
    port = sketch.input("x", x.shape, FP32)
    y = sketch.op("conv", (1, ROWS, 1, expected.shape[1]), FP32, x=port, weight=weight, **settings)
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    np.testing.assert_allclose(result[0, :, 0], expected, atol=1e-4)


def test_threads_of_the_caller_can_share_a_model(tmp_path):
    sketch, rng = Sketch(), np.random.default_rng(4)
    weight = rng.normal(size=(1000, 512)).astype(np.float16)
    y = sketch.op("linear", (1000,), x=sketch.input("x", (512,)), weight=weight)
    model = sketch.returns(y=y).model(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        columns = list(threads.map(lambda x: model.predict({"x": x})["y"], np.eye(512)))
    np.testing.assert_array_equal(columns, weight.T)


@pytest.mark.parametrize(("queries", "keys"), [(3, 64), (4, 133), (1, 71), (35, 200), (259, 21), (256, 150)])
@pytest.mark.parametrize("stored", [FP32, FP16])
def test_attention(queries, keys, stored, tmp_path, monkeypatch):
    for name in ("matmul", "softmax"):
        monkeypatch.setattr(OPS[name], "function", lambda **_: pytest.fail("the plain op ran"))
    monkeypatch.setattr(compiled, "_WORTH_COMPILING", 0)
    sketch, rng = Sketch(), np.random.default_rng(6)
    given = {name: rng.normal(size=(1, 3, n, 64)) for name, n in {"q": queries, "k": keys, "v": keys}.items()}
    given["mask"] = np.where(rng.random((queries, keys)) < 0.2, [[-1e4, -np.inf][queries % 2]], 0)
    given["mask"][0, -1] = 20  # the last key counts once, and only in its own row
    given |= {name: given[name].astype(stored.numpy) for name in "kv"}
    q, k, v, mask = (
        sketch.input(name, value.shape, stored if name in "kv" else FP32) for name, value in given.items()
    )
    shape = (1, 3, queries, keys)
    scores = sketch.op(
        "add", shape, FP32, x=sketch.op("matmul", shape, FP32, x=q, y=k, transpose_y=True), y=mask
    )
    weights = sketch.op("softmax", shape, FP32, x=scores, axis=-1)
    model = sketch.returns(weights=weights, y=sketch.op("matmul", q.type.shape, FP32, x=weights, y=v)).model(
        tmp_path
    )
    exact = np.exp(given["q"] @ given["k"].mT + given["mask"])
    exact /= exact.sum(-1, keepdims=True)
    outputs = model.predict(given)
    np.testing.assert_allclose(outputs["weights"], exact, rtol=5e-5, atol=1e-36)
    np.testing.assert_allclose(outputs["y"], exact @ given["v"], atol=2e-5)
    for broken in (np.nan, np.inf):
        given["mask"][0, 5] = broken
        assert np.isnan(model.predict(given)["y"][:, :, 0]).all()


@pytest.mark.parametrize("order", [("product", "sum"), ("sum", "product")])
def test_an_fp16_input_serves_a_product_and_another_op_in_either_order(order, tmp_path):
    sketch, rng = Sketch(), np.random.default_rng(7)
    given = {
        "q": rng.normal(size=(1, 64)).astype(np.float16),
        "k": rng.normal(size=(40, 64)).astype(np.float16),
    }
    q, k = (sketch.input(name, value.shape) for name, value in given.items())
    ops = {
        "product": lambda: sketch.op("matmul", (1, 40), x=q, y=k, transpose_y=True),
        "sum": lambda: sketch.op("reduce_sum", (40,), x=k, axes=[1]),
    }
    outputs = sketch.returns(**{name: ops[name]() for name in order}).model(tmp_path).predict(given)
    exact = given["k"].astype(float)
    np.testing.assert_allclose(outputs["product"], given["q"] @ exact.T, atol=2e-5)
    np.testing.assert_allclose(outputs["sum"], exact.sum(1), atol=2e-5)


def test_gelu(tmp_path, monkeypatch):
    monkeypatch.setattr(OPS["gelu"], "function", lambda **_: pytest.fail("the plain op ran"))
    sketch, x = Sketch(), np.append(np.linspace(-12, 12, 40_000), [1e-6, 6e4, -6e4]).astype(np.float32)
    y = sketch.op("gelu", x.shape, FP32, x=sketch.input("x", x.shape, FP32), mode="EXACT")
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(
        sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"], expected, 1e-6, 5e-7
    )


@pytest.mark.parametrize("largest", [1e-3, 10, 9.9e4, 1e30])
def test_sine(largest, tmp_path, monkeypatch):
    monkeypatch.setattr(OPS["sin"], "function", lambda **_: pytest.fail("the plain op ran"))
    sketch, x = Sketch(), np.linspace(-largest, largest / 2, 40_001, dtype=np.float32)
    y = sketch.op("sin", x.shape, FP32, x=sketch.input("x", x.shape, FP32))
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    np.testing.assert_allclose(result, list(map(math.sin, x.tolist())), 3e-7, 1e-9)


@pytest.mark.parametrize("tokens", [1, 5, 32])
def test_layer_norm(tokens, tmp_path):
    sketch, x = Sketch(), np.random.default_rng(5).normal(3, 0.1, (1, 96, 1, tokens)).astype(np.float16)
    y = sketch.op("layer_norm", x.shape, FP16, x=sketch.input("x", x.shape), axes=[1], epsilon=0.01)
    exact = x.astype(float)
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    np.testing.assert_allclose(result, (exact - exact.mean(1)) / np.sqrt(exact.var(1) + 0.01), atol=1e-5)


def test_every_half_widens_and_rounds_as_numpy_does():
    halves = np.arange((1 << 16) - 3, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(vectors.widen(halves), halves.astype(np.float32))
        between = halves.astype(np.float32) * np.float32(1 + 2**-11)
        expected = between.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(vectors.half_rounder(0.0)(between.copy()), expected)
    flushed = np.where(np.abs(expected) < 2**-14, 0, expected)
    np.testing.assert_array_equal(vectors.half_rounder(2**-14)(between.copy()), flushed)

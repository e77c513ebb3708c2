"""Functions that run as one call into machine code, through saved packages, against transformers and float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import coremill
from coremill.bundle import open_runner
from coremill.engines.interpreter import engine, planning
from coremill.engines.interpreter.kernels import jit
from coremill.runtime.runner import HostState
from coremill.runtime.step import Step, Tokens
from tests.support.architectures import MODELS as ARCHITECTURES
from tests.support.architectures import mostly_slow
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.converting import convert_plain
from tests.support.embedders import assert_same_vectors, save_bare
from tests.support.parity import assert_close
from tests.support.programs import FP16, FP32, INT32, Sketch

pytestmark = pytest.mark.skipif(not jit.host().is_supported, reason="the processor lacks AVX2")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
}
CONTEXT, BATCH = 64, 16


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(planning, "LARGE_MODEL", 0)


@pytest.fixture
def only_tapes(monkeypatch):
    def make_schedule(function, *rest):
        is_token_table = [port.name for port in function.inputs] == ["input_ids"]  # its shape is flexible
        assert is_token_table, f"{function.name} ran op by op"
        return planning.make_schedule(function, *rest)

    monkeypatch.setattr(engine, "make_schedule", make_schedule)


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_a_decoder_matches_transformers(family, tmp_path, request):
    ids = random_ids(CONTEXT)
    expected = reference_logits(save_tiny(tmp_path, family, **SIZES, **MODELS[family]), ids)
    options = {"context": CONTEXT, "batch": BATCH, "cache": "state", "precision": "fp32"}
    bundle = coremill.load(convert_plain(tmp_path, tmp_path / "bundle", **options).path)
    halves = convert_plain(tmp_path, tmp_path / "halves", **options | {"precision": "fp16"}).path
    request.getfixturevalue("only_tapes")
    starts = (0, 1, BATCH - 1, BATCH, BATCH + 1, CONTEXT - 2)
    with ThreadPoolExecutor(3) as threads:
        for start, logits in zip(starts, threads.map(lambda n: bundle.logits(ids, n), starts), strict=True):
            assert_close(logits, expected[start:], 1e-4)
    assert_close(coremill.load(halves, "fp16").logits(ids, BATCH + 1), expected[BATCH + 1 :])


@pytest.mark.parametrize(
    ("engine_name", "options"),
    [
        ("portable", {"int8": True}),
        pytest.param("fp16", {"int8": True}, marks=pytest.mark.slow),
        pytest.param("portable", {"lut": 4}, marks=pytest.mark.slow),
        pytest.param("portable", {"lut": 6, "step": BATCH}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_row_is_the_same_to_the_bit_whatever_shares_its_step(engine_name, options, tmp_path, only_tapes):
    save_tiny(tmp_path, "qwen3", **SIZES | {"intermediate_size": 128})
    path = convert_plain(tmp_path, tmp_path / "bundle", context=CONTEXT, batch=BATCH, **options).path
    runner, ids, found = open_runner(path, engine_name), random_ids(24), []
    for count in (1, 2, 3, 8):
        state = HostState()
        parts = (Tokens.of(ids).cut(slot, slot + count) for slot in range(0, len(ids), count))
        width = runner.manifest.plans["decode"].tokens
        rows = [
            runner.run("decode", Step.padded(p, width, int(p.positions[0, 0])), state).logits for p in parts
        ]
        assert len(rows[0]) == {3: 4}.get(count, count)
        found.append(np.concatenate([each[:count] for each in rows]))
    assert all(np.array_equal(each, found[0]) for each in found)


@pytest.mark.parametrize("cache", ["state", "io"])
@pytest.mark.parametrize("family", mostly_slow(["gemma4", "gemma3", "phi3-longrope", "qwen2"], quick=[]))
def test_padding_is_skipped_in_any_graph_of_attention(family, cache, tmp_path):
    model_type, settings = ARCHITECTURES[family]
    ids = random_ids(30)
    expected = reference_logits(save_tiny(tmp_path, model_type, **settings), ids)
    runner = open_runner(convert_plain(tmp_path, tmp_path / "b", context=44, chunks=2, cache=cache).path)
    state, slot = HostState(), 0
    for count in (1, 2, 4, 8, 4, 1, 2, 8):
        step = Step.padded(Tokens.of(ids).cut(slot, slot + count), 8, slot)
        assert_close(runner.run("decode", step, state).logits, expected[slot : slot + count])
        slot += count


@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_anemll_s_forms_match_transformers(family, kv_heads, tmp_path, request):
    ids, sizes = random_ids(CONTEXT), SIZES | {"num_key_value_heads": kv_heads}
    expected = reference_logits(save_tiny(tmp_path, family, **sizes), ids)
    options = {"context": CONTEXT, "batch": BATCH, "layout": "anemll"}
    bundle = coremill.load(convert_plain(tmp_path, tmp_path / "bundle", **options).path)
    request.getfixturevalue("only_tapes")
    for start in (0, BATCH, 2 * BATCH + 1):
        assert_close(bundle.logits(ids, start), expected[start:], 5e-3)


def test_an_encoder_matches_transformers(tmp_path, request):
    source = save_bare(tmp_path / "source", "bert", hidden_size=64, intermediate_size=96)
    options = {"pooling": "mean", "precision": "fp32"}
    bundle = coremill.load(convert_plain(source, tmp_path / "bundle", **options).path)
    request.getfixturevalue("only_tapes")
    texts, model = (
        ["a b c " * count for count in (0, 4, 5, 15)],
        transformers.AutoModel.from_pretrained(source),
    )
    with torch.no_grad():
        expected = [model(torch.tensor([bundle.encode(text)]))[0][0].mean(0) for text in texts]
    assert_same_vectors(bundle.embed(texts), np.stack(expected))


def attention(queries, keys, folder):
    sketch, shape = Sketch(), (1, 3, queries, keys)
    q, k, v = (
        sketch.input(name, (1, 3, n, 24), FP32) for name, n in {"q": queries, "k": keys, "v": keys}.items()
    )
    scores = sketch.op("matmul", shape, FP32, x=q, y=k, transpose_y=True)
    masked = sketch.op("add", shape, FP32, x=scores, y=sketch.input("mask", shape[2:], FP32))
    weights = sketch.op("softmax", shape, FP32, x=masked, axis=-1)
    return sketch.returns(y=sketch.op("matmul", q.type.shape, FP32, x=weights, y=v)).model(folder)


@pytest.mark.parametrize("hidden", [-3e4, -np.inf, -3.0])
@pytest.mark.parametrize("queries", [1, 5, 32])
def test_attention_passes_over_only_the_keys_that_are_hidden(queries, hidden, tmp_path, only_tapes):
    rng, keys, model = np.random.default_rng(0), np.arange(96), attention(queries, 96, tmp_path)
    given = {name: rng.normal(size=(1, 3, n, 24)) for name, n in {"q": queries, "k": 96, "v": 96}.items()}
    for first, count in ((0, 1), (0, 96), (7, 2), (8, 8), (23, 18), (63, 33)):
        distance = keys - first - np.arange(queries)[:, None]
        given["mask"] = np.where((distance >= 0) & (distance < count), 0, hidden)
        exact = (
            torch.softmax(torch.tensor(given["q"] @ given["k"].mT + given["mask"]), -1).numpy() @ given["v"]
        )
        np.testing.assert_allclose(model.predict(given)["y"], exact, atol=2e-5)
    given["q"][0, 1, 0, 0] = np.nan
    assert np.isnan(model.predict(given)["y"]).any(-1).nonzero()[1].tolist() == [1]


@pytest.mark.parametrize(
    ("op", "settings", "reference"),
    [
        ("tanh", {}, torch.tanh),
        ("silu", {}, torch.nn.SiLU()),
        ("gelu", {"mode": "EXACT"}, torch.nn.GELU()),
        ("gelu", {"mode": "TANH_APPROXIMATION"}, torch.nn.GELU("tanh")),
    ],
)
def test_activations(op, settings, reference, tmp_path, only_tapes):
    sizes = np.geomspace(1e-9, 6e4, 1000)
    sketch, x = Sketch(), np.concatenate([sizes, -sizes, [0, np.nan]]).astype(np.float32)
    y = sketch.op(op, x.shape, FP32, x=sketch.input("x", x.shape, FP32), **settings)
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    floor = 0 if op == "tanh" else 5e-7
    np.testing.assert_allclose(result, reference(torch.tensor(x).double()), rtol=1e-6, atol=floor)


@pytest.mark.parametrize("shape", [(2, 3, 5), (6, 70, 50)], ids=["small", "shared among threads"])
def test_views_and_broadcasts(shape, tmp_path, only_tapes):
    sketch, rng, (a, b, c) = Sketch(), np.random.default_rng(1), shape
    given = {"x": rng.normal(size=(c, a, b)), "row": rng.normal(size=c), "column": rng.uniform(1, 2, (b, 1))}
    x, row, column = (sketch.input(name, value.shape, FP32) for name, value in given.items())
    turned = sketch.op("transpose", shape, FP32, x=x, perm=[1, -1, 0])
    moved = sketch.op("real_div", shape, FP32, x=sketch.op("sub", shape, FP32, x=row, y=turned), y=column)
    both = sketch.op("concat", (a, b, 2 * c), FP32, values=(moved, turned), axis=-1, interleave=False)
    bounds = {"begin": [1, 0, -1], "end": [a, b, 0], "stride": [1, 1, -2]}
    cut = sketch.op("slice_by_index", (a - 1, b, c), FP32, x=both, **bounds)
    flat = sketch.op("reshape", (a - 1, b * c), FP32, x=cut, shape=[a - 1, -1])
    outputs = sketch.returns(flat=flat, turned=turned).model(tmp_path).predict(given)
    turned = given["x"].transpose(1, 2, 0)
    both = np.concatenate([(given["row"] - turned) / given["column"], turned], -1)
    np.testing.assert_allclose(outputs["flat"], both[1:, :, :0:-2].reshape(a - 1, -1), atol=1e-6)
    np.testing.assert_allclose(outputs["turned"], turned, atol=1e-6)


@pytest.mark.parametrize("shape", [(4, 6, 5), (2, 2, 1, 30), (24, 5), (4, 3, 10), (120,), (8, 15)])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_a_transposed_value_keeps_its_order_in_another_shape(order, shape, tmp_path, only_tapes):
    sketch, x = Sketch(), np.arange(120.0).reshape(np.take((4, 6, 5), np.argsort(order)))
    turned = sketch.op("transpose", (4, 6, 5), FP32, x=sketch.input("x", x.shape, FP32), perm=list(order))
    y = sketch.op("add", shape, FP32, x=sketch.op("reshape", shape, FP32, x=turned, shape=list(shape)), y=1.0)
    result = sketch.returns(y=y).model(tmp_path).predict({"x": x})["y"]
    np.testing.assert_array_equal(result, x.transpose(order).reshape(shape) + 1)


def test_rows_are_looked_up_by_an_input_and_one_outside_the_table_is_an_error(tmp_path, only_tapes):
    sketch, table = Sketch(), np.arange(15, dtype=np.float32).reshape(5, 3)
    rows = sketch.op("gather", (2, 3), FP32, x=table, indices=sketch.input("ids", (2,), INT32), axis=0)
    y = sketch.op("mul", (2, 3), FP32, x=rows, y=sketch.input("x", (3,), FP32))
    model = sketch.returns(y=y).model(tmp_path)
    assert model.predict({"ids": [4, 1], "x": [1, 0, -1]})["y"].tolist() == [[12, 0, -14], [3, 0, -5]]
    with pytest.raises(coremill.CoremillError, match="gather"):
        model.predict({"ids": [5, 1], "x": [1, 0, -1]})


@pytest.mark.parametrize(("engine_name", "smallest"), [("fp16", 0), ("ane-sim", 2**-14)])
def test_each_result_is_rounded(engine_name, smallest, tmp_path, only_tapes):
    sketch, rng = Sketch(), np.random.default_rng(2)
    given = (rng.normal(size=(16, 32)) * np.geomspace(1e-6, 1e3, 16)[:, None]).astype(np.float32)
    weight = rng.normal(size=(32, 32)).astype(np.float16)
    x = sketch.op("cast", (16, 32), FP16, x=sketch.input("x", (16, 32), FP32), dtype="fp16")
    results = {
        "cast": x,
        "mul": sketch.op("mul", (16, 32), x=x, y=x),
        "linear": sketch.op("linear", (16, 32), x=x, weight=weight, bias=weight[0]),
        "matmul": sketch.op("matmul", (16, 16), x=x, y=x, transpose_y=True),
        "softmax": sketch.op("softmax", (16, 32), x=x, axis=-1),
        "norm": sketch.op("layer_norm", (16, 32), x=x, axes=[-1], epsilon=0.5),
    }

    def half(values):
        return (near := values.half().double()).masked_fill(near.abs() < smallest, 0)

    x, weight = half(torch.tensor(given)), torch.tensor(weight).double()
    norm = torch.nn.functional.layer_norm(x, [32], eps=0.5)
    exact = [x, x * x, x @ weight.T + weight[0], x @ x.T, x.softmax(-1), norm]
    ours = sketch.returns(**results).model(tmp_path, engine_name).predict({"x": given})
    assert np.isinf(ours["mul"]).any() and np.isinf(ours["matmul"]).any()
    for name, values in zip(results, exact, strict=True):
        expected = half(values).numpy()
        np.testing.assert_allclose(ours[name], expected, rtol=2**-10, atol=2**-24, err_msg=name)
        assert np.mean(ours[name] == expected) > 0.99, (
            name
        )  # a sum in fp32 may fall on the other side of a tie


def test_a_fault_of_the_neural_engine_is_still_imitated(tmp_path):
    sketch = Sketch()
    model = sketch.returns(y=sketch.op("silu", (16,), x=sketch.input("x", (16,)))).model(tmp_path, "ane-sim")
    np.testing.assert_allclose(model.predict({"x": np.zeros(16)})["y"], -1e-3, rtol=1e-3)


@pytest.mark.parametrize(("shape", "dtype"), [((8,), FP32), ((1, 8), INT32)], ids=["a number", "integers"])
def test_a_scaled_product_that_is_not_attention_s_keeps_its_value(shape, dtype, tmp_path):
    sketch, result = Sketch(), shape[:-1] * 2
    x = sketch.input("x", shape, dtype)
    product = sketch.op("matmul", result, FP32, x=x, y=np.ones(shape), transpose_y=True)
    model = sketch.returns(y=sketch.op("mul", result, FP32, x=product, y=0.25)).model(tmp_path)
    assert model.predict({"x": np.arange(8).reshape(shape)})["y"].item() == 7


def writer(folder, returns_the_old_state=False):
    """It writes two values into a state of eight, at an index."""
    sketch = Sketch()
    state, index = sketch.state("cache", (8,)), sketch.input("index", (1,), INT32)
    before = sketch.op("reshape", (8,), x=sketch.read(state), shape=[8])
    bounds = {"begin": index, "end": sketch.op("add", (1,), INT32, x=index, y=[2])}
    new = sketch.op("slice_update", (8,), x=sketch.read(state), update=sketch.input("new", (2,)), **bounds)
    sketch.write(state, new)
    doubled = sketch.op(
        "mul", (8,), x=before if returns_the_old_state else sketch.read(state), y=np.float16(2)
    )
    return sketch.returns(doubled=doubled).model(folder)


def test_a_state_is_written_at_the_index(tmp_path, only_tapes):
    state = (model := writer(tmp_path)).make_state()
    outputs = [model.predict({"index": [at], "new": [1, 2]}, state)["doubled"] for at in (6, 0)]
    assert [each.tolist() for each in outputs] == [[0, 0, 0, 0, 0, 0, 2, 4], [2, 4, 0, 0, 0, 0, 2, 4]]


@pytest.mark.parametrize("index", [7, 1 << 30, -1])
def test_an_index_outside_the_state_is_an_error_and_writes_nothing(index, tmp_path):
    state = (model := writer(tmp_path)).make_state()
    with pytest.raises(coremill.CoremillError, match="slice_update"):
        model.predict({"index": [index], "new": [1, 2]}, state)
    assert not state.read_state("cache").any()


def test_a_value_that_was_read_before_a_write_keeps_its_contents(tmp_path):
    model = writer(tmp_path, returns_the_old_state=True)
    assert not model.predict({"index": [0], "new": [1, 2]}, model.make_state())["doubled"].any()


def test_a_wrong_declared_shape_is_named(tmp_path):
    sketch = Sketch()
    y = sketch.op("tanh", (64,), x=sketch.input("x", (16,)))
    z = sketch.op("add", (64,), x=y, y=sketch.input("other", (64,)))
    with pytest.raises(coremill.CoremillError, match="failed in op"):
        sketch.returns(z=z).model(tmp_path).predict({"x": np.ones(16), "other": np.ones(64)})

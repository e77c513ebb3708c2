"""The `anemll` layout's ops, against a list taken from what ANEMLL 0.3.4's converter wrote through coremltools 9.0.

Each entry is an op's kind and its result's shape. The models have two layers, a width of 64, 4 query heads,
2 KV heads of 32, an MLP of 128, a context of 512 and blocks of 64. The list departs from ANEMLL's in
one place, as the manual says: Llama's prefill keeps its last MLP.
"""

import numpy as np
import pytest

import coremill
from coremill.engines.interpreter.simplifying import simplified
from coremill.formats.coreml.reader import read_program
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "vocab_size": 512,
}
STATE = "4,2,512,32"


def guard(shape):
    return f"cast:{shape} cast:{shape} greater_equal:{shape} add:{shape} select:{shape} cast:{shape} "


def norm(outer, width):
    one, two = f"{outer},{width}", f"{outer},{2 * width}"
    return f"mul:{one} concat:{two} layer_norm:{two} slice_by_index:{one} mul:{one} "


def layer(model_type, t, is_first):
    is_block, is_qwen, rows = t > 1, model_type == "qwen3", f"1,{t},64"
    enter = norm(f"1,{t}", 64) + f"transpose:1,64,{t} expand_dims:1,64,1,{t} "
    convs = [f"conv:1,{32 * n},1,{t} " for n in (4, 2, 2)]
    shapes = [f"reshape:1,{n},32,{t} " if is_block else f"reshape:1,{n},1,32 " for n in (4, 2, 2)]
    ops = enter + "".join(convs + shapes if is_block else map(str.__add__, convs, shapes))
    turned = {n: f"transpose:1,{n},{t},32 " * is_block for n in (4, 2, 1)}
    if is_qwen:
        ops += "".join(turned[n] + norm(f"1,{n},{t}", 32) for n in (4, 2))
    for n in (4, 2):
        whole, half, starts = f"1,{n},{t},32", f"1,{n},{t},16", is_first and n == 4
        halves = f"slice_by_index:{half} " * 2
        if is_qwen:
            angle = turned[1] * starts
            ops += f"{angle}mul:{whole} {halves}mul:{half} concat:{whole} {angle}mul:{whole} add:{whole} "
        else:
            ops += turned[n] + halves + f"{turned[1]}slice_by_index:1,1,{t},16 " * 2 * starts
            ops += f"mul:{half} mul:{half} sub:{half} mul:{half} mul:{half} add:{half} concat:{whole} "
    ops += f"add:1 read_state:{STATE} " * is_first
    for before in ("", turned[2]):
        ops += f"concat:4 concat:4 {before}slice_update:{STATE} write_state: read_state:{STATE} "
    ops += "slice_by_index:1,2,512,32 squeeze:2,512,32 " * 2
    for is_reshaped in (True, is_qwen or not is_block):
        ops += "expand_dims:2,1,512,32 tile:2,2,512,32 " + "reshape:1,4,512,32 " * is_reshaped
    scores, one = f"1,4,{t},512", f"1,4,{t},1"
    ops += f"matmul:{scores} mul:{scores} add:{scores} "
    written_out = f"reduce_max:{one} sub:{scores} exp:{scores} reduce_sum:{one} real_div:{scores} "
    ops += f"softmax:{scores} " if is_qwen else written_out
    flat = f"reshape:4,{t},512 reshape:4,512,32 matmul:4,{t},32 reshape:1,4,{t},32 "
    ops += (flat if is_block else "matmul:1,4,1,32 ") + f"transpose:1,{t},4,32 reshape:1,{t},128 "
    ops += f"transpose:1,128,{t} conv:1,64,{t} transpose:{rows} " if is_qwen else f"linear:{rows} "
    inner = f"1,128,1,{t}"
    ops += f"add:{rows} {enter}conv:{inner} conv:{inner} silu:{inner} mul:{inner} conv:1,64,1,{t} "
    return ops + f"squeeze:1,64,{t} transpose:{rows} add:{rows} "


def chunk(model_type, t):
    angles = f"gather:1,{t},32 reshape:1,{t},1,32 "
    end = "slice_by_index:1,1,64" if t > 1 else norm("1,1", 64) + "identity:1"
    return (
        f"{guard(t)}{angles}cast:{t} {angles}{layer(model_type, t, True)}{layer(model_type, t, False)}{end}"
    )


def expected(model_type):
    pieces = 16 if model_type == "qwen3" else 8
    head = f"conv:1,{512 // pieces},1,1 squeeze:1,{512 // pieces},1 " * pieces
    return {
        ("embeddings", "main"): guard("1,None") + "gather:1,None,64",
        ("FFN_PF", "infer"): chunk(model_type, 1),
        ("FFN_PF", "prefill"): chunk(model_type, 64),
        ("lm_head", "main"): f"transpose:1,64,1 expand_dims:1,64,1,1 {head}"
        + f"transpose:1,1,{512 // pieces} " * pieces,
    }


def function_of(folder, part, name):
    return read_program(next(folder.glob(f"*_{part}*.mlpackage"))).functions[name]


def listed(function):
    return [
        f"{op.type}:{','.join(str(size) for result in op.outputs for size in result.type.shape)}"
        for op in function.operations
    ]


@pytest.fixture(scope="module", params=["llama", "qwen3"])
def converted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    model = save_tiny(folder / "model", request.param, **SIZES)
    convert_plain(folder / "model", folder / "bundle", layout="anemll")
    return request.param, folder / "bundle", model


def test_the_ops_are_anemll_s_in_kind_order_and_shape(converted):
    model_type, bundle, _ = converted
    for (part, name), ops in expected(model_type).items():
        assert listed(function_of(bundle, part, name)) == ops.split(), (part, name)


def test_the_interpreter_tiles_nothing_and_an_observer_still_sees_every_op(converted):
    _, bundle, _ = converted
    for name, tokens in (("infer", 1), ("prefill", 64)):
        function = function_of(bundle, "FFN_PF", name)
        assert not {"tile", "exp"} & {op.type for op in simplified(function, rounds=False).operations}
        model = coremill.Model(next(bundle.glob("*FFN_PF*")), name, "portable")
        inputs = {port.name: np.zeros(port.type.shape) for port in function.inputs}
        inputs["hidden_states"] = np.random.default_rng(0).standard_normal((1, tokens, 64))
        seen = []
        watched = model.predict(
            inputs, model.make_state(), observer=lambda op, _, seen=seen: seen.append(op.name)
        )
        assert seen == [op.name for op in function.operations]
        plain = model.predict(inputs, model.make_state())
        np.testing.assert_allclose(plain["output_hidden_states"], watched["output_hidden_states"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", {"attention_bias": True}, {"lut": 8, "calibrate": True}),
        ("qwen3", {"attention_bias": True, "head_dim": 16}, {"lut": 8, "calibrate": True}),
        ("llama", {"num_key_value_heads": 4}, {"int8": True}),
        ("phi3", {"partial_rotary_factor": 0.5, "hidden_size": 64}, {"batch": 1}),
        ("qwen2", {}, {"precision": "fp32", "fit_range": True}),
        ("qwen2", {"vocab_size": 33000}, {"context": 32800}),  # past what int16 indexes
    ],
)
def test_the_numbers_follow_transformers(model_type, settings, options, tmp_path):
    model = save_tiny(tmp_path / "model", model_type, **{"max_position_embeddings": 40000, **settings})
    convert_plain(
        tmp_path / "model", tmp_path / "out", layout="anemll", **{"context": 32, "batch": 8, **options}
    )
    ids = [*random_ids(19), model.config.vocab_size - 1]
    logits, wanted = (
        coremill.load(tmp_path / "out", "portable").logits(ids, 13),
        reference_logits(model, ids)[13:],
    )
    if options.keys() & {"lut", "int8"}:
        assert np.linalg.norm(logits - wanted) < 0.05 * np.linalg.norm(wanted)
    else:
        assert_close(logits, wanted)

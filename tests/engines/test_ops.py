"""Ops against torch, or against values worked by hand. Each goes through a saved package."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from coremill.engines.interpreter.ops import OPS
from coremill.formats import mil
from tests.support.programs import Sketch

RNG = np.random.default_rng(0)


def normal(*shape):
    return torch.tensor(RNG.normal(size=shape), dtype=torch.float32)


def whole(values):
    return torch.tensor(values, dtype=torch.int32)


X, Y, IMAGE, ROW, CHANNELS = normal(2, 3, 4), normal(3, 1), normal(2, 4, 6, 8), normal(4), normal(4)
POSITIVE, KERNEL, MATRIX, GRID = X.abs() + 0.1, normal(4, 2, 3, 2), normal(5, 4), normal(2, 3, 5, 2)
SIX, PICKS = torch.arange(6.0).reshape(2, 3), whole([[2, 0], [1, 1]])
POOL = {"x": IMAGE, "kernel_sizes": [3, 3], "strides": [2, 2], "pad_type": "custom", "pad": [1, 1, 1, 1]}
SAMPLING = {"x": IMAGE, "coordinates": GRID, "sampling_mode": "bilinear", "padding_value": 0.0}
SAMPLING["coordinates_mode"] = "normalized_minus_one_to_one"
WARP = GRID[:, :, 0].mT / 2
SAME_IN_TORCH = "abs atan ceil cos cosh erf exp exp2 floor relu round sigmoid sign sin sinh square tan tanh"
PAIRS = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "real_div": torch.div, "less": torch.lt}
PAIRS |= {"maximum": torch.maximum, "minimum": torch.minimum, "greater_equal": torch.ge}
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "log_sum_exp": torch.logsumexp}

# A torch tensor becomes an input of the model, and anything else a constant.
CASES = [
    *((name, {"x": X}, getattr(torch, name)(X)) for name in SAME_IN_TORCH.split()),
    *(
        (name, {"x": 4 * X}, getattr(F, name)(4 * X))
        for name in ("silu", "softplus", "softsign", "relu6", "gelu")
    ),
    *((name, {"x": POSITIVE}, getattr(torch, name)(POSITIVE)) for name in ("log", "sqrt", "rsqrt")),
    *((name, {"x": X, "y": Y}, pair(X, Y)) for name, pair in PAIRS.items()),
    *(
        (f"reduce_{name}", {"x": X, "axes": [0, -1]}, reduce(X, (0, -1)))
        for name, reduce in REDUCTIONS.items()
    ),
    ("logical_and", {"x": X > 0, "y": Y > 0}, (X > 0) & (Y > 0)),
    ("logical_or", {"x": X > 0, "y": Y > 0}, (X > 0) | (Y > 0)),
    ("logical_xor", {"x": X > 0, "y": Y > 0}, (X > 0) ^ (Y > 0)),
    ("logical_not", {"x": X > 0}, X <= 0),
    ("select", {"cond": X > 0, "a": X, "b": Y}, torch.where(X > 0, X, Y)),
    ("floor_div", {"x": whole([7, -7]), "y": 2}, whole([3, -4])),
    ("cast", {"x": torch.tensor([1.9, -1.9]), "dtype": "int32"}, whole([1, -1])),
    ("clip", {"x": X, "alpha": -0.5, "beta": 0.25}, X.clamp(-0.5, 0.25)),
    ("gelu", {"x": X, "mode": "TANH_APPROXIMATION"}, F.gelu(X, approximate="tanh")),
    ("elu", {"x": X, "alpha": 0.7}, F.elu(X, 0.7)),
    ("prelu", {"x": IMAGE, "alpha": CHANNELS}, F.prelu(IMAGE, CHANNELS)),
    ("softmax", {"x": 100 * X, "axis": 1}, (100 * X).softmax(1)),
    ("reduce_argmax", {"x": X, "axis": 1}, X.argmax(1).int()),
    ("cumsum", {"x": SIX, "axis": 1, "exclusive": True, "reverse": True}, [[3.0, 2, 0], [9, 5, 0]]),
    ("topk", {"x": X, "k": 2, "axis": 1}, (X.topk(2, 1)[0], X.topk(2, 1)[1].int())),
    ("argsort", {"x": X, "ascending": True}, X.argsort().int()),
    (
        "layer_norm",
        {"x": X, "axes": [-1], "gamma": ROW, "beta": CHANNELS, "epsilon": 0.1},
        F.layer_norm(X, [4], ROW, CHANNELS, 0.1),
    ),
    ("instance_norm", {"x": IMAGE, "gamma": CHANNELS}, F.instance_norm(IMAGE, weight=CHANNELS)),
    ("batch_norm", {"x": IMAGE, "mean": ROW, "variance": CHANNELS**2}, F.batch_norm(IMAGE, ROW, CHANNELS**2)),
    ("local_response_norm", {"x": IMAGE, "size": 3, "alpha": 0.5}, F.local_response_norm(IMAGE, 3, 0.5)),
    ("linear", {"x": X, "weight": MATRIX, "bias": MATRIX[:, 0]}, F.linear(X, MATRIX, MATRIX[:, 0])),
    ("matmul", {"x": X, "y": X, "transpose_x": True}, X.mT @ X),
    (
        "einsum",
        {"values": (X, IMAGE[0, :, :3]), "equation": "chw,whu->chu"},
        torch.einsum("chw,whu->chu", X, IMAGE[0, :, :3]),
    ),
    (
        "scaled_dot_product_attention",
        {"query": X, "key": POSITIVE, "value": -X, "attn_mask": MATRIX[:3, :3]},
        F.scaled_dot_product_attention(X, POSITIVE, -X, MATRIX[:3, :3]),
    ),
    (
        "conv",
        {
            "x": IMAGE,
            "weight": KERNEL,
            "bias": ROW,
            "groups": 2,
            "strides": [2, 1],
            "dilations": [1, 2],
            "pad_type": "custom",
            "pad": [1, 1, 2, 2],
        },
        F.conv2d(IMAGE, KERNEL, ROW, (2, 1), (1, 2), (1, 2), 2),
    ),
    (
        "conv",
        {"x": IMAGE, "weight": KERNEL, "groups": 2, "pad_type": "same"},
        F.conv2d(F.pad(IMAGE, (0, 1, 1, 1)), KERNEL, groups=2),
    ),
    (
        "conv_transpose",
        {
            "x": IMAGE,
            "weight": KERNEL,
            "groups": 2,
            "strides": [2, 3],
            "pad_type": "custom",
            "pad": [1, 1, 0, 0],
        },
        F.conv_transpose2d(IMAGE, KERNEL, None, (2, 3), (1, 0), groups=2),
    ),
    ("max_pool", POOL | {"ceil_mode": True}, F.max_pool2d(IMAGE, 3, 2, 1, ceil_mode=True)),
    ("avg_pool", POOL | {"ceil_mode": True}, F.avg_pool2d(IMAGE, 3, 2, 1, True)),
    ("avg_pool", POOL | {"exclude_padding_from_average": True}, F.avg_pool2d(IMAGE, 3, 2, 1, False, False)),
    ("reshape", {"x": X, "shape": [-1, 0]}, X.reshape(6, 4)),
    ("transpose", {"x": X, "perm": [2, 0, 1]}, X.permute(2, 0, 1)),
    (
        "concat",
        {"values": (SIX, -SIX), "axis": 0, "interleave": True},
        torch.stack([SIX[0], -SIX[0], SIX[1], -SIX[1]]),
    ),
    ("concat", {"values": (X, POSITIVE), "axis": -2}, torch.cat([X, POSITIVE], -2)),
    ("split", {"x": X, "split_sizes": [1, 3], "axis": 2}, X.split([1, 3], 2)),
    ("tile", {"x": Y, "reps": [2, 3]}, Y.repeat(2, 3)),
    ("pad", {"x": X, "pad": [2, 1], "mode": "reflect"}, F.pad(X, (2, 1), "reflect")),
    ("pad", {"x": X, "pad": [0, 1, 2, 0], "constant_val": 5.0}, F.pad(X, (2, 0, 0, 1), value=5)),
    ("pixel_shuffle", {"x": IMAGE, "upscale_factor": 2}, F.pixel_shuffle(IMAGE, 2)),
    ("pixel_unshuffle", {"x": IMAGE, "downscale_factor": 2}, F.pixel_unshuffle(IMAGE, 2)),
    (
        "space_to_batch",
        {"x": SIX[None, None], "block_shape": [1, 2], "paddings": [[0, 0], [0, 1]]},
        [[[[0.0, 2], [3, 5]]], [[[1, 0], [4, 0]]]],
    ),
    (
        "batch_to_space",
        {"x": IMAGE[:, :1].reshape(4, 1, 3, 8), "block_shape": [2, 2], "crops": [[1, 0], [0, 3]]},
        F.pixel_shuffle(IMAGE[:, :1].reshape(1, 4, 3, 8), 2)[..., 1:, :-3],
    ),
    ("crop", {"x": IMAGE, "crop_height": [1, 2], "crop_width": [0, 3]}, F.pad(IMAGE, (0, -3, -1, -2))),
    (
        "resize_nearest_neighbor",
        {"x": IMAGE, "target_size_height": 12, "target_size_width": 24},
        F.interpolate(IMAGE, (12, 24), mode="nearest-exact"),
    ),
    (
        "resize_bilinear",
        {
            "x": IMAGE,
            "target_size_height": 9,
            "target_size_width": 5,
            "sampling_mode": "STRICT_ALIGN_CORNERS",
        },
        F.interpolate(IMAGE, (9, 5), mode="bilinear", align_corners=True),
    ),
    ("band_part", {"x": MATRIX, "lower": 1, "upper": 0}, MATRIX.tril().triu(-1)),
    ("one_hot", {"indices": PICKS, "one_hot_vector_size": 3}, F.one_hot(PICKS.long(), 3).int()),
    (
        "slice_by_index",
        {
            "x": X,
            "begin": [1, 0, 1],
            "end": [0, 2, 0],
            "stride": [1, 1, 2],
            "end_mask": [False, False, True],
            "squeeze_mask": [True, False, False],
        },
        X[1, :2, 1::2],
    ),
    ("slice_by_size", {"x": X, "begin": whole([0, -2, 1]), "size": [-1, 2, 2]}, X[:, 1:, 1:3]),
    (
        "slice_update",
        {"x": SIX, "update": -SIX[:1, 1:], "begin": whole([1, 0]), "end": whole([2, 2])},
        [[0.0, 1, 2], [-1, -2, 5]],
    ),
    ("gather", {"x": X, "indices": PICKS, "axis": 1}, X[:, PICKS]),
    ("gather", {"x": SIX, "indices": PICKS, "axis": 1, "batch_dims": 1}, [[2.0, 0], [4, 4]]),
    ("gather_along_axis", {"x": SIX, "indices": PICKS, "axis": 1}, SIX.gather(1, PICKS.long())),
    ("gather_nd", {"x": SIX.T, "indices": PICKS}, [2.0, 4]),
    (
        "scatter_along_axis",
        {"data": SIX, "indices": PICKS, "updates": SIX[:, 1:], "axis": 1},
        SIX.scatter_add(1, PICKS.long(), SIX[:, 1:]),
    ),
    (
        "upsample_nearest_neighbor",
        {"x": IMAGE, "scale_factor_height": 2, "scale_factor_width": 3},
        F.interpolate(IMAGE, scale_factor=(2, 3)),
    ),
    (
        "upsample_bilinear",
        {"x": IMAGE, "scale_factor_height": 2, "align_corners": False},
        F.interpolate(IMAGE, (12, 8), mode="bilinear"),
    ),
    (
        "resize",
        {"x": IMAGE, "shape": [4, 11], "resized_dims": 2, "sampling_mode": "ALIGN_CORNERS"},
        F.interpolate(IMAGE, (4, 11), mode="bilinear", align_corners=True),
    ),
    (
        "resample",
        SAMPLING | {"padding_mode": "constant", "align_corners": False},
        F.grid_sample(IMAGE, GRID, align_corners=False),
    ),
    (
        "resample",
        SAMPLING | {"padding_mode": "reflection", "align_corners": True},
        F.grid_sample(IMAGE, GRID, "bilinear", "reflection", True),
    ),
    (
        "affine",
        {name: value for name, value in SAMPLING.items() if name != "coordinates"}
        | {"transform_matrix": WARP.reshape(2, 6), "output_height": 3, "output_width": 5}
        | {"padding_mode": "constant", "align_corners": True},
        F.grid_sample(IMAGE, F.affine_grid(WARP, (2, 4, 3, 5), True), align_corners=True),
    ),
    (
        "quantize",
        {"input": 100 * SIX, "scale": 2.0, "zero_point": np.int8(-100), "output_dtype": "int8"},
        np.int8([[-100, -50, 0], [50, 100, 127]]),
    ),
    (
        "constexpr_affine_dequantize",
        {
            "quantized_data": np.int8([[1, 2], [3, -4]]),
            "zero_point": np.int8([1, 0]),
            "scale": [0.5, 2.0],
            "axis": 1,
        },
        [[0.0, 4], [1, -8]],
    ),
    (
        "constexpr_blockwise_shift_scale",
        {"data": np.int8([[1, 2, 3, 4]]), "scale": [[1.0, 10.0]], "offset": np.int8([[0, 1]])},
        [[1.0, 2, 20, 30]],
    ),
    (
        "constexpr_lut_to_dense",
        {"indices": np.uint8([0b00_11_01_10]), "lut": [5.0, 6.0, 7.0, 8.0], "shape": [1, 3]},
        [[7.0, 6, 8]],
    ),
    (
        "constexpr_lut_to_dense",
        {"indices": np.uint8([[1, 0]]), "lut": [[[[1.0, 2.0], [3.0, 4.0]]]], "vector_axis": 0},
        [[3.0, 1], [4, 2]],
    ),
    (
        "constexpr_sparse_to_dense",
        {"nonzero_data": [7.0, 9.0], "mask": np.uint8([0b1010]), "shape": [4]},
        [0.0, 7, 0, 9],
    ),
]


def check(op_type, inputs, expected, folder):
    sketch, given = Sketch(), {}

    def argument(value):
        if isinstance(value, tuple):
            return tuple(map(argument, value))
        if not isinstance(value, torch.Tensor):
            return value
        given[name := f"input_{len(given)}"] = value
        if value.dtype != torch.bool:
            return sketch.input(name, tuple(value.shape), mil.DataType.of(value.detach().numpy().dtype))
        port = sketch.input(name, tuple(value.shape), mil.DataType.INT32)
        return sketch.op("cast", port.type.shape, mil.DataType.BOOL, x=port, dtype="bool")

    wanted = [
        torch.as_tensor(v).detach().numpy() for v in (expected if isinstance(expected, tuple) else [expected])
    ]
    types = [mil.TensorType(mil.DataType.of(value.dtype), value.shape) for value in wanted]
    results = sketch.several(op_type, types, **{name: argument(value) for name, value in inputs.items()})
    floats = [sketch.op("cast", r.type.shape, mil.DataType.FP32, x=r, dtype="fp32") for r in results]
    outputs = (
        sketch.returns(**{f"y{n}": result for n, result in enumerate(floats)}).model(folder).predict(given)
    )
    for output, value in zip(outputs.values(), wanted, strict=True):
        np.testing.assert_allclose(output, value.astype(np.float32), rtol=2e-5, atol=2e-6, strict=True)


@pytest.mark.parametrize(("op_type", "inputs", "expected"), CASES, ids=[case[0] for case in CASES])
def test_op(op_type, inputs, expected, tmp_path):
    check(op_type, inputs, expected, tmp_path)


def test_a_bidirectional_lstm_matches_torch(tmp_path):
    torch.manual_seed(0)
    layer, hidden, cell = torch.nn.LSTM(4, 5, bidirectional=True), normal(2, 3, 5), normal(2, 3, 5)
    sequence, (last_hidden, last_cell) = layer(X, (hidden, cell))
    inputs = {"x": X, "initial_h": torch.cat([*hidden], 1), "initial_c": torch.cat([*cell], 1)}
    for ours, theirs in (("", "_l0"), ("_back", "_l0_reverse")):
        weight_ih, weight_hh, *biases = (
            torch.cat([getattr(layer, name + theirs).chunk(4)[gate] for gate in (0, 1, 3, 2)])
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        inputs |= {f"weight_ih{ours}": weight_ih, f"weight_hh{ours}": weight_hh, f"bias{ours}": sum(biases)}
    expected = (sequence, torch.cat([*last_hidden], 1), torch.cat([*last_cell], 1))
    check("lstm", inputs | {"direction": "bidirectional", "output_sequence": True}, expected, tmp_path)


def test_a_reversed_rnn_gives_its_outputs_in_the_order_it_made_them(tmp_path):
    torch.manual_seed(0)
    layer, hidden = torch.nn.RNN(4, 5, bias=False), normal(3, 5)
    sequence, last = layer(X.flip(0), hidden[None])
    inputs = {"x": X, "initial_h": hidden, "weight_ih": layer.weight_ih_l0, "weight_hh": layer.weight_hh_l0}
    check("rnn", inputs | {"direction": "reverse", "output_sequence": True}, (sequence, last[0]), tmp_path)


def test_a_gru_matches_torch_where_their_reset_gates_agree(tmp_path):
    """Core ML resets before the hidden product and torch after it, which is the same for a diagonal weight."""
    torch.manual_seed(0)
    layer, hidden = torch.nn.GRU(4, 5, bias=False), normal(3, 5)
    layer.weight_hh_l0.data[10:] = torch.diag(normal(5))
    sequence, last = layer(X, hidden[None])
    weights = {
        name: torch.cat([getattr(layer, f"{name}_l0").chunk(3)[gate] for gate in (0, 2, 1)])
        for name in ("weight_ih", "weight_hh")
    }
    check(
        "gru",
        {"x": X, "initial_h": hidden, **weights, "output_sequence": True},
        (sequence, last[0]),
        tmp_path,
    )


@pytest.mark.slow
def test_every_op_has_a_recorded_case_or_a_test_of_ours():
    cases = list((Path(__file__).parents[2] / "build" / "op-cases").glob("*/case.json"))
    if not cases:
        pytest.skip("`make test-all` records coremltools' op cases")
    recorded = {op for case in cases for op in json.loads(case.read_text())["ops"]}
    assert OPS.keys() - recorded - {case[0] for case in CASES} - {"lstm", "rnn", "gru"} == set()

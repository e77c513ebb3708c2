"""The norm, saved and run with fp16 rounding, against its formula in float64."""

import numpy as np
import pytest

import coremill
from coremill.builder.graph import Graph, WeightStore
from coremill.builder.layers.norms import RmsNorm
from coremill.formats.coreml.writer import write_package
from coremill.formats.mil import DataType, Program
from coremill.formats.tensors import LazyTensor

EPSILON = 1e-5
RANDOM = np.random.default_rng(0)
GAIN = (1 + 0.3 * RANDOM.normal(size=64)).astype(np.float16)
ORDINARY = RANDOM.normal(size=64)
ROWS = np.stack([ORDINARY, [300, *ORDINARY[1:]], [8000, *ORDINARY[1:]], ORDINARY * 1e-3, ORDINARY * 0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(DataType.FP16, 2e-3), (DataType.FP32, 1e-6)])
def test_spiky_small_and_zero_rows_follow_the_formula(tmp_path, dtype, tolerance):
    graph = Graph("main", WeightStore(dtype))
    graph.output("y", RmsNorm(LazyTensor.of("gain", GAIN), EPSILON)(graph.input("x", (1, 64, 1, 5), dtype)))
    write_package(Program.of(graph.finish()), tmp_path / "norm.mlpackage")
    rows = ROWS.astype(np.float16).astype(np.float64)
    x = rows.T[None, :, None].astype(np.float32)
    ours = coremill.Model(tmp_path / "norm.mlpackage", engine="fp16").predict({"x": x})["y"][0, :, 0].T
    expected = rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + EPSILON) * GAIN
    np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=1e-7)

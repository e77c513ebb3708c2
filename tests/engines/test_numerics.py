"""What tells `portable`, `fp16` and `ane-sim` apart, with and without the kernels."""

import numpy as np
import pytest

from coremill.engines.interpreter import planning
from tests.support.programs import FP16, FP32, Sketch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[planning.LARGE_MODEL, 0], ids=["numpy", "kernels"])
def run(request, monkeypatch, tmp_path):
    monkeypatch.setattr(planning, "LARGE_MODEL", request.param)

    def run(engine, op_type, values, size=None, dtype=FP16, **inputs):
        sketch = Sketch()
        y = sketch.op(
            op_type, (size or len(values),), dtype, x=sketch.input("x", (len(values),), dtype), **inputs
        )
        return sketch.returns(y=y).model(tmp_path, engine).predict({"x": values})["y"].tolist()

    return run


def test_only_fp16_rounds_results(run):
    one = np.float16(1)
    assert run("portable", "add", [2048, 2050], y=one) == [2049, 2051]
    assert run("fp16", "add", [2048, 2050], y=one) == [2048, 2052]  # ties go to even
    assert run("fp16", "add", [2048, 2050], dtype=FP32, y=1.0) == [2049, 2051]


def test_overflow_gives_infinity_without_a_warning(run):
    assert run("portable", "square", [256, -255]) == [65536, 65025]
    assert run("fp16", "square", [256, -255]) == [np.inf, 65024]


def test_every_engine_casts_inputs_to_their_declared_type(run):
    assert run("portable", "identity", [2049, 1e6]) == [2048, np.inf]


def test_ane_sim_loses_large_softplus_inputs(run):
    assert run("fp16", "softplus", [10, 11]) == [10, 11]
    assert run("ane-sim", "softplus", [10, 11]) == [10, 0]
    assert run("ane-sim", "softplus", [11], dtype=FP32) == pytest.approx([11], abs=1e-4)


def test_ane_sim_collapses_log_sum_exp_once_the_sum_overflows(run):
    settings = {"size": 1, "axes": [0], "keep_dims": True}
    assert run("fp16", "reduce_log_sum_exp", [11, 11], **settings) == pytest.approx([11.693], abs=0.01)
    assert run("ane-sim", "reduce_log_sum_exp", [10, 10], **settings) == pytest.approx([10.693], abs=0.01)
    assert run("ane-sim", "reduce_log_sum_exp", [11, 11], **settings) == [0]


def test_ane_sim_blurs_silu_near_zero(run):
    error = np.subtract(run("ane-sim", "silu", [0, 0.02, 8]), run("fp16", "silu", [0, 0.02, 8]))
    np.testing.assert_allclose(np.abs(error), [0.001, 0.001, 0], atol=2e-5)


def test_ane_sim_loses_subnormal_results(run):
    values, quarter = [2**-12, -(2**-13)], np.float16(0.25)
    assert run("fp16", "mul", values, y=quarter) == [2**-14, -(2**-15)]
    assert run("ane-sim", "mul", values, y=quarter) == [2**-14, 0]

"""A network needs no decoder, and a component may have several outputs."""

from dataclasses import dataclass

import numpy as np
import pytest

import coremill
from coremill.builder.layers.linear import Linear, to_channels
from coremill.builder.layers.network import Network
from coremill.bundle import open_runner
from coremill.conversion import job
from coremill.formats.tensors import LazyTensor
from coremill.runtime.step import Step
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.converting import convert_plain

WEIGHT = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)


@dataclass(frozen=True)
class TwoWays:
    name: str = "probe"
    tables: tuple = ()
    recipe: None = None

    def __call__(self, given):
        x = Linear(LazyTensor.of("weight", WEIGHT))(to_channels(given("rows", (1, 3, 4))))
        return {"plain": x, "squashed": x.apply("tanh")}


def test_a_component_alone_makes_a_bundle(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "read_network", lambda checkpoint: Network(None, components=(TwoWays(),)))
    convert_plain(tiny_llama[0], tmp_path / "bundle", precision="fp32")
    assert_apple_agrees_with_bundle(tmp_path / "bundle", tmp_path)
    runner, rows = open_runner(tmp_path / "bundle", "portable"), np.linspace(-1, 1, 12).reshape(3, 4)
    outcome = runner.run("probe", Step.of_inputs({"rows": rows}))
    np.testing.assert_allclose(outcome.result("plain")[0], rows @ WEIGHT.T, atol=1e-5)
    np.testing.assert_allclose(outcome.result("squashed")[0], np.tanh(rows @ WEIGHT.T), atol=1e-5)
    with pytest.raises(coremill.WrongTaskError, match="generates no tokens"):
        coremill.load(tmp_path / "bundle").generate("Hi")
    with pytest.raises(coremill.UnsupportedError, match="has no decoder"):
        convert_plain(tiny_llama[0], tmp_path / "other", layout="embeds")

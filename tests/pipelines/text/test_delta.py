"""Gated delta layers, through the saved package."""

import numpy as np
import pytest
import torch

import coremill
from coremill.bundle import open_runner
from coremill.formats.coreml.reader import read_program
from coremill.formats.manifest import roles
from coremill.formats.manifest.storage import read_manifest
from coremill.runtime.session import Session
from coremill.runtime.step import Step, Tokens
from tests.support.checkpoints import (
    edit_tensors,
    random_ids,
    reference_logits,
    save_tiny,
    save_tokenizer,
    tiny_model,
)
from tests.support.commands import run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close, worst_error
from tests.support.vision import QWEN_TEXT

ENGINES = ["portable", "fp16", "ane-sim"]
TWO_LAYERS = {**QWEN_TEXT, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def save_with_decay(folder, time_steps, rates):
    """Each head's log-decay is near -rate * softplus(time step)."""
    model = tiny_model("qwen3_5_text", **TWO_LAYERS)
    delta = model.model.layers[0].linear_attn
    delta.dt_bias.data, delta.A_log.data = torch.tensor(time_steps), torch.tensor(rates).log()
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def op_types(bundle):
    programs = [read_program(package) for package in bundle.glob("*.mlpackage")]
    return {
        op.type
        for program in programs
        for function in program.functions.values()
        for op in function.operations
    }


@pytest.fixture(scope="module")
def tiny_qwen(tmp_path_factory):
    """(folder, transformers model), without the vision tower."""
    folder = tmp_path_factory.mktemp("qwen3_5-text")
    return folder, save_tiny(folder, "qwen3_5_text", **QWEN_TEXT)


@pytest.fixture(scope="module")
def qwen_bundle(tiny_qwen, tmp_path_factory):
    """Blocks of 20, which end inside a sub-block, and two chunks."""
    path = tmp_path_factory.mktemp("qwen3_5-bundle") / "bundle"
    return convert_plain(tiny_qwen[0], path, context=192, batch=20, chunks=2).path


@pytest.mark.parametrize("engine", ENGINES)
def test_text_matches_at_every_position_around_the_block_size(tiny_qwen, qwen_bundle, engine):
    ids = random_ids(46)
    expected, runner = reference_logits(tiny_qwen[1], ids), open_runner(qwen_bundle, engine)
    assert_close(Session(runner).score(Tokens.of(ids), len(ids)), expected)
    for start in (0, 1, 2, 8, 19, 20, 21, 41):  # one bundle serves them all, so nothing may survive a request
        assert_close(Session(runner).logits(Tokens.of(ids[: start + 5]), start), expected[start : start + 5])


def test_padding_never_touches_what_is_carried(qwen_bundle):
    runner, carried = open_runner(qwen_bundle, "fp16"), []
    for padding in ([0] * 17, random_ids(17, seed=5)):
        session = Session(runner)
        runner.run("prefill", Step(Tokens.of([7, 8, 9, *padding]), valid=3), session.state)
        carried.append({key: value for key, value in session.state.arrays.items() if "state" in key})
    assert len(carried[0]) == 4
    for key, value in carried[0].items():
        assert value.any() and np.array_equal(value, carried[1][key])


@pytest.fixture(scope="module")
def slow_decay(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("slow-decay"), random_ids(1000)
    model = save_with_decay(folder / "model", [-9.0, -8.0, -7.0, -6.0], [1.0, 0.5, 1.0, 0.1])
    convert_plain(folder / "model", folder / "bundle", context=1024)
    return folder, ids, reference_logits(model, ids)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_slow_decay_does_not_drift_in_a_thousand_tokens(slow_decay, engine):
    folder, ids, expected = slow_decay
    runner = open_runner(folder / "bundle", engine)
    assert_close(Session(runner).score(Tokens.of(ids), 1000), expected)
    assert_close(Session(runner).logits(Tokens.of(ids), 0), expected)


@pytest.mark.slow
def test_fp32_is_a_path_of_higher_precision(slow_decay):
    folder, ids, expected = slow_decay
    convert_plain(folder / "model", folder / "fp32", context=1024, precision="fp32")
    ours = Session(open_runner(folder / "fp32", "fp16")).score(Tokens.of(ids), 960)
    assert worst_error(ours, expected) < 1e-4


def test_verify_shows_the_error_by_position(slow_decay):
    finished = run("verify", slow_decay[0] / "bundle", "--text", "x" * 144, "--engine", "portable")
    assert finished.status == 0
    (line,) = [line for line in finished.out.splitlines() if "by position" in line]
    assert line.split()[3:] == [f"{start}-{start + 19}" for start in range(0, 160, 20)]


@pytest.mark.slow
def test_large_gate_inputs_still_decay(tmp_path):
    model = save_with_decay(tmp_path / "model", [8.0, 12.0, 25.0, 50.0], [0.02, 0.02, 0.01, 0.005])
    convert_plain(tmp_path / "model", tmp_path / "bundle", context=64, batch=16)
    ids = random_ids(40)
    ours = Session(open_runner(tmp_path / "bundle", "ane-sim")).score(Tokens.of(ids), 24)
    assert_close(ours, reference_logits(model, ids))
    assert not op_types(tmp_path / "bundle") & {
        "softplus",
        "silu",
        "cumsum",
        "reduce_l2_norm",
        "pow",
        "square",
    }


def test_a_run_of_one_token_keeps_the_block_form_stable(tiny_qwen, qwen_bundle):
    ids = [9] * 60  # equal keys, as on a blank page
    ours = Session(open_runner(qwen_bundle, "ane-sim")).score(Tokens.of(ids), 60)
    assert_close(ours, reference_logits(tiny_qwen[1], ids))


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "states"), [(None, 0), ("state", 1)])
def test_carried_tensors_are_ports_and_a_chunk_has_at_most_one_state(tiny_qwen, tmp_path, cache, states):
    convert_plain(tiny_qwen[0], tmp_path / "bundle", context=64, chunks=2, cache=cache)
    manifest = read_manifest(tmp_path / "bundle")
    for number, layer in ((1, 0), (2, 2)):
        for function in read_program(tmp_path / "bundle" / f"chunk_{number}.mlpackage").functions.values():
            assert len(function.states) == states
            assert {f"conv_state_{layer}", f"recurrent_state_{layer}"} <= {v.name for v in function.inputs}
            assert not any(
                op.inputs["x"] == op.inputs["y"] for op in function.operations if op.type == "matmul"
            )
    assert sum(isinstance(port.role, roles.Memory) for port in manifest.outputs("decode")) == 4


def test_the_convolutions_layout_says_whether_norms_are_already_shifted(tmp_path):
    model = save_with_decay(tmp_path / "model", [-3.0] * 4, [1.0] * 4)

    def as_mlx(tensors):
        for name, tensor in tensors.items():
            if "conv1d" in name:
                tensors[name] = tensor.transpose(1, 2).contiguous()
            elif name.endswith("norm.weight") and "linear_attn" not in name:
                tensor += 1

    edit_tensors(tmp_path / "model", as_mlx)
    convert_plain(tmp_path / "model", tmp_path / "bundle", context=32)
    ids = random_ids(12)
    assert_close(coremill.load(tmp_path / "bundle").logits(ids), reference_logits(model, ids))

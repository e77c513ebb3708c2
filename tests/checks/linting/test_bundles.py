"""What the linter says of the bundles that coremill writes."""

from collections import Counter

import pytest

import coremill
from coremill.formats.coreml.reader import read_program
from coremill.formats.mil.views import layer_of
from tests.support.architectures import MODELS, mostly_slow
from tests.support.checkpoints import save_tiny
from tests.support.commands import run
from tests.support.converting import convert_plain
from tests.support.plapre import save_plapre
from tests.support.speech import save_asr
from tests.support.vision import save_tiny_idefics, save_tiny_qwen

pytestmark = pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")

# The ops of layers 0 and 1 with the default cache, for one token and for several. More ops are a slower graph.
OP_COUNTS = {
    "gemma3": [67, 67, 74, 74],
    "gemma4": [92, 91, 100, 98],
    "lfm2": [40, 76, 49, 83],
    "llama": [66, 64, 73, 71],
    "qwen3": [76, 74, 83, 81],
    "qwen3_5": [120, 73, 165, 80],
}


def problems(source, target, **options):
    """The errors and warnings of the saved bundle, which `convert` must have foreseen."""
    summary = convert_plain(source, target, force=True, **{"context": 44, **options})
    report = coremill.lint(target)
    assert summary.lint_rules == report.rules("error") + report.rules("warning")
    return summary.lint_rules


def layer_ops(function, layer):
    return Counter(operation.type for operation in function.operations if layer_of(operation) == layer)


@pytest.mark.parametrize("name", mostly_slow(MODELS))
def test_a_native_bundle_has_no_problem_but_gemma_4_with_a_state(name, tmp_path):
    model_type, settings = MODELS[name]
    save_tiny(tmp_path / "model", model_type, **settings)
    options = {"batch": 16, "chunks": 2, "fit_range": False}
    with_state = ["S12", "S15"] if name == "gemma4" else []  # two sizes of head, and chunks that share keys
    assert problems(tmp_path / "model", tmp_path / "bundle", cache="state", **options) == with_state
    assert problems(tmp_path / "model", tmp_path / "bundle", cache="io", **options) == []
    if name in OP_COUNTS:
        convert_plain(tmp_path / "model", tmp_path / "usual", context=44, batch=8, step=1, fit_range=False)
        functions = read_program(tmp_path / "usual" / "chunk_1.mlpackage").functions.values()
        counts = [layer_ops(function, layer).total() for function in functions for layer in (0, 1)]
        assert counts == OP_COUNTS[name]


def test_a_llama_layer_has_the_ops_of_its_equations(tiny_bundle):
    ops = layer_ops(read_program(tiny_bundle / "chunk_1.mlpackage").functions["decode"], 1)
    heavy = ("conv", "matmul", "softmax", "layer_norm", "slice_update", "transpose", "cast")
    assert [ops[op_type] for op_type in heavy] == [7, 2, 1, 2, 2, 4, 0]  # Q, K, V and the mix turn


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"lut": 4, "calibrate": True}, {"int8": True}, {"fit_range": True}], ids=str
)
def test_compression_and_range_fitting_add_no_problem(tiny_llama, options, tmp_path):
    assert problems(tiny_llama[0], tmp_path / "bundle", separate=True, **options) == []


@pytest.mark.parametrize("save", [save_tiny_qwen, save_tiny_idefics, save_asr])
def test_encoders_add_no_problem(save, tmp_path):
    save(tmp_path / "model")
    assert problems(tmp_path / "model", tmp_path / "bundle", context=256, cache="io") == []


def test_a_state_is_padded_whatever_the_context_and_the_head(tmp_path):
    save_tiny(tmp_path / "model", head_dim=80)
    assert problems(tmp_path / "model", tmp_path / "bundle", context=270, separate=True) == []
    assert read_program(tmp_path / "bundle" / "chunk_1_decode.mlpackage").functions["main"].states[
        0
    ].type.shape == (6, 2, 270 + 64, 96)
    foreseen = run("convert", tmp_path / "model", "-o", tmp_path / "other", "--layout=anemll", "--dry-run")
    assert "1 error (S2)" in foreseen.out


def test_shapes_are_static_and_fp32_is_named_as_a_cause_of_fallback(tiny_llama, tiny_bundle, tmp_path):
    functions = [
        f for package in tiny_bundle.glob("*.mlpackage") for f in read_program(package).functions.values()
    ]
    assert functions and all(port.type.is_static and not f.flexible for f in functions for port in f.inputs)
    finished = run("convert", tiny_llama[0], "-o", tmp_path / "bundle", "--precision=fp32", "--context=32")
    assert finished.status == 0 and "Lint: 1 warning (G3). See" in finished.out
    assert "go to the CPU or the GPU" in " ".join(run("lint", tmp_path / "bundle").out.split())


@pytest.mark.parametrize(("layout", "forced"), [("anemll", "S2, N7"), ("embeds", "S2, G3")])
def test_convert_says_what_a_contract_forces_and_still_succeeds(tiny_llama, layout, forced, tmp_path):
    finished = run("convert", tiny_llama[0], "-o", tmp_path / "bundle", "--layout", layout, "--context=64")
    assert finished.status == 0 and f"The {layout} layout's contract forces {forced}." in finished.out
    assert run("lint", tmp_path / "bundle").status == 1


def test_plapre_s_many_states_are_forced(tmp_path):
    save_plapre(tmp_path / "model")
    summary = convert_plain(tmp_path / "model", tmp_path / "bundle", layout="plapre", dry_run=True)
    assert summary.lint == "1 warning (S3). The plapre layout's contract forces S3."


def test_an_anemll_bundle_needs_no_manifest_of_ours(tiny_llama, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "bundle", layout="anemll", context=64, chunks=2)
    (tmp_path / "bundle" / "coremill.json").unlink()
    findings = run("lint", tmp_path / "bundle", "--json").json["findings"]
    assert [(each["rule"], each["count"]) for each in findings[:2]] == [("S2", 4), ("N7", 6)]
    described = run("inspect", tmp_path / "bundle", "--json").json
    assert (described["bundle"]["layout"], len(described["packages"])) == ("anemll", 4)
    assert described["memory"]["cache"] == 2 * 3 * 2 * 64 * 12 * 2  # the chunks share one state

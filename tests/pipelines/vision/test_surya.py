"""The `surya` layout and `coremill compat surya`."""

import json

import numpy as np
import pytest

import coremill
from benchmarks.support.checkpoints import random_tensor, tensor_shapes
from benchmarks.surya import surya_config
from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.graph import WeightStore
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.compat.surya.project import sample_page
from coremill.formats.manifest import Source
from coremill.formats.mil import DataType, Opset
from coremill.pipelines.vision.build import qwen3_5, surya
from coremill.pipelines.vision.check import Qwen35Family, VisionFamily
from coremill.utils.hub import Location
from tests.support.apple import assert_apple_agrees_with_bundle, load_with_coremltools
from tests.support.commands import assert_refused, run
from tests.support.vision import qwen_processor, save_tiny_qwen

VISION = "surya_vision_fp16.mlpackage"
PREFILL = "surya_prefill_fp16_seq300_cache512.mlpackage"
DECODE = "surya_decode_step_fp16_cache512.mlpackage"

LOGITS = {"logits_max_abs_diff", "logits_mean_abs_diff"}
LAYERS = {"full_layers", "linear_layers"}
SMOKE = {"package", "prompt_tokens", "torch_argmax", "coreml_argmax", "outputs_seen", *LOGITS}
LOOP = {"prompt_tokens", "steps", "prefix_match_tokens", "all_tokens_match"}
LOOP |= {f"{side}_{kind}" for side in ("coreml", "native") for kind in ("tokens", "text")}
COMBINED = {"prefill_package", "decode_package", "host_responsibilities", *LOOP}
COMBINED |= {"prefill_coreml_first_token", "prefill_native_first_token"}


def numbered(stem, count, *shape):
    return [(f"{stem}_{number}", shape) for number in range(count)]


@pytest.mark.slow
def test_the_ports_at_the_true_shape(tmp_path):
    import transformers

    config = surya_config()
    config.save_pretrained(tmp_path)
    qwen_processor(1 << 16).save_pretrained(tmp_path)
    shapes = tensor_shapes(transformers.Qwen3_5ForConditionalGeneration, config)
    assert sum(map(np.prod, shapes.values())) == 665_701_440
    weights = Weights(by_plain_name({name: random_tensor(name, s) for name, s in shapes.items()}, ""), "")
    network = qwen3_5.read(Checkpoint(Location(tmp_path), Config.read(tmp_path / "config.json"), weights))
    draft = BundleBuilder(network, Source("surya", "qwen3_5"), 512, WeightStore(DataType.FP16))
    surya.lay_out(draft, coremill.ConvertOptions())

    def caches(prefix, slots):
        return [
            *numbered(f"{prefix}full_key", 6, 1, 2, slots, 256),
            *numbered(f"{prefix}full_value", 6, 1, 2, slots, 256),
            *numbered(f"{prefix}conv_state", 18, 1, 6144, 4),
            *numbered(f"{prefix}recurrent_state", 18, 1, 16, 128, 128),
        ]

    def step(tokens):
        return [("inputs_embeds", (1, tokens, 1024)), ("cos", (1, tokens, 64)), ("sin", (1, tokens, 64))]

    logits, mask = ("logits", (1, 1, 65425)), ("attention_mask", (1, 1, 1, 513))
    expected = {
        VISION: ([("pixel_values", (1024, 1536))], [("image_embeds", (256, 1024))]),
        PREFILL: (step(300), [logits, *caches("", 512)]),
        DECODE: ([*step(1), mask, *caches("", 512)], [logits, *caches("new_", 1)]),
    }
    assert list(draft.programs) == list(expected)
    for path, ports in expected.items():
        (function,) = draft.programs[path].functions.values()
        assert (
            tuple([(v.name, v.type.shape) for v in side] for side in (function.inputs, function.outputs))
            == ports
        )
        assert {value.type.dtype for value in function.inputs} == {DataType.FP32}
        assert function.opset is Opset.IOS17 and not function.states


@pytest.mark.slow
def test_coremltools_accepts_the_packages_for_macos_14(tiny_qwen, tmp_path):
    assert (
        run("convert", tiny_qwen[0], "-o", tmp_path / "b", "--layout", "surya", "--prompt-length", 21).status
        == 0
    )
    assert_apple_agrees_with_bundle(tmp_path / "b", tmp_path / "scratch")
    spec, _ = load_with_coremltools(tmp_path / "b" / "surya_prefill_fp16_seq21_cache512.mlpackage")
    assert spec.specificationVersion == 8


def test_the_contracts_mask_and_empty_slots(surya_bundle):
    random = np.random.default_rng(0)
    prefill, decode = (coremill.Model(surya_bundle / name, engine="fp16") for name in (PREFILL, DECODE))

    def step(tokens):
        angles = np.zeros((1, tokens, 16))
        return {"inputs_embeds": random.normal(size=(1, tokens, 48)), "cos": angles + 1, "sin": angles}

    caches = prefill.predict(step(300))
    del caches["logits"]
    assert caches["full_key_1"][:, :, 299].any() and not caches["full_key_1"][:, :, 300:].any()
    mask = np.zeros((1, 1, 1, 513), np.float32)
    mask[..., 300:512] = np.finfo(np.float32).min
    inputs = {**step(1), "attention_mask": mask, **caches}
    logits = decode.predict(inputs)["logits"]
    inputs["full_value_0"][:, :, 300:] = 99
    assert np.isfinite(logits).all() and np.array_equal(logits, decode.predict(inputs)["logits"])


@pytest.mark.slow
def test_verify_passes_on_the_sample(surya_bundle):
    report = coremill.verify(surya_bundle, image=sample_page().picture)
    assert report.passed and len(report.stages[0].comparisons) == 7


def test_other_models_and_a_small_cache_are_refused(tiny_qwen, tiny_llama, tmp_path):
    options = ("-o", tmp_path / "bundle", "--layout", "surya")
    assert_refused(run("convert", tiny_llama[0], *options), "Qwen3.5", "--layout native")
    assert_refused(run("convert", tiny_qwen[0], *options, "--context", 299), "300 tokens", "--context")


@pytest.fixture(scope="module")
def exported(tiny_qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "new" / "packages"
    for name in ("vision", "prefill", "decode-step", "vision"):  # a second export replaces the first
        finished = run(
            "compat", "surya", "--model-id", tiny_qwen[0], f"export-{name}", "--output-dir", folder
        )
        assert finished.status == 0, finished.err
    return folder


def check(model, tmp_path, name, *options, status=0, shared=()):
    output = tmp_path / "reports" / "report.json"
    finished = run("compat", "surya", "--model-id", model, *shared, name, *options, "--output", output)
    assert finished.status == status, finished.err
    assert finished.out == output.read_text() and finished.out.startswith('{\n  "')
    return finished.json


@pytest.mark.slow
def test_exports_write_a_package_and_its_manifest(exported):
    names = {VISION, PREFILL, DECODE}
    assert {path.name for path in exported.iterdir()} == names | {
        n.replace("mlpackage", "json") for n in names
    }
    prefill, decode = (json.loads((exported / n).with_suffix(".json").read_text()) for n in (PREFILL, DECODE))
    shared = {"model_id", "mode", "source_dtype", "coreml_compute_precision", "max_cache_length", "package"}
    shared |= {"inputs", "outputs"}
    assert set(prefill) == {*shared, "seq_len"}
    assert set(decode) == {*shared, "prompt_tokens_for_trace", "state_contract"}
    assert (prefill["mode"], prefill["seq_len"], prefill["source_dtype"]) == ("prefill", 300, "fp32")
    assert (decode["mode"], decode["package"]) == ("decode_step", str(exported / DECODE))
    assert decode["inputs"] == ["inputs_embeds", "cos", "sin", "attention_mask", *prefill["outputs"][1:]]
    assert decode["state_contract"] == {
        "full_attention_layers": 2,
        "linear_attention_layers": 2,
        "host_updates_full_kv_cache": True,
        "host_updates_token_position_and_attention_mask": True,
    }


@pytest.mark.slow
def test_check_decode_parity(tiny_qwen, tmp_path):
    report = check(tiny_qwen[0], tmp_path, "check-decode-parity", "--max-cache-length", 320)
    differences = {
        "fixed_native_max_abs_diff",
        "fixed_native_mean_abs_diff",
        "fixed_growing_max_abs_diff",
        *LOGITS,
    }
    best = {"native_next_argmax", "custom_next_argmax", "fixed_custom_next_argmax"}
    shapes = {"next_full_key_shape": [1, 2, 301, 32], "next_conv_shape": [1, 448, 4]}
    shapes["next_recurrent_shape"] = [1, 4, 64, 48]
    assert set(report) == {
        "prompt_tokens",
        "first_token",
        "fixed_cache_length",
        *differences,
        *best,
        *LAYERS,
        *shapes,
    }
    assert max(report[key] for key in differences) < 1e-4 and len({report[key] for key in best}) == 1
    assert {key: report[key] for key in shapes} == shapes and report["fixed_cache_length"] == 320


@pytest.mark.slow
def test_check_prefill_parity(tiny_qwen, tmp_path):
    report = check(tiny_qwen[0], tmp_path, "check-prefill-parity")
    differences = {
        f"{name}0_max_abs_diff" for name in ("full_key", "full_value", "conv", "recurrent")
    } | LOGITS
    assert set(report) == {
        "prompt_tokens",
        "max_cache_length",
        "native_argmax",
        "custom_argmax",
        *differences,
        *LAYERS,
    }
    assert max(report[key] for key in differences) < 1e-3
    halved = check(tiny_qwen[0], tmp_path, "check-prefill-parity", shared=["--dtype", "float16"])
    assert halved["logits_max_abs_diff"] > report["logits_max_abs_diff"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "package"), [("smoke-prefill", PREFILL), ("smoke-decode-step", DECODE)])
def test_single_calls(tiny_qwen, exported, tmp_path, name, package):
    report = check(tiny_qwen[0], tmp_path, name, "--package", exported / package, shared=["--engine", "fp16"])
    assert set(report) == SMOKE and 0 < report["logits_max_abs_diff"] < 0.05
    assert report["outputs_seen"] == sorted(report["outputs_seen"]) and len(report["outputs_seen"]) == 9


@pytest.mark.slow
def test_the_three_loops(tiny_qwen, exported, tmp_path):
    both = ("--prefill-package", exported / PREFILL, "--decode-package", exported / DECODE)
    vision = {
        "vision_package",
        "vision_shape",
        "vision_max_abs_diff_vs_torch",
        "vision_mean_abs_diff_vs_torch",
    }
    for name, options, keys in (
        ("iterative-decode-smoke", ("--package", exported / DECODE), {"package", *LOOP}),
        ("combined-runtime-smoke", both, COMBINED),
        ("vision-combined-runtime-smoke", (*both, "--vision-package", exported / VISION), COMBINED | vision),
    ):
        report = check(tiny_qwen[0], tmp_path, name, *options)
        assert set(report) == keys
        assert (
            report["all_tokens_match"] and report["prefix_match_tokens"] == len(report["coreml_tokens"]) == 9
        )
    assert report["vision_shape"] == [256, 48]


@pytest.mark.slow
def test_another_models_package_exits_1(exported, tmp_path):
    save_tiny_qwen(tmp_path / "other", seed=1)
    package = ("--package", exported / DECODE)
    report = check(tmp_path / "other", tmp_path, "iterative-decode-smoke", *package, "--steps", 3, status=1)
    assert (report["prefix_match_tokens"], report["all_tokens_match"]) == (1, False)
    check(tmp_path / "other", tmp_path, "smoke-decode-step", *package, status=1)


@pytest.mark.slow
def test_tokens_that_agree_again_do_not_count_as_prefix(tiny_qwen, exported, tmp_path, monkeypatch):
    def with_another_third_token(*arguments):
        reading = VisionFamily.read(*arguments)
        reading.tokens[2] += 1
        return reading

    monkeypatch.setattr(Qwen35Family, "read", with_another_third_token)
    report = check(tiny_qwen[0], tmp_path, "iterative-decode-smoke", "--package", exported / DECODE, status=1)
    assert report["coreml_tokens"][3:] == report["native_tokens"][3:] and report["prefix_match_tokens"] == 2


@pytest.mark.slow
def test_a_wrong_package_or_a_full_cache_is_refused(tiny_qwen, exported, tmp_path):
    loop = (
        "compat",
        "surya",
        "--model-id",
        tiny_qwen[0],
        "iterative-decode-smoke",
        "--output",
        tmp_path / "r",
    )
    assert_refused(run(*loop, "--package", exported / PREFILL), PREFILL, "inputs_embeds")
    assert_refused(
        run(*loop, "--package", exported / DECODE, "--max-cache-length", 400), "--max-cache-length"
    )
    assert_refused(run(*loop, "--package", exported / DECODE, "--steps", 213), "513 cache slots")
    assert_refused(run(*loop, "--package", tmp_path / "absent.mlpackage"), "does not exist")
    assert not (tmp_path / "r").exists()

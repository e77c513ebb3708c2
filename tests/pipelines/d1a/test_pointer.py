"""The pointer core's contract, and `convert` and `verify` on a D1A export."""

import json
import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import coremill
from coremill.bundle import open_runner
from coremill.pipelines.d1a.check import _sample
from coremill.pipelines.d1a.run import Decider
from tests.support.apple import assert_apple_agrees_with_bundle, load_with_coremltools
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.d1a import BOS, CLOSE, DECIDE, OPEN, QUESTION, STATE, TEMPERATURE, save_d1a

TABLES = [f"language_model.model.{name}" for name in ("embed_tokens", "embed_tokens_per_layer")]


def ports(features):
    arrays = ((feature.name, feature.type.multiArrayType) for feature in features)
    return [(name, array.ArrayDataType.Name(array.dataType), list(array.shape)) for name, array in arrays]


@pytest.mark.parametrize("window", [8, 512])
def test_the_default_core_has_exactly_the_contracts_ports(window, d1a, tmp_path):
    folder = shutil.copytree(d1a.folder, tmp_path / "export")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config={**text, "sliding_window": window})
    assert convert_plain(folder, tmp_path / "bundle").layout == "pointer"
    (package,) = (tmp_path / "bundle").glob("*.mlpackage")
    description = load_with_coremltools(package)[0].description
    assert ports(description.input) == [
        ("emb", "FLOAT16", [1, 512, 64]),
        ("ple_tok", "FLOAT16", [1, 512, 6, 32]),
        ("pos", "INT32", [1, 512]),
        ("mask_full", "FLOAT16", [1, 1, 512, 512]),
        ("mask_slide", "FLOAT16", [1, 1, 512, 512]),
        ("decide", "INT32", [16]),
        ("opts", "INT32", [16, 32]),
        ("opt_valid", "FLOAT16", [16, 32]),
    ]
    assert ports(description.output) == [("logits", "FLOAT16", [16, 32])]
    assert not description.state


def test_the_tables_are_the_exports_own(d1a, pointer_bundle):
    kept, stored = (
        load_file(pointer_bundle / "embeddings.safetensors"),
        load_file(d1a.folder / "model.safetensors"),
    )
    assert set(kept) == {f"{table}.{part}" for table in TABLES for part in ("weight", "scales", "biases")}
    assert all(torch.equal(tensor, stored[name]) for name, tensor in kept.items())


@pytest.mark.parametrize("engine", ["portable", "fp16"])
def test_another_host_can_drive_the_core_from_the_contract_alone(engine, d1a, pointer_bundle):
    ids = [
        BOS,
        STATE,
        *d1a.ids("A long enough text."),
        QUESTION,
        OPEN,
        *d1a.ids("a"),
        CLOSE,
        OPEN,
        CLOSE,
        DECIDE,
    ]
    count, padded = len(ids), torch.tensor([ids + [0] * (160 - len(ids))])
    distance = np.subtract.outer(np.arange(160), np.arange(160))
    sees = (distance == 0) | ((distance > 0) & (np.arange(160) < count))
    options, valid = np.zeros((3, 4), np.int32), np.zeros((3, 4), np.float16)
    options[0, :2], valid[0, :2] = [count - 4, count - 2], 1
    with torch.no_grad():
        inputs = {
            "emb": d1a.trunk.embed_tokens(padded).half().numpy(),
            "ple_tok": d1a.trunk.get_per_layer_inputs(padded).half().numpy(),
            "pos": np.pad(np.arange(count, dtype=np.int32), (0, 160 - count))[None],
            "mask_full": np.where(sees, 0, np.finfo(np.float16).min)[None, None],
            "mask_slide": np.where(sees & (distance < 8), 0, np.finfo(np.float16).min)[None, None],
            "decide": np.array([count - 1, 0, 0], np.int32),
            "opts": options,
            "opt_valid": valid,
        }
    logits = coremill.Model(pointer_bundle / "core.mlpackage", engine=engine).predict(inputs)["logits"]
    ours = (torch.tensor(logits[0]).float() / TEMPERATURE).softmax(0)
    assert ours.tolist() == pytest.approx(
        [*d1a.probabilities("A long enough text.", "", ["a", ""]), 0, 0], abs=0.005
    )
    np.testing.assert_allclose(logits[valid == 0], -1e4, atol=50)


@pytest.mark.slow
def test_chunks_verify_and_coremltools_accepts_them(d1a, pointer_bundle, tmp_path):
    assert run("convert", d1a.folder, "-o", tmp_path / "bundle", "--chunks", 4, "--context", 128).status == 0
    for bundle in (pointer_bundle, tmp_path / "bundle"):
        assert_apple_agrees_with_bundle(bundle, tmp_path / "scratch")
    finished = run("verify", tmp_path / "bundle", "--engine", "fp16", "--json")
    assert finished.status == 0, finished
    # In fp16 the measure is transformers' own error in fp16, on the same questions.
    packed = _sample(Decider(open_runner(tmp_path / "bundle")), 128, None)
    rounded = replace(d1a, trunk=deepcopy(d1a.trunk).half())
    own = []
    for branch in packed.branches:
        ids, ends = packed.state + branch.ids, [len(packed.state) + end for end in branch.option_ends]
        own.append(np.abs(np.subtract(rounded.of_ids(ids, ends), d1a.of_ids(ids, ends))).max())
    for stage, limit in zip(finished.json["stages"], (0.005, 3 * np.mean(own)), strict=True):
        probabilities, changed = stage["comparisons"]
        assert 0 < probabilities["largest_error" if stage["engine"] == "portable" else "mean_error"] < limit
        assert changed["relative_errors"] == [0] * 8


@pytest.mark.slow
def test_an_export_that_is_not_quantised_verifies(tmp_path):
    convert_plain(save_d1a(tmp_path, bits=None).folder, tmp_path / "bundle", context=96, precision="fp32")
    assert set(load_file(tmp_path / "bundle/embeddings.safetensors")) == {
        f"{table}.weight" for table in TABLES
    }
    assert coremill.verify(tmp_path / "bundle", text="Short.").stages[0].comparisons[0].worst < 1e-5


@pytest.mark.slow
def test_an_unmerged_export_answers_as_peft_does_with_its_adapter_attached(tmp_path):
    unmerged = save_d1a(tmp_path, bits=4, unmerged=True)
    adapter = unmerged.folder / "adapter"
    assert all(
        key.startswith("base_model.model.layers.") for key in load_file(adapter / "adapter_model.safetensors")
    )
    convert_plain(unmerged.folder, tmp_path / "bundle", context=128)
    question = {"type": "choice", "instructions": "Who?", "criteria": dict.fromkeys("abc")}
    answers = coremill.load(tmp_path / "bundle").decide({"state": "A box.", "questions": {"q": question}})
    expected = unmerged.probabilities("A box.", "Who?", "abc")
    assert [*answers["answers"]["q"]["probabilities"].values()] == pytest.approx(expected, abs=0.005)
    assert coremill.verify(tmp_path / "bundle").passed
    twice = run("convert", unmerged.folder, "-o", tmp_path / "twice", "--adapter", adapter)
    assert_refused(twice, "already gets that adapter")
    edit_json(unmerged.folder / "d1a_config.json", adapter=...)
    assert not coremill.verify(tmp_path / "bundle").passed


@pytest.mark.slow
def test_verify_fails_against_another_head(d1a, pointer_bundle, tmp_path):
    other = shutil.copytree(d1a.folder, tmp_path / "other")
    save_file({**d1a.head, "k.weight": -d1a.head["k.weight"]}, other / "head.safetensors")
    finished = run("verify", pointer_bundle, "--against", other, "--json")
    assert finished.status == 1
    assert [each["passed"] for each in finished.json["stages"][0]["comparisons"]] == [False, False]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"format": "d1a-torch"}, "training run"),
        ({"format": "other"}, "'other'"),
        ({"format_version": 2}, "format_version is 2"),
        ({"adapter": "unmerged"}, "lacks adapter/adapter_config.json"),
        ({"adapter": "switched"}, "'switched'"),
        ({"leading_ids": []}, "the tokenizer gives [2]"),
        ({"delimiter_ids": [4, 3, 5, 6, 7]}, "delimiter_ids"),
        ({"pad_id": 1}, "pad_id is 1"),
        ({"temperature": 0}, "positive"),
        ({"head": "absent.safetensors"}, "absent.safetensors"),
    ],
)
def test_an_export_that_does_not_add_up_is_refused(changes, phrase, d1a, tmp_path):
    folder = shutil.copytree(d1a.folder, tmp_path / "export")
    edit_json(folder / "d1a_config.json", **changes)
    assert_refused(run("convert", folder, "-o", tmp_path / "bundle"), phrase)


def test_a_release_with_only_its_tables_is_refused(d1a, pointer_bundle, tmp_path):
    folder = shutil.copytree(d1a.folder, tmp_path / "release", ignore=shutil.ignore_patterns("model*"))
    shutil.copy(pointer_bundle / "embeddings.safetensors", folder)
    assert_refused(run("convert", folder, "-o", tmp_path / "bundle"), "none of the layers")


def test_each_kind_of_bundle_refuses_the_others_task(tiny_llama, tiny_bundle, pointer_bundle, tmp_path):
    assert_refused(
        run("convert", tiny_llama[0], "-o", tmp_path / "bundle", "--layout", "pointer"), "pointer head"
    )
    assert_refused(run("decide", tiny_bundle, "-", stdin="{}"), "cannot answer closed questions")
    assert_refused(run("generate", pointer_bundle, "--prompt", "Hello"), "cannot continue a text")


@pytest.mark.slow
def test_the_default_bundle_is_ready_to_ship(d1a, tmp_path):
    assert_ready_to_ship(d1a.folder, tmp_path / "bundle", bits=16, forced=["N13"])

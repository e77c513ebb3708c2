import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import coremill
from coremill.builder.layouts import chunks
from coremill.formats.manifest.storage import read_manifest
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

IDS = random_ids(21)


def test_the_ports_are_those_that_the_format_document_gives(tiny_bundle):
    manifest = read_manifest(tiny_bundle)
    first, second, head = (manifest.function(call) for call in manifest.plans["score"].calls)
    assert [(port.name, port.type, port.shape) for port in first.inputs] == [
        ("embeddings", "fp16", (1, 8, 48)),
        ("cos", "fp16", (1, 1, 8, 12)),
        ("sin", "fp16", (1, 1, 8, 12)),
        ("write_index", "int32", (1,)),
        ("mask", "fp16", (1, 1, 8, 96 + 16)),
    ]
    assert [(state.name, state.shape) for state in first.states + second.states] == [
        ("kv_cache_1", (4, 2, 96 + 16, 32)),
        ("kv_cache_2", (2, 2, 96 + 16, 32)),
    ]
    assert [(port.name, port.shape) for port in head.outputs] == [("logits_0", (1, 8, 277))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"chunks": 1},
        {"chunks": 3},
        {"separate": True},
        {"separate": True, "cache": "io"},
        {"batch": 1},
        {"batch": 500},
        {"step": 1},
        {"step": 16, "batch": 16},
        {"step": 16, "batch": 16, "separate": True},
        {"step": 16, "batch": 4},
    ],
    ids=str,
)
def test_every_arrangement_gives_the_same_logits(tiny_llama, tmp_path, options):
    folder, model = tiny_llama
    convert_plain(folder, tmp_path / "bundle", **{"context": 40, "batch": 8, **options})
    assert_close(coremill.load(tmp_path / "bundle").logits(IDS, 11), reference_logits(model, IDS)[11:])
    assert coremill.verify(tmp_path / "bundle").passed


def test_fp32_with_plain_cache_tensors_is_exact_to_rounding(tiny_llama, tmp_path):
    folder, model = tiny_llama
    convert_plain(folder, tmp_path / "bundle", context=40, batch=8, precision="fp32", cache="io")
    ours = coremill.load(tmp_path / "bundle", "fp16").logits(IDS, 11)
    assert_close(ours, reference_logits(model, IDS)[11:], limit=1e-5)


def test_padding_changes_neither_logits_nor_cache(tiny_llama, tmp_path):
    folder, model = tiny_llama
    for cache in ("state", "io"):
        convert_plain(folder, tmp_path / cache, context=128, batch=64, cache=cache)
        assert_close(coremill.load(tmp_path / cache, "fp16").logits(IDS, 3), reference_logits(model, IDS)[3:])


def test_chunks_stay_within_the_size_and_layer_limits():
    assert chunks.fill_packages([100_000_000] * 28, 16) == [
        range(0, 7),
        range(7, 14),
        range(14, 21),
        range(21, 28),
    ]
    assert chunks.fill_packages([7_000_000] * 30, 16) == [range(0, 15), range(15, 30)]
    assert chunks.fill_packages([900_000_000, 100_000_000, 100_000_000], 16) == [range(0, 1), range(1, 3)]
    assert chunks.even_ranges(7, 3) == [range(0, 3), range(3, 5), range(5, 7)]


def test_a_head_past_the_size_limit_takes_several_packages(tmp_path, monkeypatch):
    model = save_tiny(tmp_path / "model", vocab_size=20802)
    monkeypatch.setattr(chunks, "MAX_PACKAGE_BYTES", 1_600_000)
    summary = convert_plain(tmp_path / "model", tmp_path / "bundle", context=32)
    assert {"head_1.mlpackage", "head_2.mlpackage"} <= summary.sizes.keys()
    assert_close(coremill.load(tmp_path / "bundle").logits(IDS), reference_logits(model, IDS))


@pytest.mark.slow
def test_memory_does_not_follow_the_weights(tmp_path):
    def peak(layers):
        save_tiny(tmp_path / f"{layers}", num_hidden_layers=layers, hidden_size=256, intermediate_size=2048)
        tracemalloc.start()
        size = sum(
            convert_plain(tmp_path / f"{layers}", tmp_path / f"{layers}.bundle", context=32).sizes.values()
        )
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([highest, size])

    more_memory, more_weights = peak(16) - peak(4)
    assert more_memory < more_weights / 8


@pytest.mark.slow
def test_converting_and_generating_need_no_torch_and_none_of_coremltools_native_parts(llama_folder, tmp_path):
    script = """
import shutil, sys
for name in ("torch", "transformers", "coremltools.libmilstoragepython", "coremltools.libmodelpackage"):
    sys.modules[name] = None
import coremill
coremill.convert(sys.argv[1], sys.argv[2], context=64)
shutil.rmtree(sys.argv[1])
print(coremill.load(sys.argv[2], "portable").generate("Hi", max_tokens=3, end_ids=[]).tokens)
assert "coremltools" not in sys.modules
"""
    command = [sys.executable, "-c", script, llama_folder, tmp_path / "bundle"]
    assert len(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)) == 3


def test_the_licence_travels_with_the_bundle(llama_folder, tmp_path):
    (llama_folder / "LICENSE.txt").write_text("Terms")
    (llama_folder / "README.md").write_text(
        "---\nlibrary_name: transformers\nlicense: apache-2.0\n---\n# Model"
    )
    convert_plain(llama_folder, tmp_path / "bundle", context=32)
    assert (tmp_path / "bundle" / "LICENSE.txt").read_text() == "Terms"
    assert read_manifest(tmp_path / "bundle").source.license == "apache-2.0"


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["--chunks", 4], ["--chunks is 4", "3 layers"]),
        (["--context", 10**9], ["--context", "262144"]),
        (["--layout", "mine"], ["no layout 'mine'", "native"]),
        (["--revision", "main"], ["--revision is for hub ids"]),
    ],
)
def test_bad_options_are_refused(tiny_llama, tmp_path, arguments, phrases):
    assert_refused(run("convert", tiny_llama[0], "-o", tmp_path / "bundle", *arguments), *phrases)
    assert not any(tmp_path.iterdir())


def test_a_prefix_starts_each_package_s_name_and_xcode_has_a_description(llama_folder, tiny_bundle, tmp_path):
    (llama_folder / "README.md").write_text("---\nlicense: mit\n---\n")
    out = tmp_path / "out"
    convert_plain(llama_folder, out, context=96, batch=8, chunks=2, prefix="tiny")
    assert {path.stem for path in out.glob("*.mlpackage")} == {"tiny_chunk_1", "tiny_chunk_2", "tiny_head_1"}
    np.testing.assert_array_equal(
        coremill.load(out).logits([5, 6]), coremill.load(tiny_bundle).logits([5, 6])
    )
    about = coremill.Model(out / "tiny_head_1.mlpackage").get_spec().description.metadata
    assert (about.license, about.versionString) == ("mit", coremill.__version__)
    assert about.shortDescription == "Part of a llama model, converted with coremill."
    with pytest.raises(coremill.CoremillError, match="`prefix`"):
        convert_plain(llama_folder, tmp_path / "other", prefix="../up")

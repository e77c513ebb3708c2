"""`max_size`, shared embeddings and packed tables."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import coremill
from coremill.bundle import open_runner
from coremill.utils.files import size_on_disk
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain

pytestmark = pytest.mark.filterwarnings("ignore:At 4 bits or fewer")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1024}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return folder, save_tiny(folder, **WIDE, tie_word_embeddings=True)


def manifest_of(bundle):
    return json.loads((bundle / "coremill.json").read_text())


@pytest.mark.slow
def test_the_whole_folder_fits_and_a_larger_one_loses_less(tied, tmp_path):
    ids, errors = random_ids(24, 1024), []
    for size in (0.8, 1.1, 1.5, 3.2):
        summary = convert_plain(tied[0], tmp_path / "bundle", context=32, max_size=size, force=True)
        assert 0.9 < size_on_disk(tmp_path / "bundle") / (size * 1e6) <= 1
        assert (
            f"to fit {size} MB" in summary.remarks[0]
            and not (tmp_path / "bundle/embeddings.safetensors").exists()
        )
        errors.append(np.std(coremill.load(tmp_path / "bundle").logits(ids) - reference_logits(tied[1], ids)))
    assert errors == sorted(errors, reverse=True) and summary.bits_per_weight == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"calibrate": True, "self_test": True, "fit_range": True}, {"layout": "anemll"}, {"separate": True}],
    ids=str,
)
def test_the_least_size_that_a_refusal_names_is_possible(llama_folder, tmp_path, options):
    with pytest.raises(coremill.OptionError, match="smallest possible") as refusal:
        convert_plain(llama_folder, tmp_path / "bundle", context=32, max_size=0.01, **options)
    least = float(re.search(r"takes ([\d.]+) MB", str(refusal.value))[1])
    convert_plain(llama_folder, tmp_path / "bundle", context=32, max_size=least, **options)
    assert size_on_disk(tmp_path / "bundle") <= least * 1e6
    assert_refused(
        run("convert", llama_folder, "-o", tmp_path / "b", "--max-size=1", "--lut=4"), "Leave out --lut"
    )


@pytest.mark.slow
def test_an_untied_table_is_packed_and_a_dry_run_says_so(tmp_path):
    save_tiny(tmp_path / "model", **WIDE)
    flags = "convert", tmp_path / "model", "-o", tmp_path / "bundle", "--context=32", "--max-size=1.3"
    assert "the table embeddings at 6 bits" in run(*flags, "--dry-run").out
    assert run(*flags).status == 0 and "file" in manifest_of(tmp_path / "bundle")["tables"]["embeddings"]
    assert coremill.verify(tmp_path / "bundle").passed


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp32"},
        {"int8": True},
        {"lut": 3, "head_lut": 3},
        {"head_lut": 6, "calibrate": True},
    ],
    ids=str,
)
def test_shared_rows_are_those_that_the_head_multiplies_by(tmp_path, options):
    """An odd width puts rows across bytes, and the last few rows would make a piece too short for the weight file."""
    shape = {"hidden_size": 20, "head_dim": 8, "num_hidden_layers": 1, "vocab_size": 16392}
    model = save_tiny(tmp_path / "model", **shape, tie_word_embeddings=True)
    convert_plain(tmp_path / "model", tmp_path / "bundle", context=32, share_embeddings=True, **options)
    manifest = manifest_of(tmp_path / "bundle")
    assert len(manifest["tables"]["embeddings"]["pieces"]) == 2
    table = open_runner(tmp_path / "bundle").tables["embeddings"]

    hidden = np.random.default_rng(0).standard_normal((1, 8, 20)).astype(np.float16).astype(np.float32)
    logits = coremill.Model(tmp_path / "bundle/head_1.mlpackage", "decode").predict({"hidden": hidden})
    normed = model.model.norm(torch.from_numpy(hidden)).detach().numpy()[0, 0]
    expected = np.concatenate([logits["logits_0"], logits["logits_1"]], axis=-1)[0, 0]
    np.testing.assert_allclose(table.read() @ normed, expected, atol=0.01)
    assert np.array_equal(table.take(np.arange(16320, 16392)), table.read()[16320:])
    assert coremill.verify(tmp_path / "bundle").passed


def test_todays_flags_keep_the_table_and_an_untied_head_is_not_shared(tied, tmp_path):
    convert_plain(tied[0], tmp_path / "plain", context=32, lut=4)
    assert "file" in manifest_of(tmp_path / "plain")["tables"]["embeddings"]
    assert manifest_of(tmp_path / "plain")["tables"]["embeddings"]["file"] == "embeddings.safetensors"

    save_tiny(tmp_path / "model", vocab_size=280)
    edit_json(tmp_path / "model/config.json", tie_word_embeddings=True)
    with pytest.warns(coremill.CoremillWarning) as warned:
        convert_plain(tmp_path / "model", tmp_path / "untied", context=32, share_embeddings=True)
    assert "not tied" in str(warned[-1].message) and (tmp_path / "untied/embeddings.safetensors").exists()
    edit_tensors(
        tmp_path / "model", lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    )
    convert_plain(tmp_path / "model", tmp_path / "twice", context=32, share_embeddings=True)
    assert not (tmp_path / "twice/embeddings.safetensors").exists()


def test_a_piece_that_is_not_where_the_manifest_says_is_refused(tied, tmp_path):
    convert_plain(tied[0], tmp_path / "bundle", context=32, lut=4, share_embeddings=True)
    tables = manifest_of(tmp_path / "bundle")["tables"]
    tables["embeddings"]["pieces"][0]["values"] += 64
    edit_json(tmp_path / "bundle/coremill.json", tables=tables)
    assert_refused(run("generate", tmp_path / "bundle", "--prompt=a"), "weight.bin", "is not at offset")


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_mlx_unpacks_a_table_to_the_hosts_rows(tied, tmp_path, bits):
    mx = pytest.importorskip("mlx.core")
    convert_plain(tied[0], tmp_path / "bundle", context=32, embedding_bits=bits)
    stored = load_file(tmp_path / "bundle/embeddings.safetensors")
    scales, biases = (
        mx.array(stored[f"embeddings.{part}"].astype(np.float32)) for part in ("scales", "biases")
    )
    theirs = np.array(mx.dequantize(mx.array(stored["embeddings.weight"]), scales, biases, 64, bits))
    np.testing.assert_allclose(
        open_runner(tmp_path / "bundle").tables["embeddings"].read(), theirs, atol=1e-6
    )
    source = tied[1].get_input_embeddings().weight.detach().numpy()
    assert np.std(theirs - source) / np.std(source) < 1.5 / 2**bits

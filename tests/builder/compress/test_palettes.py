"""Palettes and int8, through the saved package."""

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools._deps import kmeans1d
from coremltools.optimize.coreml import decompress_weights
from transformers import AutoTokenizer

import coremill
from coremill.builder.compress.palette import fit_palette
from coremill.builder.compress.scheme import allocate
from coremill.formats.coreml.reader import read_program
from coremill.formats.mil import DataType, Mapped
from coremill.formats.tensors import LazyTensor
from tests.support.apple import assert_apple_agrees_with_bundle, weights_folder
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close, worst_error

pytestmark = pytest.mark.filterwarnings("ignore:At 4 bits or fewer")
IDS = random_ids(20)
FORMS = [{"lut": bits} for bits in (1, 2, 3, 4, 6, 8)] + [{"int8": True}, {"lut": 4, "calibrate": True}]


@pytest.mark.slow
@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6, 8])
def test_the_error_is_within_a_hundredth_of_the_exact_optimum(bits):
    weights = np.random.default_rng(0).standard_t(4, size=(16, 600)).astype(np.float16)
    palette, reported = fit_palette(LazyTensor.of("w", weights), bits, 8, DataType.FP32)
    least = 0.0
    for group in weights.reshape(2, -1):
        values, counts = np.unique(group.astype(np.float64), return_counts=True)
        exact = kmeans1d.cluster(values, 2**bits, weights=counts)
        least += np.sum(counts * (values - np.array(exact.centroids)[exact.clusters]) ** 2)
    error = np.linalg.norm(palette.dense() - weights)
    assert least**0.5 * 0.999 < error < least**0.5 * 1.01
    assert reported == pytest.approx(error / np.linalg.norm(weights.astype(np.float32)), rel=1e-3)


def test_constant_sparse_and_few_valued_groups_are_kept_exactly():
    weights = np.zeros((12, 40), np.float32)
    weights[4:8], weights[9, 3] = np.tile([-1, 0.5, 2, 2], 10), 7
    np.testing.assert_array_equal(
        fit_palette(LazyTensor.of("w", weights), 2, 4, DataType.FP16)[0].dense(), weights
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", FORMS, ids=str)
def test_our_engine_uses_the_weights_that_coremltools_decompresses(tiny_llama, tmp_path, options):
    convert_plain(
        tiny_llama[0], tmp_path / "bundle", context=32, batch=8, separate=True, cache="io", **options
    )
    assert_apple_agrees_with_bundle(tmp_path / "bundle", tmp_path / "scratch")
    package = tmp_path / "bundle" / "chunk_1_decode.mlpackage"
    decompress_weights(ct.models.MLModel(str(package), skip_model_load=True)).save(
        str(tmp_path / "dense.mlpackage")
    )
    ours, theirs = (coremill.Model(path, engine="fp16") for path in (package, tmp_path / "dense.mlpackage"))
    kinds = [
        {op.type for op in read_program(p).functions["main"].operations}
        for p in (package, tmp_path / "dense.mlpackage")
    ]
    assert [any(kind.startswith("constexpr") for kind in each) for each in kinds] == [True, False]
    random = np.random.default_rng(0)
    ports = read_program(package).functions["main"].inputs
    inputs = {port.name: random.normal(size=port.type.shape).astype(np.float32) for port in ports}
    assert_close(ours.predict(inputs)["next_hidden"], theirs.predict(inputs)["next_hidden"], limit=0.003)


@pytest.mark.slow
def test_each_extra_bit_brings_the_logits_closer(tiny_llama, tmp_path):
    folder, model = tiny_llama
    errors = []
    for bits in (2, 3, 4, 6, 8):
        convert_plain(folder, tmp_path / str(bits), context=32, lut=bits)
        errors.append(
            worst_error(coremill.load(tmp_path / str(bits)).logits(IDS), reference_logits(model, IDS))
        )
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.02


@pytest.mark.slow
def test_functions_share_one_fit_and_the_bytes_repeat(tiny_llama, tmp_path):
    options = {"context": 32, "lut": 4, "calibrate": True}
    convert_plain(tiny_llama[0], tmp_path / "both", **options)
    convert_plain(tiny_llama[0], tmp_path / "apart", separate=True, **options)
    both, alone = tmp_path / "both" / "chunk_1.mlpackage", tmp_path / "apart" / "chunk_1_decode.mlpackage"
    assert (weights_folder(both) / "weight.bin").read_bytes() == (
        weights_folder(alone) / "weight.bin"
    ).read_bytes()


@pytest.mark.slow
def test_the_defaults_are_grouped_tables_and_a_wider_head(tiny_llama, tmp_path):
    finished = run("convert", tiny_llama[0], "-o", tmp_path / "bundle", "--lut=4", "--context=32")
    assert finished.err.startswith("Calibrating, which should take")
    operations = read_program(tmp_path / "bundle" / "chunk_1.mlpackage").functions["decode"].operations
    tables = [op.inputs["lut"][0].type.shape for op in operations if op.type == "constexpr_lut_to_dense"]
    assert (len(tables), tables[0]) == (21, (6, 1, 1, 1, 16, 1))
    assert "lm_head.weight: left alone, as no group divides its 277 rows" in finished.out
    save_tiny(tmp_path / "even", vocab_size=282)
    summary = run("convert", tmp_path / "even", "-o", tmp_path / "b", "--lut=6", "--json")
    assert (summary.json["bits_per_weight"], summary.err) == ({"body": 6, "head": 8}, "")
    assert summary.json["remarks"] == ["lm_head.weight: groups of 6, as it has 282 rows."]
    assert convert_plain(tmp_path / "even", tmp_path / "c", lut=6, head_lut=3).bits_per_weight["head"] == 3


@pytest.mark.slow
def test_calibration_helps_and_takes_the_users_text(tiny_llama, tmp_path):
    text = "the quick brown fox jumps over the lazy dog. " * 60
    (tmp_path / "sample.txt").write_text(text, "utf-16")
    unseen = "a red hen sits by the old door, and five cows walk up to her now"
    losses, held_out = [], []
    for name, calibrate in (
        ("plain", ["--no-calibrate"]),
        ("fitted", ["--calibrate", tmp_path / "sample.txt"]),
    ):
        assert (
            run("convert", tiny_llama[0], "-o", tmp_path / name, "--lut=3", "--context=64", *calibrate).status
            == 0
        )
        losses.append(run("verify", tmp_path / name, "--text", text[:64], "--json").json["kl"])
        held_out.append(run("verify", tmp_path / name, "--text", unseen, "--json").json["kl"])
    assert losses[1] < losses[0] / 2
    assert held_out[1] < 0.7 * held_out[0]


def test_bits_meets_its_average_and_favours_the_sensitive_weights(llama_folder, tmp_path):
    def mute_the_first_mlp(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= 1e-3

    edit_tensors(llama_folder, mute_the_first_mlp)
    summary = convert_plain(llama_folder, tmp_path / "bundle", context=32, bits=4.5)
    assert 4.4 < summary.bits_per_weight["body"] <= 4.5
    operations = read_program(tmp_path / "bundle" / "chunk_1.mlpackage").functions["decode"].operations
    widths = [
        op.inputs["indices"][0].type.dtype.bits for op in operations if op.type == "constexpr_lut_to_dense"
    ]
    assert widths[4:7] == [3, 3, 3] and max(widths) > 4


def test_a_budget_goes_where_it_removes_most_harm():
    def cost(name, bits):
        return 10 * bits

    assert allocate({"a": 1, "b": 1, "c": 9, "d": 1}, cost, 4, 20) == {"a": 4, "b": 4, "c": 6, "d": 4}
    assert set(allocate(dict.fromkeys("abcd", 1), cost, 8, 0).values()) == {8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"lut": 8}),
        ("llama", {"lut": 1, "head_lut": 1, "precision": "fp32"}),
        ("phi3", {"int8": True, "embedding_bits": 8}),
        ("qwen2", {"lut": 4, "calibrate": True}),
    ],
    ids=str,
)
def test_verify_tells_loss_from_a_wrong_graph(tmp_path, model_type, options):
    save_tiny(tmp_path / "model", model_type, vocab_size=280, tie_word_embeddings=True)
    convert_plain(tmp_path / "model", tmp_path / "bundle", context=48, **options)
    report = run("verify", tmp_path / "bundle", "--engine=fp16", "--json").json
    assert [stage["name"] for stage in report["stages"]] == [
        "fp32 arithmetic",
        "fp16 rounding",
        "compression",
    ]
    assert report["passed"]
    assert report["kl"] > 10 * report["stages"][0]["comparisons"][0]["kl"]
    for factor, status in ((0.5, 1), (2, 0)):
        assert run("verify", tmp_path / "bundle", "--max-kl", report["kl"] * factor).status == status
    edit_json(tmp_path / "model" / "config.json", rope_parameters={"rope_theta": 20000.0})
    assert not coremill.verify(tmp_path / "bundle").stages[0].passed


def test_a_damaged_palette_is_not_taken_for_loss(tiny_llama, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "bundle", context=32, lut=4)
    constants = read_program(tmp_path / "bundle" / "chunk_1.mlpackage").constants()
    codes = next(c for c in constants if isinstance(c, Mapped) and c.type.dtype.is_packed)
    with codes.file.open("r+b") as file:
        file.seek(codes.offset + 64)
        file.write(bytes(8))
    assert [stage.passed for stage in coremill.verify(tmp_path / "bundle").stages] == [True, False]


@pytest.mark.slow
def test_perplexity_is_transformers_also_over_several_windows(tiny_llama, tiny_bundle):
    text = "abcdefghij" * 15
    report = run("verify", tiny_bundle, "--text", text, "--json").json
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama[0])
    windows = torch.tensor(tokenizer(text).input_ids).reshape(2, 75)
    with torch.no_grad():
        expected = tiny_llama[1](windows, labels=windows).loss.exp().item()
    assert (report["reference_perplexity"], report["perplexity"]) == pytest.approx(
        (expected, expected), rel=2e-3
    )


@pytest.mark.slow
def test_calibration_leaves_no_files_behind_even_when_interrupted(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def interrupt(activity, done, total):
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
        if activity == "Calibrating" and done == total - 2:
            raise KeyboardInterrupt

    with coremill.on_progress(interrupt), pytest.raises(KeyboardInterrupt):
        convert_plain(tiny_llama[0], tmp_path / "bundle", lut=4, calibrate=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--lut=5"], "1, 2, 3, 4, 6, 8"),
        (["--bits=9"], "from 1 to 8"),
        (["--lut=4", "--int8"], "one of them"),
        (["--calibrate"], "needs --lut"),
        (["--lut=4", "--calibrate=missing.txt"], "missing.txt"),
        (["--lut=4", "--calibrate=page.png"], "no image encoder"),
        (["--lut=4", "--calibrate=short.txt"], "only 2 tokens"),
    ],
)
def test_bad_requests_are_refused(tiny_llama, tmp_path, monkeypatch, arguments, phrase):
    monkeypatch.chdir(tmp_path)
    for name in ("page.png", "short.txt"):
        (tmp_path / name).write_text("Hi")
    assert_refused(run("convert", tiny_llama[0], "-o", "bundle", *arguments), phrase)

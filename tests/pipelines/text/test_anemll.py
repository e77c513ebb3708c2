"""The `anemll` contract, driven as a host that knows only `meta.yaml` and the ports would."""

import json

import coremltools as ct
import numpy as np
import pytest
import torch
import yaml

import coremill
from coremill.engines import compiling
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.checkpoints import CHAT_TEMPLATE, random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

CONTEXT, BATCH = 32, 8
FP16, INT32 = "FLOAT16", "INT32"


def parameters_of(folder):
    return yaml.safe_load((folder / "meta.yaml").read_text())["model_info"]["parameters"]


def drive(folder, ids, prompt_length, engine):
    """The logits from the prompt's last token on. That token is prefilled, and then fed again."""
    meta = parameters_of(folder)
    prefix, count = meta["model_prefix"], meta["num_chunks"]

    def load(part, function=None):
        return coremill.Model(folder / f"{prefix}_{part}.mlpackage", function, engine)

    embeddings, head = load("embeddings"), load("lm_head")
    names = [f"FFN_PF_chunk_{number:02}of{count:02}" for number in range(1, count + 1)]
    chunks = {function: [load(name, function) for name in names] for function in ("infer", "prefill")}
    state = chunks["prefill"][0].make_state()
    mask = np.triu(np.full((CONTEXT, CONTEXT), -np.inf, np.float16), 1)

    def step(function, block, start):
        hidden = embeddings.predict({"input_ids": np.array([block], np.int32)})["hidden_states"]
        positions = np.arange(start, start + len(block), dtype=np.int32)
        inputs = {
            "position_ids": positions,
            "current_pos": positions[:1],
            "causal_mask": mask[None, None, positions],
        }
        for chunk in chunks[function]:
            hidden = chunk.predict({"hidden_states": hidden, **inputs}, state)["output_hidden_states"]
        return hidden

    for start in range(0, prompt_length, BATCH):
        step("prefill", (ids[:prompt_length] + [0] * BATCH)[start : start + BATCH], start)
    logits = []
    for position in range(prompt_length - 1, len(ids)):
        pieces = head.predict({"hidden_states": step("infer", [ids[position]], position)})
        logits.append(np.concatenate([pieces[f"logits{n + 1}"][0, 0] for n in range(meta["split_lm_head"])]))
    return np.array(logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "prefix"),
    [
        ("llama", {}, "llama"),
        ("qwen2", {}, "qwen25"),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, "qwen"),
        ("gemma3_text", {"head_dim": 16, "sliding_window": CONTEXT}, "gemma3"),
    ],
)
def test_leftover_layers_and_vocabulary_match_transformers(model_type, settings, prefix, tmp_path):
    model = save_tiny(tmp_path / "model", model_type, num_hidden_layers=5, **settings)  # 277 tokens
    out, ids = tmp_path / "out", [*random_ids(CONTEXT - 1), 276]
    convert_plain(tmp_path / "model", out, layout="anemll", context=CONTEXT, batch=BATCH, chunks=3)
    assert parameters_of(out)["model_prefix"] == prefix
    assert parameters_of(out).get("sliding_window") == settings.get("sliding_window")
    expected = reference_logits(model, ids)
    for length in (1, BATCH - 1, BATCH, BATCH + 1, CONTEXT):
        assert_close(drive(out, ids, length, "portable"), expected[length - 1 :])
    assert_close(drive(out, ids, 11, "fp16"), expected[10:])
    assert_close(coremill.load(out).logits(ids, 13), expected[13:])
    assert_apple_agrees_with_bundle(out, tmp_path / "scratch")


def described(features):
    arrays = {
        f.name: f.type.stateType.arrayType if f.type.HasField("stateType") else f.type.multiArrayType
        for f in features
    }
    return {name: (a.ArrayDataType.Name(a.dataType), list(a.shape)) for name, a in arrays.items()}


def test_files_and_metadata(tiny_llama, tmp_path):
    out = tmp_path / "out"
    options = ("--context", CONTEXT, "--batch", BATCH, "--chunks", 2, "--lut", 6, "--embedding-bits", 8)
    assert (
        run("convert", tiny_llama[0], "-o", out, "--layout", "anemll", "--prefix", "my", *options).status == 0
    )
    assert parameters_of(out) == {
        "context_length": CONTEXT,
        "batch_size": BATCH,
        "lut_embeddings": "none",  # no group divides 277 rows, and the name says so
        "lut_ffn": 6,
        "lut_lmhead": 8,
        "num_chunks": 2,
        "model_prefix": "my",
        "embeddings": "my_embeddings.mlmodelc",
        "lm_head": "my_lm_head_lut8.mlmodelc",
        "ffn": "my_FFN_PF_lut6_chunk_01of02.mlmodelc",
        "split_lm_head": 8,
        "prefill_dynamic_slice": True,
        "vocab_size": 277,
        "lm_head_chunk_sizes": [35, 35, 35, 35, 35, 34, 34, 34],
    }
    chunk = ct.utils.load_spec(str(out / "my_FFN_PF_lut6_chunk_02of02.mlpackage")).description
    metadata = {key.removeprefix("com.anemll."): value for key, value in chunk.metadata.userDefined.items()}
    assert "coremill" in metadata.pop("info")
    assert metadata == {
        "context_length": "32",
        "batch_size": "8",
        "lut_bits": "6",
        "num_chunks": "2",
        "chunk_no": "2",
        "functions": "infer,prefill",
    }
    assert chunk.defaultFunctionName == "infer"
    ids = ct.utils.load_spec(str(out / "my_embeddings.mlpackage")).description.input
    assert described(ids) == {"input_ids": (INT32, [1, 1])}
    assert [list(s.shape) for s in ids[0].type.multiArrayType.enumeratedShapes.shapes] == [[1, 1], [1, BATCH]]
    assert set(json.loads((out / "config.json").read_text())) == {"tokenizer_class", "model_type"}
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"] == CHAT_TEMPLATE


@pytest.mark.slow
def test_palettes_in_all_three_packages(tmp_path):
    model = save_tiny(tmp_path / "model", vocab_size=320)
    out, ids = tmp_path / "out", random_ids(12)
    convert_plain(
        tmp_path / "model", out, layout="anemll", context=CONTEXT, batch=BATCH, lut=8, embedding_bits=8
    )
    assert {path.stem for path in out.glob("*.mlpackage")} == {
        "llama_embeddings_lut8",
        "llama_FFN_PF_lut8_chunk_01of01",
        "llama_lm_head_lut8",
    }
    assert_close(coremill.load(out).logits(ids, 9), reference_logits(model, ids)[9:])
    assert_apple_agrees_with_bundle(out, tmp_path / "scratch")


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "chunks"), [(2.0**13, 2), (2.0**15, 1)])
def test_a_fitted_range_passes_true_values_between_chunks(gain, chunks, tmp_path):
    model = save_tiny(tmp_path / "model")
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight *= gain
    model.save_pretrained(tmp_path / "model")
    options = {"layout": "anemll", "context": CONTEXT, "batch": BATCH, "fit_range": True}
    summary = convert_plain(tmp_path / "model", tmp_path / "out", chunks=chunks, **options)
    assert any("Range fitting" in remark for remark in summary.remarks)
    ids = random_ids(20)
    assert_close(drive(tmp_path / "out", ids, 11, "fp16"), reference_logits(model, ids)[10:])
    assert_apple_agrees_with_bundle(tmp_path / "out", tmp_path / "scratch")
    if chunks == 1:
        with pytest.raises(coremill.UnsupportedError, match="`chunks=1`"):
            convert_plain(tmp_path / "model", tmp_path / "other", chunks=2, **options)


def test_what_the_contract_cannot_hold_is_refused(tiny_llama, tmp_path):
    save_tiny(tmp_path / "model", "mistral", sliding_window=5)
    convert = ("convert", "-o", tmp_path / "out", "--layout", "anemll")
    assert_refused(run(*convert, tmp_path / "model"), "anemll layout has no port", "window=5")
    assert_refused(run(*convert, tiny_llama[0], "--prefix", "../up"), "--prefix")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(compiling.can_compile(), reason="the refusal is for other systems")
def test_compiling_needs_a_mac(tiny_llama, tmp_path):
    assert_refused(run("convert", tiny_llama[0], "-o", tmp_path / "out", "--compile"), "needs macOS")


@pytest.mark.skipif(not compiling.can_compile(), reason="only macOS has the compiler")
def test_compiled_models_are_written_and_run(tiny_llama, tmp_path):
    out, ids = tmp_path / "out", random_ids(12)
    convert_plain(tiny_llama[0], out, layout="anemll", context=CONTEXT, batch=BATCH, compile=True)
    (out / "coremill.json").unlink()
    assert len(list(out.glob("*.mlmodelc"))) == 3
    assert_close(coremill.load(out).logits(ids, 9), reference_logits(tiny_llama[1], ids)[9:])

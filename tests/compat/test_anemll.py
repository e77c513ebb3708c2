"""`compat anemll` and `compat anemll-chat`."""

import shutil

import numpy as np
import pytest
import yaml

import coremill
from coremill.engines.compiling import can_compile
from tests.support.apple import load_with_coremltools
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.parity import assert_close

SMALL = ("--context", 64, "--batch", 8, "--lut2", "none", "--lut3", "none")


def models(folder):
    return sorted(path.stem for path in folder.glob("*.mlpackage"))


def test_the_defaults_are_the_scripts(tiny_llama, tmp_path):
    finished = run("compat", "anemll", "--model", tiny_llama[0], "--output", tmp_path, "--skip-check")
    assert finished.status == 0 and "Step 8" in finished.out and "--calibrate" in finished.err
    assert models(tmp_path) == [
        "llama_FFN_PF_lut4_chunk_01of02",
        "llama_FFN_PF_lut4_chunk_02of02",
        "llama_embeddings",
        "llama_lm_head_lut6",
    ]
    parameters = yaml.safe_load((tmp_path / "meta.yaml").read_text())["model_info"]["parameters"]
    keys = ("context_length", "batch_size", "lut_embeddings", "lut_ffn", "lut_lmhead", "num_chunks")
    assert [parameters[key] for key in keys] == [512, 64, "none", 4, 6, 2]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_steps_run_apart_give_the_same_files(tiny_llama, tmp_path):
    def convert(output, *steps):
        return run(
            "compat", "anemll", "--model", tiny_llama[0], "--output", tmp_path / output, *SMALL, *steps
        )

    def weights(output):
        return [
            path.read_bytes()
            for path in sorted((tmp_path / output).glob("*.mlpackage/Data/**/*.*"))
            if path.is_file()
        ]

    assert convert("whole").status == convert("apart", "--only", 1).status == 0
    assert [path.name for path in (tmp_path / "apart").iterdir()] == ["llama_embeddings.mlpackage"]
    assert_refused(convert("apart", "--restart", 3), "llama_lm_head.mlpackage", "step 1")
    assert convert("apart", "--only", 2).status == convert("apart", "--restart", 3).status == 0
    assert weights("apart") == weights("whole") != []
    (stale := tmp_path / "whole" / "llama_lm_head.mlmodelc").mkdir(exist_ok=True)
    assert convert("whole", "--only", 2).status == 0 and not stale.exists()
    assert convert("whole", "--only", 8).out == convert("apart", "--only", 8).out
    if not can_compile():
        assert_refused(convert("whole", "--only", 6), "needs macOS")


def palettes_in(package):
    """The rows of each of the package's weights with its count of palettes, as coremltools reads them."""
    _, program = load_with_coremltools(package)
    found = (
        op for each in program.functions.values() for op in each.find_ops(op_type="constexpr_lut_to_dense")
    )
    return {(op.indices.shape[0], op.lut.shape[0]) for op in found}


@pytest.mark.slow
@pytest.mark.parametrize("calibrate", [(), ("--calibrate",)])
def test_each_part_has_its_own_groups(calibrate, tmp_path):
    save_tiny(tmp_path / "model", vocab_size=320)
    out = tmp_path / "out"
    flags = ("--lut1", "8,tensor", "--lut2", "8,4", "--lut3", "8,0", "--chunk", 1, *calibrate)
    assert run("compat", "anemll", "--model", tmp_path / "model", "--output", out, *SMALL, *flags).status == 0
    layers, embeddings, head = map(palettes_in, sorted(out.glob("*.mlpackage")))
    assert (embeddings, layers, head) == ({(320, 1)}, {(24, 6), (48, 12), (80, 20)}, {(40, 1)})
    parameters = yaml.safe_load((out / "meta.yaml").read_text())["model_info"]["parameters"]
    assert [parameters[f"lut_{part}_per_channel"] for part in ("embeddings", "ffn", "lmhead")] == [0, 4, 0]
    assert run("verify", out).status == 0


def test_the_flags_of_0_3_5_are_mapped_or_accepted(tiny_llama, tmp_path):
    accepted = (
        "--skip-anemll-dedup",
        "--dynamic-prefill-slice",
        "--single-cache",
        "--force-mlprogram-compile",
    )
    convert = (
        "compat",
        "anemll",
        "--model",
        tiny_llama[0],
        "--context",
        16,
        "--only",
        3,
        *accepted,
        "--output",
    )
    assert run(*convert, tmp_path / "a", "--no-lut", "--chunk", "auto").status == 0
    assert run(*convert, tmp_path / "b", "--lut2", "6,4", "--chunk-no", 2).status == 0
    assert models(tmp_path / "a") + models(tmp_path / "b") == [
        "llama_FFN_PF_chunk_01of01",
        "llama_FFN_PF_lut6_chunk_02of02",
    ]
    assert_refused(run(*convert, tmp_path / "c", "--no-lut", "--chunk-no", 3), "there are 2 chunks")


@pytest.mark.slow
def test_automatic_chunks_fit_the_size(tmp_path):
    save_tiny(
        tmp_path / "model", hidden_size=128, intermediate_size=1536, num_hidden_layers=5
    )  # 1.3 MB a layer
    convert = ("compat", "anemll", "--model", tmp_path / "model", "--output", tmp_path / "out", *SMALL)
    assert run(*convert, "--only", 3, "--chunk", "auto", "--max-chunk-mb", 3).status == 0
    sizes = [path.stat().st_size for path in (tmp_path / "out").rglob("weight.bin")]
    assert len(sizes) == 3 and 2e6 < max(sizes) < 3e6
    assert_refused(run(*convert, "--chunk", "auto", "--max-chunk-mb", 1), "--max-chunk-mb")


@pytest.mark.slow
def test_a_scale_keeps_a_large_residual_within_fp16(tmp_path):
    model, ids = save_tiny(tmp_path / "model"), random_ids(12)
    model.model.layers[0].mlp.down_proj.weight.data *= 2.0**16
    model.save_pretrained(tmp_path / "model")
    convert = ("compat", "anemll", "--model", tmp_path / "model", "--output", tmp_path / "out", *SMALL)
    finished = run(*convert, "--chunk", 1, "--fp16-scale", 0.48)
    assert finished.status == 0 and "counts as auto" in finished.err
    assert_close(coremill.load(tmp_path / "out", "fp16").logits(ids), reference_logits(model, ids))


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--argmax", "give logits"),
        ("--split-rotate", "no rotating functions"),
        ("--static-prefill-slice", "current_pos"),
        ("--allow-missing-weights", "wrong text"),
        ("--clamp 55000", "--fp16-scale auto"),
        ("--lut2 5", "BITS,GROUP"),
        ("--lut3 6,many", "BITS,GROUP"),
        ("--chunk some", "some"),
        ("--fp16-scale 0", "range"),
    ],
)
def test_a_flag_that_we_cannot_follow_is_refused_with_a_reason(flags, phrase, tiny_llama, tmp_path):
    finished = run("compat", "anemll", "--model", tiny_llama[0], "--output", tmp_path / "out", *flags.split())
    assert_refused(finished, flags.split()[0], phrase)
    assert not (tmp_path / "out").exists()


def test_chat_can_turn_thinking_off(published):
    template = published / "chat_template.jinja"
    template.write_text(template.read_text() + "{% if enable_thinking is false %}Quickly:{% endif %}")
    chat = ("compat", "anemll-chat", "--d", published, "--prompt", "Hi", "--max-tokens", 5, "--cpu")
    reply = coremill.load(published).generate("Hi", max_tokens=5, template_vars={"enable_thinking": False})
    assert run(*chat, "--no-think").out == reply.text + "\n" != run(*chat).out


@pytest.mark.slow
def test_chat_takes_the_names_of_the_rotating_files(anemll_release, tmp_path):
    folder = shutil.copytree(anemll_release("gemma-split")[0], tmp_path / "copy")
    chat = ("compat", "anemll-chat", "--d", folder, "--prompt", "Past the window.", "--max-tokens", 5)
    expected = run(*chat, "--sliding-window", 20).out
    assert_refused(run(*chat, "--sliding-window", 512), "made for 20")
    (folder / "meta.yaml").unlink()
    names = (
        "--embed",
        "gemma3_embeddings",
        "--ffn",
        "gemma3_FFN_PF_chunk_01of02",
        "--lmhead",
        "gemma3_lm_head",
    )
    for flags in (("--split-rotate",), ("--pf", "gemma3_FFN_PF_chunk_01of02_rot.mlpackage")):
        assert run(*chat, *names, *flags).out == expected != ""
    whole = ("compat", "anemll-chat", "--d", anemll_release("gemma-monolithic")[0], "--prompt", "Hi")
    assert run(*whole, "--max-tokens", 1, "--split-lm-head", 16).status == 0
    assert_refused(run(*whole, "--ffn", "other"), "monolithic")


def test_a_refused_model_leaves_no_new_folder(tiny_llama, tmp_path):
    convert = ("compat", "anemll", "--model", tiny_llama[0], *SMALL, "--chunk", 99, "--output")
    (tmp_path / "mine").mkdir()
    for output in ("new/bundle", "mine"):
        assert_refused(run(*convert, tmp_path / output), "--chunks is 99")
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


def test_a_checkpoint_is_never_written_over(llama_folder):
    assert_refused(
        run("compat", "anemll", "--model", llama_folder, "--output", llama_folder), "would be lost"
    )


def test_chat_takes_the_description_or_the_names(anemll_bundle, published, tiny_llama, tmp_path):
    bundle, asked = coremill.load(anemll_bundle), ("--prompt", "Hi", "--max-tokens", 5, "--nw")
    chat = ("compat", "anemll-chat")
    finished = run(
        *chat, "--meta", published / "meta.yaml", *asked, "--eval", "--save", tmp_path / "reply.txt"
    )
    reply = bundle.generate("Hi", max_tokens=5).text
    assert (finished.out, finished.err, (tmp_path / "reply.txt").read_bytes()) == (
        reply + "\n",
        "",
        reply.encode(),
    )
    assert run(*chat, "--d", published, "--max-tokens", 5, stdin="Hi\nHi\n").out == 2 * (reply + "\n")
    assert_refused(run(*chat, "--d", published, "--context-length", 1024, *asked), "1024", "made for 96")

    for name in ("meta.yaml", "tokenizer.json"):
        (published / name).unlink()
    assert_refused(run(*chat, "--d", published, *asked), "--embed")
    names = (
        "--embed",
        "llama_embeddings",
        "--ffn",
        "llama_FFN_PF_chunk_01of02.mlmodelc",
        "--lmhead",
        "llama_lm_head",
    )
    sizes = ("--context-length", 96, "--batch-size", 8, "--split-lm-head", 8)
    finished = run(
        *chat, "--d", published, *names, *sizes, "--tokenizer", tiny_llama[0], "--no-template", *asked
    )
    assert finished.out == bundle.generate("Hi", raw=True, max_tokens=5).text + "\n"


def test_the_undeclared_mask_that_anemll_hosts_send_is_ignored(anemll_bundle):
    model = coremill.Model(anemll_bundle / "llama_FFN_PF_chunk_01of02.mlpackage")
    inputs = {"hidden_states": np.ones((1, 1, 48)), "causal_mask": np.zeros((1, 1, 1, 96))}
    inputs |= {"position_ids": [0], "current_pos": [0]}
    with pytest.warns(coremill.CoremillWarning, match="update_mask"):
        outputs = model.predict({**inputs, "update_mask": np.ones((1, 1, 96, 1))}, model.make_state())
    np.testing.assert_equal(outputs, model.predict(inputs, model.make_state()))

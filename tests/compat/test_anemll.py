"""`compat anemll` and `compat anemll-chat`."""

import numpy as np
import pytest
import yaml

import coremill
from coremill.engines.compiling import can_compile
from tests.support.commands import assert_refused, run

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

import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import coremill
from coremill.checks import evaluation
from tests.support.checkpoints import save_tiny, save_tokenizer
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain

TEXT = evaluation.sample_text()[:700]


@pytest.fixture(scope="module")
def bundles(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    convert_plain(tiny_llama[0], folder / "plain", context=300, batch=48)
    convert_plain(tiny_llama[0], folder / "small", context=400, lut=6)
    return folder / "plain", folder / "small"


@pytest.mark.slow
def test_the_figures_are_torchs_over_several_windows_and_blocks(tiny_llama, bundles, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-16")
    plain, small = run(
        "eval", *bundles, "--against", tiny_llama[0], "--text-file", tmp_path / "text.txt", "--json"
    ).json
    windows = torch.tensor(AutoTokenizer.from_pretrained(tiny_llama[0])(TEXT).input_ids).split(300)
    with torch.no_grad():
        outputs = [tiny_llama[1](ids[None], labels=ids[None]) for ids in windows]
    loss = np.average([output.loss for output in outputs], weights=[len(ids) - 1 for ids in windows])
    assert (plain["perplexity"], plain["reference_perplexity"]) == pytest.approx([np.exp(loss)] * 2, rel=1e-3)
    assert plain["tokens"] == sum(map(len, windows)) - 3 and plain["kl"] < 1e-5

    truth = torch.cat([output.logits[0] for output in outputs]).log_softmax(1)
    ours = torch.from_numpy(np.vstack([coremill.load(bundles[1]).logits(ids.tolist()) for ids in windows]))
    kl = torch.nn.functional.kl_div(ours.log_softmax(1), truth, reduction="batchmean", log_target=True)
    assert small["kl"] == pytest.approx(kl.item(), rel=0.02)
    assert small["top1"] == pytest.approx(
        (ours.argmax(1) == truth.argmax(1)).float().mean().item(), abs=0.005
    )
    assert small["bytes"] == sum(path.stat().st_size for path in bundles[1].rglob("*") if path.is_file())


@pytest.mark.slow
def test_between_bundles_it_needs_no_torch(bundles):
    script = "import sys; sys.modules['torch'] = None; from coremill.cli import main; main()"
    flags = "eval", bundles[1], "--against", bundles[0], "--text", TEXT
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert f"{coremill.evaluate(bundles[1], text=TEXT, against=bundles[0]).kl:.4f}" in done.stdout, (
        done.stderr
    )
    assert "kl" not in run("eval", bundles[0], "--text", TEXT, "--json").json[0]


@pytest.mark.slow
def test_a_long_text_is_read_in_stretches_that_lose_nothing(bundles):
    for text in ("word " * 100_000, "語" * 500_000, "a"):
        stretches = evaluation._STRETCH.findall(text)
        assert "".join(stretches) == text and max(map(len, stretches)) <= 220_000
    whole = coremill.evaluate(bundles[0], text=TEXT * 1000, max_tokens=450)
    assert whole == coremill.evaluate(bundles[0], text=(TEXT.encode()[:450]).decode())


def test_what_cannot_be_compared_is_refused(bundles, pointer_bundle, tmp_path):
    save_tiny(tmp_path / "model")
    save_tokenizer(tmp_path / "model", ["<a>", "<b>", "<c>", "<d>"])
    convert_plain(tmp_path / "model", tmp_path / "other", context=32)
    assert_refused(run("eval", bundles[0], tmp_path / "other"), "different tokens")
    assert_refused(run("eval", bundles[0], "--text", "a"), "at least two tokens")
    assert_refused(run("eval", bundles[0], "--against", tmp_path / "missing"), "does not exist")
    assert_refused(run("eval", pointer_bundle), "answers closed questions")


def test_a_speech_model_is_refused_by_its_task(whisper_bundle, asr_bundle, plapre_bundles):
    for bundle, task in (
        (whisper_bundle, "transcribes"),
        (asr_bundle, "transcribes"),
        (plapre_bundles["native"], "speaks"),
    ):
        assert_refused(run("eval", bundle), task, "coremill verify")

"""The loss that `convert` reports, held against transformers, and the self-test that it records."""

import numpy as np
import pytest
import torch

import coremill
from coremill.conversion.calibration import measuring, saved_weights
from coremill.formats.manifest.storage import read_manifest
from tests.support.checkpoints import reference_logits, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore:At 4 bits")


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"lut": 4, "head_lut": 6}, marks=pytest.mark.slow),
        pytest.param({"embedding_bits": 3, "bits": 16}, marks=pytest.mark.slow),
        pytest.param(
            {"layout": "anemll", "lut": 4, "embedding_bits": 3, "calibrate": False}, marks=pytest.mark.slow
        ),
        pytest.param({"layout": "embeds", "int8": True, "head_lut": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_loss_is_that_of_the_saved_bundle_against_transformers(tmp_path, monkeypatch, options):
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True, hidden_size=64)
    windows, build = [], measuring.decoder_graph
    monkeypatch.setattr(measuring, "decoder_graph", lambda *given: windows.append(given[1]) or build(*given))
    monkeypatch.setattr(saved_weights, "_HEAD_ROWS", 50)
    summary = coremill.convert(
        tmp_path / "model", tmp_path / "bundle", context=256, self_test=True, **options
    )

    bundle, samples = coremill.load(tmp_path / "bundle"), [step.tokens.ids.tolist() for step in windows[-1]]
    ours = torch.tensor(np.concatenate([bundle.logits(ids) for ids in samples])).log_softmax(1)
    exact = torch.tensor(np.concatenate([reference_logits(model, ids) for ids in samples])).log_softmax(1)
    kl = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
    assert summary.loss == read_manifest(tmp_path / "bundle").loss and summary.loss.tokens == len(ours)
    assert summary.loss.kl == pytest.approx(float(kl), rel=0.02)
    assert summary.loss.top1 == pytest.approx(
        float((ours.argmax(1) == exact.argmax(1)).float().mean()), abs=0.01
    )
    replayed = bundle.self_test()
    assert replayed.worst < 0.1 * replayed.tolerance


@pytest.mark.filterwarnings("ignore:.*has no tokenizer.json")
def test_no_loss_is_made_up_for_a_model_that_reads_no_text(llama_folder, tmp_path):
    (llama_folder / "tokenizer.json").unlink()
    summary = coremill.convert(llama_folder, tmp_path / "bundle", context=32)
    assert summary.loss is None and coremill.load(summary.path).self_test().passed

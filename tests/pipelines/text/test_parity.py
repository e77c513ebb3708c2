"""Every architecture against transformers, through the saved package. A new model is one row."""

import pytest

import coremill
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.architectures import MODELS
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

CONTEXT, BATCH = 44, 8


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    model_type, settings = MODELS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    model = save_tiny(folder, model_type, **settings)
    ids = random_ids(CONTEXT, model.config.vocab_size)
    return folder, ids, reference_logits(model, ids)


@pytest.mark.parametrize("cache", ["state", "io"])
def test_logits_match_transformers(checkpoint, cache, tmp_path):
    folder, ids, expected = checkpoint
    convert_plain(folder, tmp_path / "bundle", context=CONTEXT, batch=BATCH, chunks=2, cache=cache)
    for engine in ("auto", "fp16"):
        bundle = coremill.load(tmp_path / "bundle", engine)
        assert_close(bundle.logits(ids), expected)
        # Around one block, and a last block that would run past the context.
        for start in (1, BATCH - 1, BATCH, BATCH + 1, CONTEXT - 2):
            assert_close(bundle.logits(ids[: start + 4], start), expected[start : start + 4])


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "precision"), [("state", "fp16"), ("io", "fp32")])
def test_coremltools_accepts_the_packages(checkpoint, cache, precision, tmp_path):
    convert_plain(
        checkpoint[0], tmp_path / "bundle", context=CONTEXT, batch=BATCH, cache=cache, precision=precision
    )
    assert_apple_agrees_with_bundle(tmp_path / "bundle", tmp_path / "scratch")

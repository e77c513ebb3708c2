"""Every architecture against transformers, through the saved package. A new model is one row."""

import pytest
import transformers

import coremill
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.architectures import MODELS
from tests.support.checkpoints import TINY, random_ids, randomize, reference_logits, save_tiny, save_tokenizer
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


@pytest.mark.slow
def test_ministral_3_is_read_from_its_multimodal_release(tmp_path):
    text = {**TINY, "model_type": "ministral3", **MODELS["ministral3"][1]}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text, vision_config=tower | {"head_dim": 8})
    model = randomize(transformers.Mistral3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "source")
    save_tokenizer(tmp_path / "source")
    bundle = coremill.load(convert_plain(tmp_path / "source", tmp_path / "bundle").path)
    assert bundle.context == text["rope_parameters"]["original_max_position_embeddings"]
    ids = random_ids(bundle.context)
    assert_close(bundle.logits(ids), reference_logits(model, ids))
    assert coremill.verify(tmp_path / "bundle").passed

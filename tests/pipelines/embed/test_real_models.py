"""Real weights, against sentence-transformers."""

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder

import coremill
from coremill.conversion.calibration.samples import built_in_text
from tests.support.converting import convert_plain
from tests.support.embedders import SCRIPTS, load_reference, lowest_cosine

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")]

PROSE = built_in_text()
TEXTS = ["", " \n", "Hi", "[SEP] </s> <mask> ", *SCRIPTS, PROSE[:110], PROSE[:400], PROSE[:6000]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "pooling"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", None),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", None),
        ("intfloat/e5-small-v2", None),
        ("FacebookAI/xlm-roberta-base", "mean"),
    ],
)
def test_every_vector_is_sentence_transformers(model, pooling, tmp_path):
    reference = load_reference(model)
    expected = reference.encode(TEXTS, batch_size=1)
    assert convert_plain(model, tmp_path, pooling=pooling).context == reference.max_seq_length
    for engine, least in (("portable", 0.9999), ("fp16", 0.999), ("ane-sim", 0.999)):
        cosine = lowest_cosine(coremill.load(tmp_path, engine).embed(TEXTS, truncate=True), expected)
        assert cosine >= least, engine


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("sentence-transformers/all-mpnet-base-v2", {}),
        ("answerdotai/ModernBERT-base", {"pooling": "mean", "context": 256}),
    ],
)
def test_a_default_bundle_of_a_larger_encoder_agrees_in_fp16(model, options, tmp_path):
    reference, texts = load_reference(model), [*TEXTS[:6], PROSE[:2000]]
    reference.max_seq_length = coremill.convert(model, tmp_path, **options).context
    ours = coremill.load(tmp_path, "fp16").embed(texts, truncate=True)
    assert lowest_cosine(ours, reference.encode(texts, batch_size=1)) >= 0.9999


def test_a_rerankers_scores_are_sentence_transformers(tmp_path):
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "When does the boat depart?"
    documents = ["The ferry leaves at noon.", *TEXTS]
    bundle = coremill.load(coremill.convert(model, tmp_path).path, "fp16")
    expected = CrossEncoder(model, device="cpu").predict([(query, each) for each in documents], batch_size=1)
    np.testing.assert_allclose(bundle.rerank(query, documents, truncate=True), expected, rtol=0, atol=0.05)
    without, late = bundle.rerank(query, [PROSE[:4000], f"{PROSE[:4000]} The boat departs at noon."])
    assert late > without + 3


def test_a_classifiers_probabilities_are_transformers(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["I loved it.", "It was fine, I suppose, if a little long.", *TEXTS]
    bundle = coremill.load(coremill.convert(model, tmp_path).path, "fp16")
    expected = transformers.pipeline("text-classification", model, top_k=None)(texts, truncation=True)
    for ours, theirs in zip(bundle.classify(texts, truncate=True), expected, strict=True):
        assert ours == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=0.01)

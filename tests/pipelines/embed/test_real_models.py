"""Real weights, against sentence-transformers."""

import re
from pathlib import Path

import pytest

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


def test_the_manuals_search_finds_its_note(tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[3] / "docs/embed.md").read_text("utf-8")
    code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", manual, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out == shown

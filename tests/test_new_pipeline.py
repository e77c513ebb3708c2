"""The manual's example of a new pipeline works, with no change to the core."""

import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

import coremill
from coremill import pipelines, registry

PAGE = Path(__file__).parents[1] / "docs" / "adding-a-model.md"


@pytest.fixture
def example(tmp_path, monkeypatch):
    (tmp_path / "score").mkdir()
    for name, code in re.findall(
        r"^`(\w+\.py)` [^\n]*\n\n```python\n(.*?)```", PAGE.read_text("utf-8"), re.S | re.M
    ):
        (tmp_path / "score" / name).write_text(code)
    monkeypatch.setattr(pipelines, "__path__", [*pipelines.__path__, str(tmp_path)])
    registry.all_pipelines.cache_clear()
    yield
    registry.all_pipelines.cache_clear()
    for name in [name for name in sys.modules if name.startswith("coremill.pipelines.score")]:
        del sys.modules[name]


def test_the_example_scores_a_text_as_transformers_does(example, tiny_llama, tiny_bundle, tmp_path):
    folder, model = tiny_llama
    path = coremill.convert(folder, tmp_path / "scorer", layout="score").path
    text = "A short text."
    ids = torch.tensor([coremill.load(tiny_bundle).encode(text, raw=True)])
    assert transformers.AutoTokenizer.from_pretrained(folder).decode(ids[0], skip_special_tokens=True) == text
    expected = -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    assert coremill.load(path).score(text) == pytest.approx(expected, rel=0.002)
    assert coremill.lint(path).passed
    with pytest.raises(coremill.WrongTaskError, match="cannot score texts"):
        coremill.load(tiny_bundle).score(text)

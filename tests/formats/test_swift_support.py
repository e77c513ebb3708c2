"""`convert` and `lint` name what Swift's tokenizer lacks. `tests/swift` shows that the list is true."""

import pytest

import coremill
from tests.support.checkpoints import edit_json
from tests.support.commands import run
from tests.support.converting import convert_plain


def test_convert_and_lint_name_each_component_that_swift_lacks(llama_folder, tmp_path):
    split = {"type": "Split", "pattern": {"Regex": r"(?<=a)b"}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Nmt"}]}
    edit_json(llama_folder / "tokenizer.json", normalizer=steps, pre_tokenizer=split)
    phrase = "lacks this tokenizer's normalizer Nmt, and its pattern (?<=a)b."
    with pytest.warns(coremill.CoremillWarning) as warned:
        convert_plain(llama_folder, tmp_path / "bundle", context=32)
    assert sum(phrase in str(each.message) for each in warned) == 1
    finished = run("lint", tmp_path / "bundle")
    assert finished.status == 0 and phrase in " ".join((finished.out + finished.err).split())


def test_lint_has_no_note_on_a_tokenizer_that_swift_runs(tiny_bundle):
    assert coremill.lint(tiny_bundle).notes == []

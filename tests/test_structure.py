"""Rules about the source itself, which the import contracts cannot state."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import coremill
from coremill.registry import all_pipelines
from tools import commands_page, python_page

ROOT = Path(coremill.__file__).parent
SOURCES = {str(path.relative_to(ROOT)): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def words(tree):
    """Names and strings, without docstrings, and without the modules that are imported from."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if id(node) not in docstrings and not isinstance(node, ast.ImportFrom):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


@pytest.mark.parametrize("pipeline", all_pipelines().values(), ids=all_pipelines())
def test_every_hook_of_a_pipeline_names_something(pipeline):
    hooks = [value for value in vars(pipeline).values() if isinstance(value, str) and ":" in value]
    assert all(map(pipeline.load, [*hooks, *pipeline.architectures.values(), *pipeline.layouts.values()]))


def test_a_bundle_has_its_pipelines_methods_and_refuses_the_others(tiny_bundle):
    bundle = coremill.load(tiny_bundle)
    assert type(bundle) is coremill.TextModel and isinstance(bundle, coremill.Bundle)
    assert not bundle.makes_sound and not hasattr(bundle, "translate")
    for method in ("ocr", "transcribe", "speak", "synthesize", "embed", "decide"):
        with pytest.raises(coremill.WrongTaskError, match="This bundle cannot"):
            getattr(bundle, method)("text")


def test_no_class_name_has_two_meanings():
    names = Counter(
        node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.slow
def test_the_library_names_no_flag():
    flagged = {
        (name, word)
        for name, tree in SOURCES.items()
        if not name.startswith(("cli/", "compat/", "checks/inspection/"))
        for word in words(tree)
        if re.search(r"(^|\s)--[a-z]", word)
    }
    assert flagged == set()


def test_every_public_name_exists_and_completes():
    assert all(getattr(coremill, name) and name in dir(coremill) for name in coremill.__all__)


@pytest.mark.parametrize("tool", [commands_page, python_page])
def test_a_generated_page_is_current(tool):
    assert tool.PAGE.read_text("utf-8") == tool.render(), "Run `make docs`."

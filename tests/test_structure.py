"""Rules about the source itself, which the import contracts cannot state."""

import ast
import re
from collections import Counter
from pathlib import Path

import coremill

ROOT = Path(coremill.__file__).parent
SOURCES = {str(path.relative_to(ROOT)): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}
MODELS = re.compile(r"plapre|d1a|surya|anemll|qwen3.?asr|mega.?asr|kanade", re.IGNORECASE)
# These enter a model's own file in a table, cite its repository as evidence, or say where to get it.
REGISTRATION = (
    "builder/checkpoint/adapter.py",
    "checks/linting/rules/",
    "checks/verification/families/__init__.py",
    "cli/commands/speak.py",
    "conversion/random_models.py",
    "formats/manifest/migration.py",
    "formats/opening.py",
)


def words(tree):
    """Names and strings, without docstrings, and without the modules that are imported from."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if id(node) not in docstrings and not isinstance(node, ast.ImportFrom):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_shared_code_names_no_model():
    own = ("compat/", "cli/compat_commands/", "builder/architectures/qwen3_5.py", "formats/models/")
    leaks = {
        (name, word)
        for name, tree in SOURCES.items()
        if not (MODELS.search(name) or name.startswith(own + REGISTRATION))
        for word in words(tree)
        if MODELS.search(word)
    }
    assert leaks == set()


def test_no_class_name_has_two_meanings():
    names = Counter(
        node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_library_names_no_flag():
    flagged = {
        (name, word)
        for name, tree in SOURCES.items()
        if not name.startswith(("cli/", "compat/", "checks/inspection/"))
        for word in words(tree)
        if re.search(r"(^|\s)--[a-z]", word)
    }
    assert flagged == set()


def test_every_public_name_exists_completes_and_is_in_the_manual():
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8")
    for name in coremill.__all__:
        assert getattr(coremill, name) and name in dir(coremill)
        assert re.search(rf"`{name}\b", page), name

"""Writes docs/reference/python.md from the public names' signatures and docstrings: `python -m tools.python_page`."""

import dataclasses
import inspect
import re
from functools import cached_property
from pathlib import Path

import coremill
from coremill.formats.tensors import Array

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "python.md"
# These have no underscore only because other packages of coremill use them.
NOT_PUBLIC = {"audio_prompt", "failing_input", "headline", "moved", "of", "probabilities", "text_prompt"}
OPENING = """\
# Python

<!-- Generated from the docstrings by `python -m tools.python_page`. Do not edit. -->

The public interface is the names on this page, all imported from `coremill`. The modules under it may change.
`__version__` is the release. `ENGINE_NAMES` and `COMPUTE_UNITS` list the values of those keywords.

Threads can share a `Bundle` or a `Model`, from the first call on. What holds one sequence belongs to one thread
at a time, such as a `Chat`, a `TextStream` or a `State`. If an open bundle's files are replaced, it either goes
on with the old ones or raises a `BundleChangedError`. The library never prints. `Array` is a numpy array.
"""


def _docstring(value):
    """A docstring as Markdown, with the entries of sections such as `Args:` as lists."""
    text = re.sub(r"\n {8,}", " ", inspect.cleandoc(value.__doc__))
    text = re.sub(r"(?m)^(Args|Attributes|Returns|Yields|Raises):$", r"*\1*\n", text)
    text = re.sub(r"(?m)^ {4}([*\w]+): ", r"- `\1`: ", text)
    text = re.sub(r"docs/reference/([\w-]+\.md)", r"[\1](\1)", re.sub(r"(?m)^ {4}", "", text))
    return re.sub(r"docs/(guides/[\w-]+\.md)", r"[\1](../\1)", text) + "\n"


def _function(name, function, level):
    parameters = inspect.signature(function).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    returned = str(inspect.get_annotations(function).get("return") or "")
    returned = re.sub(r"<class '(.*)'>", r"\1", returned.replace(str(Array), "Array"))
    returned = re.sub(r"\w+\.(?=\w)|ForwardRef\('|'\)", "", returned)
    call = f"{name}{inspect.Signature(shown)}" + f" -> {returned}" * (returned not in ("", "None"))
    return [f"{level} `{name}`\n", f"```python\n{call}\n```\n", _docstring(function)]


def _class(name, kind):
    public = [base for base in kind.__mro__[1:] if base.__name__ in coremill.__all__]
    lines = [f"### `{name}`\n", _docstring(kind)]
    lines += [f"A kind of [`{base.__name__}`](#{base.__name__.lower()}).\n" for base in public[:1]]
    inherited = {
        member for base in public for member in (*dir(base), *getattr(base, "__dataclass_fields__", ()))
    }
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    if bare := [f"`{each}`" for each in fields if each not in inherited and f" {each}: " not in kind.__doc__]:
        lines.append(f"Fields: {', '.join(bare)}.\n")
    properties, methods = [], []
    for member in dir(kind):
        value = inspect.getattr_static(kind, member)
        if member.startswith("_") or member in inherited | NOT_PUBLIC:
            continue
        if isinstance(value, property | cached_property):
            properties.append(f"- `{member}`: {' '.join(inspect.getdoc(value).split())}")
        elif inspect.isfunction(function := getattr(kind, member)) or inspect.ismethod(function):
            methods += _function(f"{name}.{member}", function, "####")
    if "Args:" in kind.__doc__:  # a user makes it directly
        lines = _function(name, kind, "###")
    return [*lines, *(["\n".join(properties) + "\n"] if properties else []), *methods]


def _heading(value):
    if not inspect.isclass(value):
        return "Functions"
    if issubclass(value, Exception):
        return "Errors and warnings"
    return "Bundles" if issubclass(value, coremill.Bundle) else "Results and other types"


def render():
    sections = {
        name: [] for name in ("Functions", "Bundles", "Results and other types", "Errors and warnings")
    }
    for name in coremill.__all__:
        if callable(value := getattr(coremill, name)):
            made = _class(name, value) if inspect.isclass(value) else _function(name, value, "###")
            sections[_heading(value)] += made
    return "\n".join(
        [OPENING, *(line for name, lines in sections.items() for line in [f"## {name}\n", *lines])]
    )


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")

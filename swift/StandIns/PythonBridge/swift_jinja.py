"""Jinja2, changed to have the known differences of swift-jinja 2.4.2.

A template that renders rightly here has not leaned on those. Some are not copied: there, what a loop's pass sets
lasts into the next, strings are compared and cut as graphemes, and a boolean is no number.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, Undefined, nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
OPENING = re.compile(r"\{[{%#]")
TOKEN = re.compile(rf"{STRING}|%\}}|.", re.DOTALL)
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "v": "\v"}
STATEMENTS = {"if", "for", "set", "macro", "call", "filter", "generation"}
STATEMENTS |= {f"end{name}" for name in STATEMENTS} | {"elif", "else", "break", "continue"}
NO_NAMES = STATEMENTS - {"if", "for", "set", "else", "break", "continue"}
METHODS = {
    str: {
        "upper",
        "lower",
        "title",
        "strip",
        "lstrip",
        "rstrip",
        "split",
        "replace",
        "startswith",
        "endswith",
    },
    dict: {"items", "get", "keys", "values"},
    list: set(),
}


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def stripped(source: str, trim: bool, lstrip: bool) -> str:
    """Whitespace is controlled by search and replace, also inside strings, and never at a comment's dash."""
    if lstrip:
        source = re.sub(r"(?m)^[ \t]+(?=\{[#%])", "", re.sub("[\r\v\f\x85\u2028\u2029]", "\n", source))
    if trim:
        source = re.sub(r"([%#]\})\n", r"\1", source)
    source = re.sub(r"-([%}]\})\s*", r"\1", source)
    return re.sub(r"(\{(?=\s))?\s*(\{[%{])-", lambda tag: ("{ " if tag[1] else "") + tag[2], source)


def string(literal: re.Match[str]) -> str:
    """An unknown escape only loses its backslash. A mark makes another character of the quote before it."""
    if unicodedata.category(literal[0][1]).startswith("M"):
        refuse("Unexpected character")
    return ascii(re.sub(r"(?s)\\(.)", lambda escape: ESCAPES.get(escape[1], escape[1]), literal[0][1:-1]))


def tag_end(source: str, start: int) -> int:
    """Return where the tag or comment at `start` ends."""
    if source[start + 1] == "#":
        return source.index("#}", start) + 2
    depth = 0
    for token in TOKEN.finditer(source, start + 2):
        if token[0] == "%}" or (depth == 0 and source.startswith("}}", token.start())):
            return token.start() + 2
        depth += (token[0] == "{") - (token[0] == "}")
    refuse("Unclosed tag")


def translated(source: str) -> Iterator[str]:
    """Yield source in which Jinja2 finds the tokens that swift-jinja finds in `source`."""
    done = 0
    while opening := OPENING.search(source, done):
        if text := source[done : opening.start()]:
            yield f"{{{{ {text!a} }}}}"
        done = tag_end(source, opening.start())
        tag = source[opening.start() : done]
        if tag[1] == "#":
            continue
        words = re.findall(r"\w+|\S", re.sub(STRING, " ", tag[2:-2]))
        if tag[1] == "%" and (keyword := words.pop(0)) not in STATEMENTS:
            refuse(f"Unknown statement: {keyword}")
        if reserved := NO_NAMES.intersection(words):
            refuse(f"Expected identifier but found {min(reserved)}.")
        tag = re.sub(r"^\{%\s*(end)?generation", lambda m: "{% endif" if m[1] else "{% if true", tag)
        yield re.sub(STRING, string, tag, flags=re.DOTALL)
    yield f"{{{{ {source[done:]!a} }}}}"


def description(value: Any) -> str:
    """What swift-jinja prints. Only a list's own strings and a dictionary's keys get quotes, with no escapes."""
    if isinstance(value, list | tuple):
        items = (f"'{item}'" if isinstance(item, str) else description(item) for item in value)
        return f"[{', '.join(items)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {description(item)}" for key, item in value.items()) + "}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def iterated(value: Any) -> Any:
    return refuse("Cannot iterate over non-iterable value") if isinstance(value, Undefined) else value


class Differences(NodeTransformer):
    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Concat([nodes.Filter(each, "_description", [], [], None, None) for each in node.nodes])

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Node:
        self.generic_visit(node)
        return nodes.CondExpr(node.test, node.expr1, node.expr2 or nodes.Const(None))

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """`loop` also counts the items that the loop's condition skips."""
        self.generic_visit(node)
        body = [nodes.If(node.test, node.body, [], [])] if node.test else node.body
        items = nodes.Filter(node.iter, "_iterated", [], [], None, None)
        return nodes.For(node.target, items, body, node.else_, None, False)


class Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) in METHODS and attribute not in METHODS[type(obj)]:
            return obj.get(attribute, Undefined()) if isinstance(obj, dict) else Undefined()
        return super().getattr(obj, attribute)


FILTERS = {
    "_description": description,
    "_iterated": iterated,
    "string": description,
    "join": lambda items, separator="": separator.join(map(description, items)),
    "trim": lambda value, chars=None: description(value).strip(chars),
    "list": lambda value: list(value.values() if isinstance(value, dict) else value or ()),
    "default": lambda value, other, boolean=False: (
        other if isinstance(value, Undefined) or (boolean and value is False) else value
    ),
    "tojson": lambda value, **_: json.dumps(value, sort_keys=True, separators=(",", ":")),
}
GLOBALS = {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
TESTS = {
    "iterable": lambda value: isinstance(value, str | list | tuple | dict),
    "sequence": lambda value: isinstance(value, str | list | tuple),
    "number": lambda value: type(value) in (int, float),
}


@lru_cache(maxsize=32)
def compiled(source: str, functions: frozenset[str]) -> Template:
    """A function among the variables takes the place of both the filter and the test of its name."""

    def variable(name: str) -> Any:
        return pass_context(
            lambda context, *arguments, **keywords: context.parent[name](*arguments, **keywords)
        )

    environment = Environment(extensions=["jinja2.ext.loopcontrols"], finalize=description)
    replaced = {name: variable(name) for name in functions}
    environment.filters |= FILTERS | replaced
    environment.tests |= TESTS | replaced
    tree = Differences().visit(environment.parse("".join(translated(source))))
    return environment.from_string(tree.set_lineno(1).set_environment(environment))


def render(template: str, variables: dict[str, Any], trim: bool = True, lstrip: bool = True) -> str:
    """Render a template. A variable cannot replace one of the library's global functions."""
    functions = frozenset(name for name, value in variables.items() if callable(value))
    return compiled(stripped(template, trim, lstrip), functions).render(variables | GLOBALS)

"""Rewrite a template's expressions into forms that swift-jinja evaluates as Jinja2 does."""

import re
import unicodedata
from functools import reduce
from itertools import groupby

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from coremill.formats.templates.names import KEYWORDS, Names
from coremill.formats.templates.writing import ESCAPES

_AS_FILTER = {"capitalize": "capitalize", "strip": "trim"}
_TEXT_FILTERS = {"capitalize", "join", "lower", "tojson", "trim", "upper"}
# swift-jinja strips whitespace at a dashed delimiter even inside a string, so a literal is cut at the dash.
_AT_A_DASH = re.compile(r"(?<=\{[{%])(?=-)|(?<=-)(?=[%}]\})")
_ESCAPED = re.escape("".join(ESCAPES))
# A character that is written beside a quote or an escape.
_EDGE = re.compile(rf"(?<![^{_ESCAPED}])[^\0-\x7f]|[^\0-\x7f](?![^{_ESCAPED}])")
# Letters that join their neighbour in a grapheme, as marks and format characters do.
_JOINING = re.compile(
    "[\u0d4e\u0e33\u0eb3\uff9e\uff9f\U000111c2\U000111c3\U000113d1\U0001193f\U00011941\U00011a3a"
    "\U00011a84-\U00011a89\U00011d46\U00011f02\U0001f3fb-\U0001f3ff]"
)


def _filter(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


def _joined(*values: nodes.Expr) -> nodes.Filter:
    """Return an expression for the text of `values`. Swift's own `join` writes each as Python's `str` does."""
    return _filter(nodes.List(list(values)), "join")


def _is_text(node: nodes.Node | None) -> bool:
    """Return whether an expression gives a string, if it gives anything."""
    match node:
        case nodes.Const():
            return isinstance(node.value, str)
        case nodes.Add():
            return _is_text(node.right) or _is_text(node.left)
        case nodes.CondExpr():
            return _is_text(node.expr1) and _is_text(node.expr2)
        case nodes.Call(node=nodes.Getattr(attr="lstrip" | "rstrip")):
            return True
    return isinstance(node, nodes.Filter) and node.name in _TEXT_FILTERS


def _padded(text: str) -> nodes.Expr:
    """Return an expression for characters that would form one grapheme with a quote or an escape."""
    value: nodes.Expr = nodes.Const(f"_{text}_")
    for method in ("lstrip", "rstrip"):
        value = nodes.Call(nodes.Getattr(value, method, "load"), [nodes.Const("_")], [], None, None)
    return value


def _joins(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] == "M" or category in ("Cf", "Cn") or bool(_JOINING.match(character))


def _literals(text: str) -> list[nodes.Expr]:
    """Return expressions whose sum is `text`, and which swift-jinja's lexer reads unchanged."""
    parts: list[nodes.Expr] = []
    for piece in _AT_A_DASH.split(text):
        if not any(_joins(edge[0]) for edge in _EDGE.finditer(piece)):
            parts.append(nodes.Const(piece))
            continue
        for joins, characters in groupby(piece, _joins):
            run = "".join(characters)
            parts.append(_padded(run) if joins else nodes.Const(run))
    return parts


class ExpressionRewriter(NodeTransformer):
    """Makes each conversion to text explicit, and replaces the syntax that swift-jinja lacks or misreads."""

    def __init__(self, names: Names) -> None:
        self._undefined = names.fresh("undefined")

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        """Print only strings."""
        self.generic_visit(node)
        node.nodes = [value if _is_text(value) else _joined(value) for value in node.nodes]
        return node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        """Put literal text into a string, where no rule for whitespace reaches it."""
        return self.visit_Const(nodes.Const(node.data))

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        """Cut a string where swift-jinja's lexer would change it."""
        return reduce(nodes.Add, _literals(node.value)) if isinstance(node.value, str) else node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        """Write `a ~ b` as `[a, b] | join`."""
        self.generic_visit(node)
        return _joined(*node.nodes)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Expr:
        """Write `a | string` as `[a] | join`. Swift cannot replace that filter, as a test has the same name."""
        self.generic_visit(node)
        node.name = {"d": "default", "count": "length"}.get(node.name, node.name)
        return _joined(node.node) if node.name == "string" and node.node else node

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Expr:
        """Spell out a missing `else`, which is undefined to Jinja2 and `None` to swift-jinja."""
        self.generic_visit(node)
        node.expr2 = node.expr2 or nodes.Name(self._undefined, "load")
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        """Write `a < b < c` as `a < b and b < c`."""
        self.generic_visit(node)
        lefts = [node.expr, *(operand.expr for operand in node.ops)]
        pairs: list[nodes.Expr] = [nodes.Compare(a, [b]) for a, b in zip(lefts, node.ops, strict=False)]
        return reduce(nodes.And, pairs)

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Expr:
        """Write `a.call` as `a['call']`."""
        self.generic_visit(node)
        return nodes.Getitem(node.node, nodes.Const(node.attr), "load") if node.attr in KEYWORDS else node

    def visit_Call(self, node: nodes.Call) -> nodes.Expr:
        """Write `a.capitalize()` and `a.strip()` with filters. Adding `''` still refuses what is no string."""
        self.generic_visit(node)
        if isinstance(method := node.node, nodes.Getattr) and method.attr in _AS_FILTER:
            text = nodes.Add(method.node, nodes.Const(""))
            return nodes.Filter(text, _AS_FILTER[method.attr], node.args, node.kwargs, None, None)
        return node

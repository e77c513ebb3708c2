"""Write a template's syntax tree as one line of Jinja, with no literal text, comment or whitespace control."""

from collections.abc import Iterable
from decimal import Decimal
from enum import IntEnum, auto

from jinja2 import nodes

# The escapes that swift-jinja reads. It keeps every other character of a string as it is.
ESCAPES = {
    "\\": r"\\",
    "'": r"\'",
    "\n": r"\n",
    "\r": r"\r",
    "\t": r"\t",
    "\b": r"\b",
    "\f": r"\f",
    "\v": r"\v",
}
_TRANSLATION = str.maketrans(ESCAPES)
_COMPARISONS = {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "lteq": "<=",
    "gt": ">",
    "gteq": ">=",
    "in": "in",
    "notin": "not in",
}


class UnwritableError(Exception):
    """The template has a statement that chat templates have no use for, such as `include`."""


class _Level(IntEnum):
    """How tightly an expression binds. Where Jinja2 and swift-jinja rank it differently, it has a low level."""

    ANY = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    SUM = auto()
    FILTER = auto()
    ATOM = auto()


def _constant(value: object) -> str:
    if isinstance(value, str):
        return f"'{value.translate(_TRANSLATION)}'"
    if isinstance(value, float):  # swift-jinja reads no exponent
        digits = format(Decimal(repr(value)), "f")
        return digits if "." in digits else f"{digits}.0"
    return str(value).lower()


def _listed(items: Iterable[nodes.Node]) -> str:
    return ", ".join(map(_expression, items))


def _arguments(node: nodes.Call | nodes.Filter | nodes.Test) -> str:
    spread = (("*", node.dyn_args), ("**", node.dyn_kwargs))
    parts = [*map(_expression, node.args), *(f"{each.key}={_expression(each.value)}" for each in node.kwargs)]
    return ", ".join([*parts, *(sign + _expression(value, _Level.ATOM) for sign, value in spread if value)])


def _applied(node: nodes.Filter | nodes.Test) -> str:
    return f"{node.name}({arguments})" if (arguments := _arguments(node)) else node.name


def _atom(node: nodes.Node) -> str:
    match node:
        case nodes.Const():
            return _constant(node.value)
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.List():
            return f"[{_listed(node.items)}]"
        case nodes.Tuple():
            return f"({_listed(node.items)}{',' * (len(node.items) == 1)})"
        case nodes.Dict():
            return f"{{{_listed(node.items)}}}"
        case nodes.Pair():  # swift-jinja would take a bare name for a string, and refuses one in parentheses
            key = _expression(node.key)
            return f"{key if isinstance(node.key, nodes.Const) else f'({key})'}: {_expression(node.value)}"
        case nodes.Getattr():
            return f"{_expression(node.node, _Level.ATOM)}.{node.attr}"
        case nodes.Getitem():
            return f"{_expression(node.node, _Level.ATOM)}[{_expression(node.arg)}]"
        case nodes.Slice():
            parts = [node.start, node.stop, *filter(None, [node.step])]
            return ":".join(_expression(part) if part else "" for part in parts)
        case nodes.Call():
            return f"{_expression(node.node, _Level.ATOM)}({_arguments(node)})"
    raise UnwritableError(type(node).__name__)


def _ranked(node: nodes.Node) -> tuple[str, _Level]:
    match node:
        case nodes.CondExpr(expr2=nodes.Expr() as other):
            value, test = (_expression(each, _Level.SUM) for each in (node.expr1, node.test))
            return f"{value} if {test} else {_expression(other)}", _Level.ANY
        case nodes.Or() | nodes.And() | nodes.Add() | nodes.Sub():
            level = {"or": _Level.OR, "and": _Level.AND}.get(node.operator, _Level.SUM)
            left, right = _expression(node.left, level), _expression(node.right, _Level(level + 1))
            return f"{left} {node.operator} {right}", level
        case nodes.BinExpr():
            left, right = (_expression(each, _Level.ATOM) for each in (node.left, node.right))
            return f"{left} {node.operator} {right}", _Level.SUM
        case nodes.Not():
            return f"not {_expression(node.node, _Level.NOT)}", _Level.NOT
        case nodes.UnaryExpr():
            return node.operator + _expression(node.node, _Level.ATOM), _Level.SUM
        case nodes.Compare(ops=[operand]):
            left, right = (_expression(each, _Level.SUM) for each in (node.expr, operand.expr))
            return f"{left} {_COMPARISONS[operand.op]} {right}", _Level.COMPARISON
        case nodes.Test():
            return f"{_expression(node.node, _Level.FILTER)} is {_applied(node)}", _Level.COMPARISON
        case nodes.Filter():  # that of a block has no operand
            operand_text = f"{_expression(node.node, _Level.FILTER)} | " if node.node else ""
            return operand_text + _applied(node), _Level.FILTER
    return _atom(node), _Level.ATOM


def _expression(node: nodes.Node, least: _Level = _Level.ANY) -> str:
    text, level = _ranked(node)
    return text if level >= least else f"({text})"


def _target(node: nodes.Node) -> str:
    return _listed(node.items) if isinstance(node, nodes.Tuple) and len(node.items) > 1 else _expression(node)


def _parameters(node: nodes.Macro | nodes.CallBlock) -> str:
    defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={_expression(d)}" for d in node.defaults]
    return ", ".join(each.name + default for each, default in zip(node.args, defaults, strict=True))


def _tag(text: str, body: Iterable[nodes.Node] = ()) -> str:
    return f"{{% {text} %}}{write(body)}"


def _statement(node: nodes.Node) -> str:
    match node:
        case nodes.Output():
            return "".join(f"{{{{ {_expression(value)} }}}}" for value in node.nodes)
        case nodes.If():
            parts = [_tag(f"if {_expression(node.test, _Level.OR)}", node.body)]
            parts += [_tag(f"elif {_expression(each.test, _Level.OR)}", each.body) for each in node.elif_]
            return "".join(parts) + (_tag("else", node.else_) if node.else_ else "") + _tag("endif")
        case nodes.For(recursive=False):
            test = f" if {_expression(node.test)}" if node.test else ""
            head = _tag(
                f"for {_target(node.target)} in {_expression(node.iter, _Level.SUM)}{test}", node.body
            )
            return head + (_tag("else", node.else_) if node.else_ else "") + _tag("endfor")
        case nodes.Assign():
            return _tag(f"set {_target(node.target)} = {_expression(node.node)}")
        case nodes.AssignBlock():
            target = _target(node.target) + (f" | {_expression(node.filter)}" if node.filter else "")
            return _tag(f"set {target}", node.body) + _tag("endset")
        case nodes.Macro():
            return _tag(f"macro {node.name}({_parameters(node)})", node.body) + _tag("endmacro")
        case nodes.CallBlock():
            return _tag(f"call({_parameters(node)}) {_expression(node.call)}", node.body) + _tag("endcall")
        case nodes.FilterBlock():
            return _tag(f"filter {_expression(node.filter)}", node.body) + _tag("endfilter")
        case nodes.Break() | nodes.Continue():
            return _tag(type(node).__name__.lower())
    raise UnwritableError(type(node).__name__)


def write(body: Iterable[nodes.Node]) -> str:
    """Return the source of some statements."""
    return "".join(map(_statement, body))

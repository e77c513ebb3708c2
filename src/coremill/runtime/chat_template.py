"""Render a chat template in a sandbox, with the settings and helpers that transformers gives it."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from coremill.errors import CoremillError
from coremill.formats.templates.parsing import SYNTAX

Message = Mapping[str, Any]

MAX_SECONDS = 3  # of the thread's own processor time, so a busy machine changes nothing
MAX_LENGTH = 1 << 26  # of any text or list
_MAX_BITS = 1 << 12
_deadline: ContextVar[float] = ContextVar("template_deadline")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _check_size(size: int, limit: int = MAX_LENGTH) -> None:
    if size > limit:
        _refuse(f"it makes a value that is too large (a text may have {MAX_LENGTH:,} characters)")


def _checked(value: Any) -> Any:
    """Return `value`, unless the template is out of time or the value is too large."""
    if time.thread_time() > _deadline.get():
        _refuse(f"it ran for more than {MAX_SECONDS} seconds, which is the limit")
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _checked_items(items: Iterable[Any]) -> Iterator[Any]:
    return map(_checked, items)


def _bounded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter or method that takes a width or a count, so that it refuses a huge one."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        _check_size(max((n for n in (*arguments, *keywords.values()) if isinstance(n, int)), default=0))
        return function(*arguments, **keywords)

    return call


class _AddChecks(NodeTransformer):
    """Adds time and size checks to loops, filters and `~`, for which Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        def through(name: str, value: nodes.Node) -> nodes.Filter:
            return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = through("_checked_items", node.iter)
        return through("_checked", node) if isinstance(node, nodes.Concat | nodes.Filter) else node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(getattr(function, "__self__", None), str):
            function = _bounded(function)
        return _checked(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            _check_size(left.bit_length() * (right if operator == "**" else 1), _MAX_BITS)
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, Sequence) and isinstance(count, int):
                    _check_size(len(items) * count)
        return _checked(super().call_binop(context, operator, left, right))


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(**SYNTAX)
    filters: dict[str, Any] = environment.filters
    filters.update(tojson=_to_json, _checked=_checked, _checked_items=_checked_items)
    filters.update({name: _bounded(filters[name]) for name in ("batch", "center", "indent", "slice")})
    del environment.globals["lipsum"]
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(_AddChecks().visit(environment.parse(source)).set_environment(environment))


def render_chat(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Render the conversation, followed by the opening of the assistant's turn."""
    given = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
    _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        pieces, length = [], 0
        for piece in _compile(source).generate({**given, "messages": messages}):
            pieces.append(piece)
            length += len(piece)
            _check_size(length)
        return "".join(pieces)
    except Exception as error:  # a template is a program, and can raise anything
        raise CoremillError(
            f"The model's chat template failed: {str(error).rstrip('.')}. Use `raw=True` to go without it."
        ) from error

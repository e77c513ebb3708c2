"""Rewrite a template's loops so that they do not depend on Jinja2's scopes and loop filters."""

from collections.abc import Iterable
from copy import deepcopy

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from coremill.formats.templates.names import Names


def _load(name: str) -> nodes.Name:
    return nodes.Name(name, "load")


def _assign(name: str, value: nodes.Expr) -> nodes.Assign:
    return nodes.Assign(nodes.Name(name, "store"), value)


def _names(roots: Iterable[nodes.Node], *contexts: str) -> set[str]:
    found = (node for root in roots for node in (root, *root.find_all(nodes.Name)))
    return {node.name for node in found if isinstance(node, nodes.Name) and node.ctx in contexts}


def _assigned(body: Iterable[nodes.Node]) -> set[str]:
    """Return the names that `body` may set in its own scope."""
    names: set[str] = set()
    for node in body:
        if isinstance(node, nodes.Assign | nodes.AssignBlock):
            names |= _names([node.target], "store")
        elif isinstance(node, nodes.If):
            names |= _assigned([*node.body, *node.elif_, *node.else_])
    return names


def _read_early(body: Iterable[nodes.Node], known: set[str]) -> set[str]:
    """Return the names that `body` may read before it sets them. Those that it surely sets are added to `known`."""
    early: set[str] = set()
    for node in body:
        if isinstance(node, nodes.If):
            branches = [node, *node.elif_]
            early |= _names([branch.test for branch in branches], "load") - known
            outcomes = []
            for statements in (*(branch.body for branch in branches), node.else_):
                outcomes.append(set(known))
                early |= _read_early(statements, outcomes[-1])
            known |= set.intersection(*outcomes)
        elif isinstance(node, nodes.For):
            inner = known | _names([node.target], "store")
            early |= _names([node.iter, *node.else_], "load") - known
            early |= _read_early([*filter(None, [node.test]), *node.body], inner)
        else:
            early |= _names([node], "load") - known
            known |= _assigned([node])
    return early


class LoopRewriter(NodeTransformer):
    """Spells out what swift-jinja does otherwise in a `for` loop."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        """Return the statements that replace a loop."""
        self.generic_visit(loop)
        # swift-jinja refuses an undefined value, and steps through a string by graphemes.
        if not (isinstance(loop.iter, nodes.Filter) and loop.iter.name == "list"):
            loop.iter = nodes.Filter(loop.iter, "list", [], [], None, None)
        return [*self._filter_first(loop), *self._reset_each_pass(loop), loop]

    def _filter_first(self, loop: nodes.For) -> list[nodes.Node]:
        """Move a loop's condition to a loop of its own, as swift-jinja's `loop` also counts what that skips."""
        if loop.test is None or not (loop.else_ or "loop" in _names(loop.body, "load")):
            return []
        kept = self._names.fresh("kept")
        item = deepcopy(loop.target)
        item.set_ctx("load")
        so_far = nodes.Getattr(_load(kept), "all", "load")
        empty = nodes.Call(_load("namespace"), [], [nodes.Keyword("all", nodes.List([]))], None, None)
        keep = nodes.Assign(nodes.NSRef(kept, "all"), nodes.Add(so_far, nodes.List([item])))
        collect = nodes.For(deepcopy(loop.target), loop.iter, [keep], [], loop.test, False)
        loop.iter = nodes.Filter(deepcopy(so_far), "list", [], [], None, None)
        loop.test = None
        return [_assign(kept, empty), collect]

    def _reset_each_pass(self, loop: nodes.For) -> list[nodes.Node]:
        """Start each pass with the outer values, as swift-jinja keeps what the last pass set."""
        before: list[nodes.Node] = []
        for name in sorted(_assigned(loop.body) & _read_early(loop.body, _names([loop.target], "store"))):
            outer = self._names.fresh(f"outer_{name}")
            before.append(_assign(outer, _load(name)))
            loop.body.insert(0, _assign(name, _load(outer)))
        return before

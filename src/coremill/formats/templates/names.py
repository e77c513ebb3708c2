"""Rename a template's variables where swift-jinja reserves their names."""

from collections.abc import Iterator
from itertools import count

from jinja2 import nodes

KEYWORDS = {
    *("if", "elif", "else", "endif", "for", "endfor", "break", "continue", "set", "endset"),
    *("macro", "endmacro", "call", "endcall", "filter", "endfilter", "generation", "endgeneration"),
    *("in", "not", "and", "or", "is", "true", "false", "none", "null", "True", "False", "None"),
}
# The filters and tests that the Swift package replaces. swift-jinja looks them up among the variables.
REPLACED = {"default", "iterable", "join", "length", "list", "number", "sequence", "tojson", "trim"}


def _named(tree: nodes.Template) -> Iterator[nodes.Name | nodes.Macro | nodes.NSRef]:
    yield from tree.find_all(nodes.Name)
    yield from tree.find_all(nodes.Macro)
    yield from tree.find_all(nodes.NSRef)


class Names:
    """The names that a template uses, and a supply of new ones."""

    def __init__(self, tree: nodes.Template) -> None:
        self._taken = {node.name for node in _named(tree)}
        self._taken |= {node.attr for node in tree.find_all(nodes.NSRef)}

    def fresh(self, stem: str) -> str:
        """Return a name that starts with `stem`, and that the template does not use."""
        name = next(name for n in count() if (name := f"{stem}_{n or ''}") not in self._taken)
        self._taken.add(name)
        return name


def _called(node: nodes.Node) -> str | None:
    return node.node.name if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Name) else None


def _namespace_fields(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    """Yield each node that names a namespace's attribute, with the field that holds the name."""
    spaces = {
        node.target.name
        for node in tree.find_all(nodes.Assign)
        if isinstance(node.target, nodes.Name) and _called(node.node) == "namespace"
    }
    yield from ((target, "attr") for target in tree.find_all(nodes.NSRef))
    for read in tree.find_all(nodes.Getattr):
        if isinstance(read.node, nodes.Name) and read.node.name in spaces:
            yield read, "attr"
    for call in tree.find_all(nodes.Call):
        if _called(call) == "namespace":
            yield from ((keyword, "key") for keyword in call.kwargs)


def rename_reserved(tree: nodes.Template, names: Names) -> None:
    """Rename the variables, macros and namespace attributes that the template defines under a reserved name."""
    macros = {node.name for node in tree.find_all(nodes.Macro)}
    defined = macros | {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    # To Jinja2, `null` is one more undefined variable.
    renamed = {name: names.fresh(name) for name in sorted({"null"} | (defined & (KEYWORDS | REPLACED)))}
    for node, field in _namespace_fields(tree):
        if (name := getattr(node, field)) in KEYWORDS:
            setattr(node, field, f"{name}_")
    for call in tree.find_all(nodes.Call):
        for keyword in call.kwargs if _called(call) in macros else ():
            keyword.key = renamed.get(keyword.key, keyword.key)
    for named in _named(tree):
        named.name = renamed.get(named.name, named.name)

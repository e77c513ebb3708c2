"""Read JSON schemas: follow their references, and say which types they allow at each place."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

JSON_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_PYTHON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Tools that were described from Python's annotations often have these.
_ALIASES = {kind.__name__: name for kind, name in _PYTHON_TYPES.items()} | {"none": "null", "tuple": "array"}


def json_type(value: Any) -> str:
    """Return the name that JSON Schema has for the type of `value`."""
    return _PYTHON_TYPES.get(type(value), "null")


def resolve_reference(root: Any, reference: Any) -> Any:
    """Return what a `$ref` such as `#/$defs/Name` points to in `root`, or None if there is no such schema."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        try:
            key = int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            target = target[key]
        except (LookupError, TypeError, ValueError):
            return None
    return target if isinstance(target, dict | bool) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class SchemaView:
    """All that a schema may allow at one place in a value, across its references and alternatives.

    It only guides the reading of a model's text, so it passes over whatever is malformed.
    """

    def __init__(self, root: Mapping[str, Any], schemas: Iterable[Any]) -> None:
        self._root = root
        nodes: dict[int, Mapping[str, Any]] = {}
        waiting = list(schemas)
        while waiting:
            node = waiting.pop()
            if isinstance(node, Mapping) and id(node) not in nodes:
                nodes[id(node)] = node
                waiting.append(resolve_reference(root, node.get("$ref")))
                waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(node.get(key))]
        self._nodes = list(nodes.values())

    @staticmethod
    def of(schema: Mapping[str, Any]) -> "SchemaView":
        """Return the view of a whole schema."""
        return SchemaView(schema, [schema])

    @cached_property
    def constants(self) -> list[Any]:
        """The values of `enum` and `const`."""
        enums = [value for node in self._nodes for value in _listed(node.get("enum"))]
        return enums + [node["const"] for node in self._nodes if "const" in node]

    @cached_property
    def types(self) -> frozenset[str]:
        """The names of the allowed types. It has them all if the schema names none."""
        names = set(map(json_type, self.constants))
        for node in self._nodes:
            stated = node.get("type")
            lowered = (name.lower() for name in _listed(stated) or [stated] if isinstance(name, str))
            names |= {_ALIASES.get(name, name) for name in lowered} & JSON_TYPES
        if not names or any(not each for node in self._nodes for each in _listed(node.get("anyOf"))):
            return JSON_TYPES
        if any(node.get("nullable") is True for node in self._nodes):  # OpenAPI's spelling
            names.add("null")
        return frozenset(names | {"integer"} if "number" in names else names)

    @property
    def takes_anything(self) -> bool:
        """Whether the schema says nothing about the type."""
        return self.types == JSON_TYPES

    @property
    def keys(self) -> set[str]:
        """The names of an object's listed properties."""
        listed = (node.get("properties") for node in self._nodes)
        return {key for properties in listed if isinstance(properties, Mapping) for key in properties}

    def member(self, key: str) -> "SchemaView":
        """Return the view of an object's property."""
        listed = (node.get("properties") for node in self._nodes)
        found = [each[key] for each in listed if isinstance(each, Mapping) and key in each]
        return SchemaView(self._root, found or (node.get("additionalProperties") for node in self._nodes))

    def item(self, index: int) -> "SchemaView":
        """Return the view of an array's item."""
        return SchemaView(self._root, (item_schema(node, index) for node in self._nodes))


def tuple_items(node: Mapping[str, Any]) -> list[Any]:
    """Return the schemas of an array's first items, in the spelling of any draft."""
    return _listed(node.get("prefixItems")) or _listed(node.get("items"))


def item_schema(node: Mapping[str, Any], index: int) -> Any:
    """Return the schema that `node` has for the item at `index`."""
    first = tuple_items(node)
    if index < len(first):
        return first[index]
    return node.get("additionalItems" if isinstance(node.get("items"), list) else "items", True)

"""Does the work of the Swift stand-ins, and keeps the habits of the libraries that they stand for."""

import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Callable
from datetime import datetime
from typing import Any

# The replies get a descriptor of their own, so that nothing which prints can spoil them.
REPLIES = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

import jinja2.sandbox  # noqa: E402
import numpy as np  # noqa: E402

import coremill  # noqa: E402

TYPES = {65552: np.float16, 65568: np.float32, 131104: np.int32}  # MLMultiArrayDataType
objects: dict[int, Any] = {}
numbers = itertools.count(1)


def receive() -> tuple[dict[str, Any], bytes]:
    if not (line := sys.stdin.buffer.readline()):
        sys.exit()
    fields = json.loads(line)
    for number in fields["release"]:
        objects.pop(number, None)
    return fields, sys.stdin.buffer.read(fields["bytes"])


def send(fields: dict[str, Any], payload: bytes = b"") -> None:
    REPLIES.write(json.dumps({**fields, "bytes": len(payload)}).encode() + b"\n" + payload)
    REPLIES.flush()


def kept(value: Any) -> int:
    objects[number := next(numbers)] = value
    return number


def load_model(path: str, function: str | None) -> int:
    model = coremill.Model(path, function, engine=os.environ.get("COREMILL_STAND_IN_ENGINE", "portable"))
    description = model.get_spec().description
    if function and not description.functions:
        raise ValueError("functionName must be nil for a model with one function.")
    own = next((each for each in description.functions if each.name == model.function_name), description)
    return kept((model, {port.name: port.type.multiArrayType.dataType for port in (*own.input, *own.output)}))


def make_state(model: int) -> int:
    return kept(objects[model][0].make_state())


def read_state(state: int, name: str, payload: bytes) -> tuple[Any, bytes]:
    values = objects[state].read_state(name)
    return values.shape, values.astype(np.float16).tobytes()


def write_state(state: int, name: str, payload: bytes) -> tuple[Any, bytes]:
    shape = objects[state].read_state(name).shape
    return objects[state].write_state(name, np.frombuffer(payload, np.float16).reshape(shape)), b""


def predict(model: int, state: int | None, inputs: list[dict[str, Any]], payload: bytes) -> tuple[Any, bytes]:
    """`coremill.Model` casts inputs and widens outputs. Here each has its declared type."""
    (loaded, declared), given, offset = objects[model], {}, 0
    for each in inputs:
        if declared.get(each["name"], each["type"]) != each["type"]:
            raise TypeError(f"The input {each['name']} does not have its declared type.")
        values = np.frombuffer(payload, TYPES[each["type"]], int(np.prod(each["shape"])), offset)
        given[each["name"]], offset = values.reshape(each["shape"]), offset + values.nbytes
    with np.errstate(over="ignore"):
        made = {
            n: v.astype(TYPES[declared[n]]) for n, v in loaded.predict(given, objects.get(state or 0)).items()
        }
    listed = [{"name": name, "type": declared[name], "shape": values.shape} for name, values in made.items()]
    return listed, b"".join(values.tobytes() for values in made.values())


def deflated_size(data: list[int]) -> int:
    return len(zlib.compress(bytes(data), level=5, wbits=-15))


def from_swift(value: Any, name: str = "") -> Any:
    """Swift sends [kind, content], as its JSON keeps neither a key's place nor the kind of a number."""
    kind, content = value
    if kind == "function":
        return lambda *arguments, **keywords: ask(name, arguments, keywords)
    if kind == "object":
        return {key: from_swift(item, key) for key, item in content}
    return (
        [from_swift(item) for item in content]
        if kind == "array"
        else float(content)
        if kind == "double"
        else content
    )


def to_swift(value: Any) -> Any:
    if isinstance(value, dict):
        return ["object", [[key, to_swift(item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["array", [to_swift(item) for item in value]]
    kind = {bool: "boolean", int: "int", float: "double", str: "string"}.get(type(value), "null")
    return [kind, None if kind == "null" else value]


def ask(function: str, arguments: Any, keywords: Any) -> Any:
    send({"question": [function, to_swift(arguments), to_swift(keywords)]})
    answer, _ = receive()
    if "error" in answer:
        raise ValueError(answer["error"])
    return from_swift(answer["value"])


def refuse(message: str) -> None:
    raise ValueError(message)


def render(template: str, context: Any, trim: bool, lstrip: bool) -> str:
    """As swift-jinja: `tojson` is compact and sorted, unless the context has a function of that name."""
    values = from_swift(context)
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=trim, lstrip_blocks=lstrip, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **_: json.dumps(
        value, sort_keys=True, separators=(",", ":")
    )
    environment.filters |= {name: value for name, value in values.items() if callable(value)}
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    source = re.sub(
        r"(\{%-?\s*)(end)?generation", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template
    )
    return environment.from_string(source).render(values)


CALLS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (load_model, make_state, render, deflated_size)
}
WITH_PAYLOAD: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (predict, read_state, write_state)
}

while True:
    request, payload = receive()
    try:
        if request["call"] in WITH_PAYLOAD:
            value, payload = WITH_PAYLOAD[request["call"]](**request["arguments"], payload=payload)
        else:
            value, payload = CALLS[request["call"]](**request["arguments"]), b""
        send({"value": value}, payload)
    except Exception as error:  # whatever it is, Swift throws it
        send({"error": str(error)})

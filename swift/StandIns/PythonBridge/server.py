"""Does the work of the Swift stand-ins, and keeps the habits of the libraries that they stand for."""

import itertools
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any

# The replies get a descriptor of their own, so that nothing which prints can spoil them.
REPLIES = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

sys.dont_write_bytecode = True  # SwiftPM warns of a folder among a target's sources

import jinja2  # noqa: E402
import numpy as np  # noqa: E402
import swift_jinja  # noqa: E402

sys.dont_write_bytecode = False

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
    match kind:
        case "function":
            return lambda *arguments, **keywords: ask(name, arguments, keywords)
        case "object":
            return {from_swift(key): from_swift(item, from_swift(key)) for key, item in content}
        case "array":
            return [from_swift(item) for item in content]
        case "undefined":
            return jinja2.Undefined()
        case "string":
            return content[1:]
    return float(content) if kind == "double" else content


def to_swift(value: Any) -> Any:
    """A string gets a first character, as Foundation would drop a byte-order mark there."""
    if isinstance(value, jinja2.Undefined):
        return ["undefined", None]
    if isinstance(value, str):
        return ["string", f" {value}"]
    if isinstance(value, dict):
        return ["object", [[to_swift(key), to_swift(item)] for key, item in value.items()]]
    if isinstance(value, Iterable):
        return ["array", [to_swift(item) for item in value]]
    if isinstance(value, float):
        return ["double", repr(value)]
    kind = {bool: "boolean", int: "int"}.get(type(value), "null")
    return [kind, None if kind == "null" else value]


def ask(function: str, arguments: Any, keywords: Any) -> Any:
    send({"question": [function, to_swift(arguments), to_swift(keywords)]})
    answer, _ = receive()
    if "error" in answer:
        raise ValueError(answer["error"])
    return from_swift(answer["value"])


def render(template: str, context: Any, trim: bool, lstrip: bool) -> Any:
    return to_swift(swift_jinja.render(template, from_swift(context), trim, lstrip))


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

"""Turn Core ML's `Model` message into a program."""

from dataclasses import replace
from typing import Any

import numpy as np

from coremill.errors import UnsupportedError
from coremill.formats.coreml.assembly import BlockAssembler, MalformedError, opset_named, require_static
from coremill.formats.coreml.blobs import Blobs
from coremill.formats.coreml.schema import messages
from coremill.formats.mil import (
    Argument,
    Block,
    Constant,
    DataType,
    Flexibility,
    Function,
    Immediate,
    Operation,
    Program,
    TensorType,
    Variable,
)
from coremill.formats.mil.constants import from_storage


def _flexibility(feature: Any) -> Flexibility | None:
    array = feature.type.multiArrayType
    enumerated = tuple(tuple(item.shape) for item in array.enumeratedShapes.shapes)
    ranges = tuple(
        (item.lowerBound, None if item.upperBound < 0 else item.upperBound)
        for item in array.shapeRange.sizeRanges
    )
    return Flexibility(tuple(array.shape), enumerated, ranges) if enumerated or ranges else None


def _default_value(feature: Any) -> float:
    array = feature.type.multiArrayType
    field = array.WhichOneof("defaultOptionalValue")
    return float(getattr(array, field)) if field else 0.0


def _color_space(feature: Any) -> str:
    numbers = messages("FeatureTypes").ImageFeatureType.ColorSpace.items()
    return next((str(name) for name, number in numbers if number == feature.type.imageType.colorSpace), "RGB")


class _Decoder:
    """Decodes functions. Equal types and values are decoded once, and share one object."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        numbers = dict(messages("MIL").DataType.items())
        self._dtypes = {numbers[dtype.proto_name]: dtype for dtype in DataType}
        self._types: dict[bytes, TensorType] = {}
        self._values: dict[bytes, Constant] = {}

    def _type(self, message: Any) -> TensorType:
        key = message.SerializeToString()
        if key not in self._types:
            self._types[key] = self._new_type(message)
        return self._types[key]

    def _new_type(self, message: Any) -> TensorType:
        match message.WhichOneof("type"):
            case "tensorType":
                tensor = message.tensorType
                if tensor.dataType not in self._dtypes:
                    raise MalformedError(f"a tensor has the unknown element type {tensor.dataType}")
                sizes = tuple(d.constant.size if d.HasField("constant") else None for d in tensor.dimensions)
                is_open = tensor.rank < 0 or any(d.unknown.variadic for d in tensor.dimensions)
                return TensorType(self._dtypes[tensor.dataType], None if is_open else sizes)
            case "stateType":
                return self._type(message.stateType.wrappedType)
            case "listType":  # a container is described by its elements' type
                return replace(self._type(message.listType.type), shape=None)
            case "dictionaryType":
                return replace(self._type(message.dictionaryType.valueType), shape=None)
        raise MalformedError("a value has no type")

    def _value(self, message: Any) -> Constant:
        key = message.SerializeToString()
        if key not in self._values:
            self._values[key] = self._new_value(message)
        return self._values[key]

    def _new_value(self, message: Any) -> Constant:
        if message.immediateValue.HasField("list"):  # a classifier's labels
            items = [self._value(item).array().reshape(-1) for item in message.immediateValue.list.values]
            return Immediate(np.concatenate(items) if items else np.zeros(0, np.int32))
        type = require_static(self._type(message.type))
        if message.HasField("blobFileValue"):
            return self._blobs.get(message.blobFileValue.fileName, message.blobFileValue.offset, type)
        tensor = message.immediateValue.tensor
        field = tensor.WhichOneof("value")
        values: Any = getattr(tensor, field).values if field else []
        if len(values) != (type.byte_count if field == "bytes" else type.size):
            raise MalformedError(f"a constant of type {type} holds {len(values)} items")
        try:
            if field == "bytes":
                return Immediate(from_storage(np.frombuffer(values, np.uint8), type), type.dtype)
            return Immediate(np.array(list(values), type.dtype.numpy).reshape(type.static_shape), type.dtype)
        except (ValueError, OverflowError):
            raise MalformedError(f"a constant holds values that are not {type}") from None

    def _variables(self, named_types: Any) -> list[Variable]:
        return [Variable(item.name, self._type(item.type)) for item in named_types]

    def _operation(self, message: Any, scope: BlockAssembler) -> Operation:
        inputs: dict[str, tuple[Argument, ...]] = {
            parameter: tuple(
                self._value(item.value) if item.HasField("value") else scope.find(item.name)
                for item in message.inputs[parameter].arguments
            )
            for parameter in sorted(message.inputs)
        }
        outputs = tuple(self._variables(message.outputs))
        name = outputs[0].name if outputs else message.type
        for key in sorted(message.attributes):
            if key == "name":
                name = "".join(message.attributes[key].immediateValue.tensor.strings.values) or name
            elif message.type.startswith("constexpr_"):
                inputs[key] = (self._value(message.attributes[key]),)
        blocks = tuple(
            self._block(block, BlockAssembler(self._variables(block.inputs), scope))
            for block in message.blocks
        )
        return Operation(message.type, name, inputs, outputs, blocks)

    def _block(self, message: Any, scope: BlockAssembler) -> Block:
        for operation in message.operations:
            if operation.type != "const":
                scope.add(self._operation(operation, scope))
            elif len(operation.outputs) == 1 and "val" in operation.attributes:
                scope.add_constant(operation.outputs[0].name, self._value(operation.attributes["val"]))
            else:
                raise MalformedError("a constant has no name or no value")
        return scope.finish(message.outputs)

    def function(self, name: str, message: Any, description: Any) -> Function:
        if message.opset not in message.block_specializations:
            raise MalformedError(f"function {name!r} has no body")
        declared = self._variables(message.inputs)
        states = [
            v for v, item in zip(declared, message.inputs, strict=True) if item.type.HasField("stateType")
        ]
        body = self._block(message.block_specializations[message.opset], BlockAssembler(declared))
        return Function(
            name,
            opset_named(message.opset),
            [variable for variable in declared if variable not in states],
            states,
            body.operations,
            body.outputs,
            {item.name: shapes for item in description.input if (shapes := _flexibility(item))},
            {item.name: _default_value(item) for item in description.input if item.type.isOptional},
            {item.name: _color_space(item) for item in description.input if item.type.HasField("imageType")},
        )


def parse_model(data: bytes) -> Any:
    """Parse the bytes of a `Model` message."""
    from google.protobuf.message import DecodeError

    try:
        return messages("Model").Model.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise MalformedError("it is not a Core ML model message") from None


def decode_model(model: Any, blobs: Blobs) -> Program:
    """Convert a `Model` message to a program, with its weights from `blobs`."""
    kind = model.WhichOneof("Type")
    if kind not in ("mlProgram", None):
        raise UnsupportedError(
            f"It is a model of the kind {kind}, and coremill reads only ML Programs. "
            'Convert it again with convert_to="mlprogram".'
        )
    described = {item.name: item for item in model.description.functions}
    decoder, stored = _Decoder(blobs), model.mlProgram.functions
    functions = {
        name: decoder.function(name, stored[name], described.get(name, model.description))
        for name in dict.fromkeys([*described, *sorted(stored)])
        if name in stored
    }
    default = model.description.defaultFunctionName or "main"
    if default not in functions:
        raise MalformedError(f"it lacks its default function, {default!r}")
    return Program(functions, default, dict(model.description.metadata.userDefined))

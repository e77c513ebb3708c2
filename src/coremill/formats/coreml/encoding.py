"""Turn a program into Core ML's `Model` message, in the form that coremltools gives it."""

from collections.abc import Mapping
from typing import Any

from coremill.formats.coreml.schema import FEATURE_TYPES, messages
from coremill.formats.mil import Constant, DataType, Function, Operation, Opset, Program, TensorType, Variable
from coremill.formats.mil.constants import to_storage

_WEIGHT_FILE = "@model_path/weights/weight.bin"
_STRING = TensorType(DataType.STRING, ())
_NOT_REVISED_IN_IOS18 = {"constexpr_affine_dequantize", "constexpr_cast"}  # still take attributes
_LIST_FIELDS = {  # every other type is stored as bytes
    DataType.BOOL: "bools",
    DataType.STRING: "strings",
    DataType.FP32: "floats",
    DataType.FP64: "doubles",
    DataType.INT16: "ints",
    DataType.UINT16: "ints",
    DataType.INT32: "ints",
    DataType.INT64: "longInts",
    DataType.UINT64: "longInts",
}


class _FunctionEncoder:
    def __init__(self, function: Function, offsets: Mapping[Constant, int], message: Any) -> None:
        self._function = function
        self._offsets = offsets
        self._message = message
        self._block = message.block_specializations[function.opset.proto_name]
        self._constant_names: dict[Constant, str] = {}
        self._types: dict[TensorType, Any] = {}

    def encode(self) -> None:
        function = self._function
        self._message.opset = function.opset.proto_name
        for variable in function.inputs:
            self._message.inputs.add(name=variable.name, type=self._type(variable.type))
        for state in function.states:
            port = self._message.inputs.add(name=state.name)
            port.type.stateType.wrappedType.CopyFrom(self._type(state.type))
        for operation in function.operations:
            self._operation(operation)
        self._block.outputs.extend(variable.name for variable in function.outputs)

    def _type(self, type: TensorType) -> Any:
        if (message := self._types.get(type)) is None:
            assert type.shape is not None
            message = self._types[type] = messages("MIL").ValueType()
            message.tensorType.dataType = messages("MIL").DataType.Value(type.dtype.proto_name)
            message.tensorType.rank = len(type.shape)
            for size in type.shape:
                dimension = message.tensorType.dimensions.add()
                if size is None:
                    dimension.unknown.variadic = False
                else:
                    dimension.constant.size = size
        return message

    def _value(self, constant: Constant, message: Any) -> None:
        message.type.CopyFrom(self._type(constant.type))
        if constant in self._offsets:
            message.blobFileValue.fileName = _WEIGHT_FILE
            message.blobFileValue.offset = self._offsets[constant]
        elif field := _LIST_FIELDS.get(constant.type.dtype):
            getattr(message.immediateValue.tensor, field).values.extend(constant.array().reshape(-1).tolist())
        else:
            stored = to_storage(constant.array(), constant.type.dtype)
            message.immediateValue.tensor.bytes.values = stored.tobytes()

    def _new_operation(self, type: str, name: str) -> Any:
        message = self._block.operations.add(type=type)
        label = message.attributes["name"]
        label.type.CopyFrom(self._type(_STRING))
        label.immediateValue.tensor.strings.values.append(name)
        return message

    def _declare(self, constant: Constant, name: str) -> None:
        self._constant_names[constant] = name
        message = self._new_operation("const", name)
        message.outputs.add(name=name, type=self._type(constant.type))
        self._value(constant, message.attributes["val"])

    def _operation(self, operation: Operation) -> None:
        is_constexpr = operation.type.startswith("constexpr_")  # these hold their constants themselves
        for parameter, arguments in operation.inputs.items():
            for index, argument in enumerate(arguments):
                if not (is_constexpr or isinstance(argument, Variable) or argument in self._constant_names):
                    self._declare(argument, f"{operation.name}_{parameter}_{index}")
        message = self._new_operation(operation.type, operation.name)
        for parameter, arguments in operation.inputs.items():
            for argument in arguments:
                if isinstance(argument, Variable):
                    message.inputs[parameter].arguments.add(name=argument.name)
                elif not is_constexpr:
                    message.inputs[parameter].arguments.add(name=self._constant_names[argument])
                elif self._function.opset < Opset.IOS18 or operation.type in _NOT_REVISED_IN_IOS18:
                    self._value(argument, message.attributes[parameter])
                else:
                    self._value(argument, message.inputs[parameter].arguments.add().value)
        for variable in operation.outputs:
            message.outputs.add(name=variable.name, type=self._type(variable.type))


def _describe_array(type: TensorType, message: Any) -> None:
    array_types = messages("FeatureTypes").ArrayFeatureType.ArrayDataType
    message.dataType = array_types.Value(FEATURE_TYPES[type.dtype.text])
    if type.is_static:
        message.shape.extend(type.static_shape)


def _describe(function: Function, message: Any) -> None:
    for variable in function.inputs:
        array = message.input.add(name=variable.name).type.multiArrayType
        _describe_array(variable.type, array)
        if flexibility := function.flexible.get(variable.name):
            array.shape[:] = flexibility.default
            for shape in flexibility.enumerated:
                array.enumeratedShapes.shapes.add(shape=shape)
            for lowest, highest in flexibility.ranges:
                array.shapeRange.sizeRanges.add(lowerBound=lowest, upperBound=highest or -1)
    for variable in function.outputs:
        _describe_array(variable.type, message.output.add(name=variable.name).type.multiArrayType)
    for variable in function.states:
        _describe_array(variable.type, message.state.add(name=variable.name).type.stateType.arrayType)


def encode_model(program: Program, offsets: Mapping[Constant, int]) -> bytes:
    """Serialize a program as a `Model` message. `offsets` locates the constants that are in the weight file."""
    model = messages("Model").Model()
    model.specificationVersion = max(function.opset for function in program.functions.values()).value
    model.mlProgram.version = 1
    metadata = model.description.metadata
    metadata.userDefined.update(program.metadata)
    metadata.shortDescription = program.about.description
    metadata.license = program.about.license
    metadata.versionString = program.about.version
    for name, function in program.functions.items():
        _FunctionEncoder(function, offsets, model.mlProgram.functions[name]).encode()
    if list(program.functions) == ["main"]:
        _describe(program.functions["main"], model.description)
    else:
        model.description.defaultFunctionName = program.default_function
        for name, function in program.functions.items():
            _describe(function, model.description.functions.add(name=name))
    return bytes(model.SerializeToString(deterministic=True))

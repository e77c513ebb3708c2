"""Small programs, built by hand."""

import numpy as np

from coremill.engines.model import Model
from coremill.formats import mil
from coremill.formats.coreml.writer import write_package

FP16, FP32, INT32, BOOL = mil.DataType.FP16, mil.DataType.FP32, mil.DataType.INT32, mil.DataType.BOOL


def _argument(value):
    if isinstance(value, mil.Variable | mil.Constant):
        return value
    array = np.asarray(value)
    narrower = {np.dtype(np.int64): np.int32, np.dtype(np.float64): np.float32}
    return mil.Immediate(array.astype(narrower.get(array.dtype, array.dtype)))


class Sketch:
    def __init__(self, name="main"):
        self.function = mil.Function(name, mil.Opset.IOS18, [], [], [], [])

    def input(self, name, shape, dtype=FP16):
        self.function.inputs.append(mil.Variable(name, mil.TensorType(dtype, shape)))
        return self.function.inputs[-1]

    def state(self, name, shape):
        self.function.states.append(mil.Variable(name, mil.TensorType(FP16, shape)))
        return self.function.states[-1]

    def several(self, op_type, result_types, /, **inputs):
        """A tuple is a variadic input."""
        name = f"{op_type}_{len(self.function.operations)}"
        results = tuple(mil.Variable(f"{name}_{n}", type) for n, type in enumerate(result_types))
        arguments = {
            key: tuple(map(_argument, value if isinstance(value, tuple) else [value]))
            for key, value in inputs.items()
        }
        self.function.operations.append(mil.Operation(op_type, name, arguments, results))
        return results

    def op(self, op_type, result_shape, result_dtype=FP16, /, **inputs):
        return self.several(op_type, [mil.TensorType(result_dtype, result_shape)], **inputs)[0]

    def read(self, state):
        return self.op("read_state", state.type.shape, input=state)

    def write(self, state, data):
        self.several("write_state", [], input=state, data=data)

    def returns(self, **outputs):
        for name, variable in outputs.items():
            variable.name = name
            self.function.outputs.append(variable)
        return self

    def save(self, folder):
        path = folder / f"{len(list(folder.iterdir()))}.mlpackage"
        write_package(mil.Program.of(self.function), path)
        return path

    def model(self, folder, engine="portable"):
        return Model(self.save(folder), engine=engine)

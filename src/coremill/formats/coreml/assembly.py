"""What the protobuf and text readers share: resolve names to objects, and fold `const` ops into their values."""

from __future__ import annotations

from collections.abc import Iterable

from coremill.errors import UnsupportedError
from coremill.formats.mil import Argument, Block, Constant, Operation, Opset, TensorType, Variable

_MAX_NESTING = 32


class MalformedError(Exception):
    """The program contradicts itself or its format. The reader adds the file and the cure."""


def opset_named(name: str) -> Opset:
    """Return the opset for the protobuf's `CoreML8` or the text's `ios18`."""
    for opset in Opset:
        if name in (opset.proto_name, opset.name.lower()):
            return opset
    if name == "ios19":  # the name that iOS 26 had before its release
        return Opset.IOS26
    raise UnsupportedError(f"The opset {name!r} is not one of iOS 15 to iOS 26, which coremill reads.")


def require_static(type: TensorType) -> TensorType:
    """Return a constant's type, which must have a static shape."""
    if not type.is_static:
        raise MalformedError(f"a constant has the open shape {type}")
    return type


class BlockAssembler:
    """Collects the ops of one block, and resolves names in it and in the blocks around it."""

    def __init__(self, inputs: Iterable[Variable], outer: BlockAssembler | None = None) -> None:
        self._inputs = list(inputs)
        self._outer = outer
        self._depth: int = outer._depth + 1 if outer else 0
        if self._depth > _MAX_NESTING:
            raise MalformedError(f"blocks nest more than {_MAX_NESTING} deep")
        self._named: dict[str, Argument] = {variable.name: variable for variable in self._inputs}
        self._operations: list[Operation] = []

    def find(self, name: str) -> Argument:
        """Return the variable or constant of this name."""
        if (argument := self._named.get(name)) is not None:
            return argument
        if self._outer is None:
            raise MalformedError(f"{name!r} is used, but nothing before defines it")
        return self._outer.find(name)

    def add_constant(self, name: str, constant: Constant) -> None:
        """Define a name for a constant."""
        self._named[name] = constant

    def add(self, operation: Operation) -> None:
        """Append an op, and define the names of its outputs."""
        self._operations.append(operation)
        for variable in operation.outputs:
            self._named[variable.name] = variable

    def finish(self, output_names: Iterable[str]) -> Block:
        """Return the block. An output that is a constant gets an `identity` op."""
        outputs = []
        for name in output_names:
            output = self.find(name)
            if isinstance(output, Constant):
                constant, output = output, Variable(name, output.type)
                self.add(Operation("identity", name, {"x": (constant,)}, (output,)))
            outputs.append(output)
        return Block(self._inputs, self._operations, outputs)

"""Turn `model.mil`, the text that Apple's compiler writes, into functions."""

from typing import Any

import numpy as np

from coremill.formats.coreml.assembly import BlockAssembler, MalformedError, opset_named, require_static
from coremill.formats.coreml.blobs import Blobs
from coremill.formats.coreml.text_syntax import BlobName, TokenReader
from coremill.formats.mil import (
    Argument,
    Block,
    Constant,
    DataType,
    Flexibility,
    Function,
    Immediate,
    Operation,
    TensorType,
    Variable,
)

Literal = tuple[TensorType, Any]


def _flexibility(entries: Any) -> dict[str, Flexibility]:
    """Read the flexible shapes by input. Enumerated shapes come as named sets, each with a shape for every input."""
    parts = {key: dict(value) for key, value in entries}
    choices = [dict(choice) for choice in parts.get("EnumeratedShapes", {}).values()]
    return {
        name: Flexibility(
            tuple(map(int, default)),
            tuple(sorted({tuple(map(int, choice[name])) for choice in choices})),
            tuple(
                (int(low), None if high < 0 else int(high))
                for low, high in parts.get("RangeDims", {}).get(name, ())
            ),
        )
        for name, default in parts.get("DefaultShapes", {}).items()
    }


def _immediate(type: TensorType, content: Any) -> Immediate:
    try:
        if type.shape is None:  # a classifier's labels
            return Immediate(np.array(content, type.dtype.numpy))
        with np.errstate(over="ignore"):
            values = np.array(content, type.dtype.numpy)
        return Immediate(values.reshape(require_static(type).static_shape), type.dtype)
    except (ValueError, OverflowError):
        raise MalformedError(f"a constant holds values that are not {type}") from None


class _Parser:
    def __init__(self, text: str, blobs: Blobs) -> None:
        self._tokens = TokenReader(text)
        self._blobs = blobs
        self._immediates: dict[tuple[TensorType, str], Immediate] = {}

    def program(self) -> dict[str, Function]:
        tokens = self._tokens
        tokens.expect("program")
        tokens.items("(", tokens.name)
        self._attributes()
        tokens.expect("{")
        functions = []
        while not tokens.accept("}"):
            functions.append(self._function())
        if tokens.peek():
            raise tokens.unexpected("the end of the file")
        return {function.name: function for function in functions}

    def _constant(self, type: TensorType, content: Any) -> Constant:
        if isinstance(content, BlobName):
            return self._blobs.get(content.path, content.offset, require_static(type))
        key = (type, repr(content))
        if key not in self._immediates:
            self._immediates[key] = _immediate(type, content)
        return self._immediates[key]

    def _key(self) -> str:
        key = self._tokens.name()
        self._tokens.expect("=")
        return key

    def _attributes(self) -> dict[str, Literal]:
        tokens = self._tokens
        if tokens.peek() != "[":
            return {}
        return dict(tokens.items("[", lambda: (self._key(), tokens.literal())))

    def _variable(self) -> Variable:
        type = self._tokens.type()
        return Variable(self._tokens.name(), type)

    def _function(self) -> Function:
        tokens = self._tokens
        tokens.expect("func")
        name = tokens.name()
        tokens.expect("<")
        opset = opset_named(tokens.name())
        tokens.expect(">")
        declared = tokens.items("(", lambda: (tokens.peek() == "state", self._variable()))
        attributes = {key: content for key, (_, content) in self._attributes().items()}
        body = self._block(BlockAssembler(variable for _, variable in declared))
        tokens.expect(";")
        try:
            flexible = _flexibility(attributes.get("FlexibleShapeInformation", ()))
            optional = {key: float(value) for key, value in attributes.get("CoreML_InputDefaultValues", ())}
        except (ValueError, TypeError, KeyError, OverflowError):
            raise MalformedError(f"function {name!r} describes its inputs in an unknown form") from None
        inputs = [variable for is_state, variable in declared if not is_state]
        states = [variable for is_state, variable in declared if is_state]
        return Function(name, opset, inputs, states, body.operations, body.outputs, flexible, optional)

    def _block(self, scope: BlockAssembler) -> Block:
        tokens = self._tokens
        tokens.expect("{")
        while not tokens.accept("}"):
            self._statement(scope)
        tokens.expect("->")
        return scope.finish(tokens.items("(", tokens.name))

    def _arguments(self, scope: BlockAssembler) -> tuple[Argument, ...]:
        tokens = self._tokens

        def argument() -> Argument:
            return self._constant(*tokens.literal()) if tokens.starts_literal() else scope.find(tokens.name())

        return tuple(tokens.items("(", argument)) if tokens.peek() == "(" else (argument(),)

    def _inner_blocks(self, scope: BlockAssembler) -> tuple[Block, ...]:
        tokens, blocks = self._tokens, []
        while not tokens.accept(";"):
            if tokens.peek() != "(" and not (tokens.peek() and tokens.peek(1) == "("):
                raise tokens.unexpected("';'")
            if tokens.peek() != "(":
                tokens.name()  # a block's label
            blocks.append(self._block(BlockAssembler(tokens.items("(", self._variable), scope)))
            tokens.accept(",")
        return tuple(blocks)

    def _statement(self, scope: BlockAssembler) -> None:
        tokens, outputs = self._tokens, []
        if tokens.peek() and tokens.peek(1) != "(":
            outputs.append(self._variable())
            while tokens.accept(","):
                outputs.append(self._variable())
            tokens.expect("=")
        op_type = tokens.name()
        inputs = dict(tokens.items("(", lambda: (self._key(), self._arguments(scope))))
        attributes = self._attributes()
        blocks = self._inner_blocks(scope)
        if op_type == "const":
            if len(outputs) != 1 or "val" not in attributes:
                raise MalformedError("a constant has no name or no value")
            scope.add_constant(outputs[0].name, self._constant(*attributes["val"]))
            return
        _, name = attributes.pop("name", (DataType.STRING, outputs[0].name if outputs else op_type))
        if op_type.startswith("constexpr_"):
            inputs.update({key: (self._constant(*literal),) for key, literal in attributes.items()})
        scope.add(Operation(op_type, str(name), dict(sorted(inputs.items())), tuple(outputs), blocks))


def parse_functions(text: str, blobs: Blobs) -> dict[str, Function]:
    """Parse the text of `model.mil` into its functions, by name."""
    return _Parser(text, blobs).program()

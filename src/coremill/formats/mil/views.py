"""Index a program for the queries of lint rules and other checks. No large constant is ever read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from coremill.formats.mil import (
    Argument,
    Constant,
    DataType,
    Function,
    Operation,
    Program,
    Streamed,
    Variable,
)
from coremill.formats.tensors import Array

SLICES = frozenset({"slice_by_index", "slice_by_size", "split"})
RESHAPES = frozenset({"identity", "cast", "reshape", "transpose", "expand_dims", "squeeze"})
MOVES = SLICES | RESHAPES
PRODUCTS = frozenset({"conv", "conv_transpose", "linear", "matmul", "einsum", "scaled_dot_product_attention"})
_SMALL = 1 << 16  # values

ROTATION = "rotation"  # the convs `rotation_0` and `rotation_1` rotate the residual stream (QuaRot)
_LAYER = re.compile(r"layer_(\d{1,4})_(output$)?")


def argument(operation: Operation, name: str = "x") -> Argument | None:
    """Return an op's first argument for a parameter, or None."""
    return next(iter(operation.inputs.get(name, ())), None)


def shape_of(value: Argument | None) -> tuple[int, ...]:
    """Return a value's shape. An unknown size counts as 1, and an unknown rank as 0."""
    return tuple(1 if size is None else size for size in value.type.shape or ()) if value else ()


def small_values(value: Argument | None) -> Array | None:
    """Return a small constant's values, flat. None for a variable, or for a large or streamed constant."""
    if isinstance(value, Constant) and not isinstance(value, Streamed) and 0 < value.type.size <= _SMALL:
        return value.array().reshape(-1)
    return None


def setting(operation: Operation, name: str, default: float) -> float:
    """Return an op's scalar constant input, or `default` if it has none of that name."""
    values = small_values(argument(operation, name))
    return float(values[0]) if values is not None and values.size == 1 else default


def is_half(operation: Operation) -> bool:
    """Return whether an op has an fp16 output."""
    return any(result.type.dtype is DataType.FP16 for result in operation.outputs)


def flattened(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Yield `operations` and the ops inside their branches and loops."""
    for operation in operations:
        for block in operation.blocks:
            yield from flattened(block.operations)
        yield operation


class FunctionView:
    """A function, indexed by op type and by each value's producer and users."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.operations = list(flattened(function.operations))
        self._by_type: dict[str, list[Operation]] = defaultdict(list)
        self._producers: dict[Argument | None, Operation] = {}
        self._users: dict[Argument, list[Operation]] = defaultdict(list)
        self.results: list[tuple[Operation, Variable]] = []  # all but decompressed weights
        for operation in self.operations:
            self._by_type[operation.type].append(operation)
            for result in operation.outputs:
                self._producers[result] = operation
                if not operation.type.startswith("constexpr_"):
                    self.results.append((operation, result))
            for values in operation.inputs.values():
                for value in values:
                    self._users[value].append(operation)
        self.constants = [value for value in self._users if not isinstance(value, Variable)]

    def of_type(self, *types: str) -> list[Operation]:
        """Return the ops of these types."""
        return [operation for type in types for operation in self._by_type.get(type, ())]

    def producer(self, value: Argument | None, *types: str) -> Operation | None:
        """Return the op that made `value`, if it is of one of `types` or none is given."""
        operation = self._producers.get(value)
        return operation if operation and (not types or operation.type in types) else None

    def users(self, value: Argument, *types: str) -> list[Operation]:
        """Return the ops that read `value`: those of `types`, or all if none is given."""
        return [user for user in self._users.get(value, ()) if not types or user.type in types]

    def origin(self, value: Argument | None, through: Collection[str] = MOVES) -> Argument | None:
        """Trace `value` back through ops that only move it, such as slices and reshapes."""
        while (operation := self._producers.get(value)) and operation.type in through:
            value = argument(operation)
        return value

    def decompression(self, last: Operation) -> list[Operation]:
        """Return the ops that decompress the weights of `last`, and then `last` itself."""
        earlier = filter(None, map(self.producer, last.arguments()))
        compressed = (each for each in earlier if each.type.startswith("constexpr_"))
        return [*(step for each in compressed for step in self.decompression(each)), last]

    def maker(self, value: Argument | None, *types: str) -> Operation | None:
        """Return the producer of `value`, looking past ops that only move it."""
        return self.producer(self.origin(value), *types)

    def downstream(
        self, start: Collection[Argument], through: Collection[str] | None = None
    ) -> set[Argument]:
        """Return `start` and all that is computed from it, by ops of the types `through` or by any."""
        reached, waiting = set(start), list(start)
        while waiting:
            for user in self._users.get(waiting.pop(), ()):
                if through is None or user.type in through:
                    fresh = [result for result in user.outputs if result not in reached]
                    reached.update(fresh)
                    waiting += fresh
        return reached

    def feeds(self, value: Argument, *types: str, through: Collection[str] = RESHAPES) -> list[Operation]:
        """Return the ops of `types` that take `value`, directly or through reshapes."""
        return [user for each in self.downstream([value], through) for user in self.users(each, *types)]

    @cached_property
    def written_out_softmaxes(self) -> list[Operation]:
        """The `exp` op of each softmax that is written as exp, sum and division."""

        def is_divisor(total: Operation) -> bool:
            return bool(self.feeds(total.outputs[0], "real_div", "inverse", through={"add", "mul"}))

        return [
            op for op in self.of_type("exp") if any(map(is_divisor, self.feeds(op.outputs[0], "reduce_sum")))
        ]

    @cached_property
    def ranged_inputs(self) -> list[Variable]:
        """The inputs whose shape can vary over a range."""
        flexible = self.function.flexible

        def has_range(port: Variable) -> bool:
            if (shapes := flexible.get(port.name)) is None:
                return not port.type.is_static
            return not shapes.enumerated and any(low != high for low, high in shapes.ranges)

        return list(filter(has_range, self.function.inputs))


class PackageView:
    """A view of each of a program's functions, and the total size of its weights."""

    def __init__(self, program: Program) -> None:
        self.functions = [FunctionView(function) for function in program.functions.values()]
        self.weight_bytes = sum(c.type.byte_count for c in {c for f in self.functions for c in f.constants})


def layer_of(operation: Operation) -> int | None:
    """Return the layer that an op belongs to, by its name, or None."""
    return int(match[1]) if (match := _LAYER.match(operation.name)) else None


def layer_ended_by(operation: Operation) -> int | None:
    """Return the layer whose output this op is, or None."""
    return int(match[1]) if (match := _LAYER.match(operation.name)) and match[2] else None


def layers_in(function: Function) -> list[int]:
    """Return the layers that a function computes. Empty for a program from another tool."""
    return [layer for layer in map(layer_ended_by, function.operations) if layer is not None]

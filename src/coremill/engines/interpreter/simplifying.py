"""Rewrite what tracing leaves in a decoder into fewer and cheaper ops. An observer gets the function as it is."""

import math
from dataclasses import replace

import numpy as np

from coremill.formats import mil
from coremill.formats.mil.program import needed
from coremill.formats.mil.views import argument, setting, shape_of, small_values
from coremill.formats.tensors import Shape

ATTENTION = "attention"  # not one of MIL's ops: only a tape runs it


def _is_static(operation: mil.Operation) -> bool:
    values = (*operation.arguments(), *operation.outputs)
    return len(operation.outputs) == 1 and all(value.type.is_static and value.type.size for value in values)


def _numbers(operation: mil.Operation, name: str) -> list[int]:
    values = small_values(argument(operation, name))
    return values.tolist() if values is not None and values.dtype.kind == "i" else []


def _only_reshapes(operation: mil.Operation) -> bool:
    x, result = argument(operation), operation.outputs[0].type
    if x is None or (x.type.dtype, x.type.size) != (result.dtype, result.size) or not result.shape:
        return False
    order = _numbers(operation, "perm")
    if operation.type == "transpose" and sorted(order) == list(range(len(shape_of(x)))):
        moved = [axis for axis in order if shape_of(x)[axis] > 1]
        return moved == sorted(moved)
    return operation.type in ("reshape", "expand_dims", "squeeze")


class _Simplifier:
    def __init__(self, rounds: bool) -> None:
        self.operations: list[mil.Operation] = []
        self._rounds = rounds
        self._makers: dict[mil.Argument | None, mil.Operation] = {}
        self._reshaped_from: dict[mil.Argument | None, mil.Argument] = {}

    def add(self, operation: mil.Operation) -> None:
        if operation.type == "matmul" and _is_static(operation) and self._shares_heads(operation):
            return
        if operation.type == "mul" and not self._rounds and self._scales_queries(operation):
            return
        if operation.type == "real_div" and not self._rounds and _is_static(operation):
            operation = self._softmax(operation) or self._scaled_softmax(operation) or operation
        if operation.type == "matmul" and not self._rounds and _is_static(operation):
            operation = self._scaled_mix(operation) or operation
        if _is_static(operation):
            self._makers[operation.outputs[0]] = operation
            if _only_reshapes(operation):
                x, result = operation.inputs["x"][0], operation.outputs[0]
                self._reshaped_from[result] = source = self._reshaped_from.get(x, x)
                if source is not x or operation.type != "reshape":
                    operation = _reshape(source, result)
        self.operations.append(operation)

    def _maker(self, value: mil.Argument | None, op_type: str) -> mil.Operation | None:
        operation = self._makers.get(value)
        return operation if operation and operation.type == op_type else None

    def _as(self, value: mil.Argument, shape: Shape, name: str) -> mil.Variable:
        result = mil.Variable(name, mil.TensorType(value.type.dtype, shape))
        self.add(_reshape(value, result))
        return result

    def _shares_heads(self, product: mil.Operation) -> bool:
        """Rewrite GQA that tiles keys or values for each query head, so that it reads them once. Return if it did."""
        x, y, result = argument(product), argument(product, "y"), product.outputs[0]
        tile = self._maker(self._reshaped_from.get(y, y), "tile")
        if not (x and y and tile and (cache := argument(tile))) or setting(product, "transpose_x", 0):
            return False
        left, right, stored = shape_of(x), shape_of(y), shape_of(cache)
        if len(stored) != 4 or stored[1:] != (1, *right[-2:]) or len(left) < 3 or left[:-2] != right[:-2]:
            return False
        heads, copies = stored[0], math.prod(right[:-2]) // stored[0]
        if _numbers(tile, "reps") != [1, copies, 1, 1] or shape_of(result)[:-1] != left[:-1]:
            return False
        rows = (heads, copies * left[-2])
        operands = {
            "x": (self._as(x, (*rows, left[-1]), product.name),),
            "y": (self._as(cache, (heads, *right[-2:]), product.name),),
        }
        folded = mil.Variable(result.name, mil.TensorType(result.type.dtype, (*rows, shape_of(result)[-1])))
        self.add(replace(product, inputs=product.inputs | operands, outputs=(folded,)))
        self.add(_reshape(folded, result))
        return True

    def _softmax(self, quotient: mil.Operation) -> mil.Operation | None:
        """Fuse exp(x - max x) over its sum into a softmax. This is not valid where each op's result is rounded."""

        def reduces(value: mil.Argument | None, op_type: str, source: mil.Argument | None) -> bool:
            op, rank = self._maker(value, op_type), len(shape_of(source))
            is_last = op is not None and _numbers(op, "axes") in ([-1], [rank - 1])
            return bool(op and is_last and argument(op) is source and len(shape_of(value)) == rank)

        shares = argument(quotient)
        power = self._maker(shares, "exp")
        shifted = self._maker(argument(power), "sub") if power else None
        if not (shifted and (x := argument(shifted)) and x.type == quotient.outputs[0].type):
            return None
        divides_by_sum = reduces(argument(quotient, "y"), "reduce_sum", shares)
        if divides_by_sum and reduces(argument(shifted, "y"), "reduce_max", x):
            last_axis = mil.Immediate(np.array(-1, np.int32))
            return replace(quotient, type="softmax", inputs={"x": (x,), "axis": (last_axis,)})
        return None

    def _scaled_softmax(self, quotient: mil.Operation) -> mil.Operation | None:
        """Fuse a softmax that divides by a multiple of its sum, as an encoder's attention does."""
        if not (factors := _factors(self._maker(argument(quotient, "y"), "mul"))):
            return None
        shares = mil.Variable(quotient.name, quotient.outputs[0].type)
        plain = replace(quotient, inputs=quotient.inputs | {"y": factors[:1]}, outputs=(shares,))
        if not (softmax := self._softmax(plain)):
            return None
        self.add(softmax)
        return _scaled(shares, 1 / factors[1], quotient.outputs[0])

    def _scaled_mix(self, product: mil.Operation) -> mil.Operation | None:
        """Rewrite (c * softmax) @ v as c * (softmax @ v)."""
        factors = _factors(self._maker(argument(product), "mul"))
        if not (factors and self._maker(factors[0], "softmax")):
            return None
        mixed = mil.Variable(product.name, product.outputs[0].type)
        self.add(replace(product, inputs=product.inputs | {"x": factors[:1]}, outputs=(mixed,)))
        return _scaled(mixed, factors[1], product.outputs[0])

    def _scales_queries(self, scaling: mil.Operation) -> bool:
        """Rewrite c * (q @ k.T) as (c * q) @ k.T. Queries are fewer than scores, which then go straight to the mask."""
        if not (factors := _factors(scaling)):
            return False
        product = self._maker(self._reshaped_from.get(factors[0], factors[0]), "matmul")
        q = argument(product) if product and setting(product, "transpose_y", 0) else None
        if not (product and q and q.type.dtype.is_float):
            return False
        scaled = mil.Variable(scaling.name, q.type)
        self.add(_scaled(q, factors[1], scaled))
        result = mil.Variable(scaling.name, product.outputs[0].type)
        self.add(replace(product, inputs=product.inputs | {"x": (scaled,)}, outputs=(result,)))
        self.add(_reshape(result, scaling.outputs[0]))
        return True


def _factors(product: mil.Operation | None) -> tuple[mil.Argument, float] | None:
    """Return the operands of a `mul`, if it is a tensor times one number."""
    if not product or (number := small_values(argument(product, "y"))) is None:
        return None
    x = product.inputs["x"][0]
    is_plain = number.size == 1 and number.dtype.kind == "f" and x.type == product.outputs[0].type
    return (x, float(number.item())) if is_plain and number.item() else None


def _scaled(x: mil.Argument, factor: float, result: mil.Variable) -> mil.Operation:
    number = mil.Immediate(np.array(factor, np.float32))
    return mil.Operation("mul", result.name, {"x": (x,), "y": (number,)}, (result,))


def _reshape(x: mil.Argument, result: mil.Variable) -> mil.Operation:
    shape = mil.Immediate(np.array(result.type.static_shape, np.int32))
    return mil.Operation("reshape", result.name, {"x": (x,), "shape": (shape,)}, (result,))


def simplified(function: mil.Function, rounds: bool) -> mil.Function:
    """Return an equivalent, cheaper function. With `rounds`, only rewrites that keep fp16's rounding apply."""
    simplifier = _Simplifier(rounds)
    for operation in function.operations:
        simplifier.add(operation)
    return replace(function, operations=needed(simplifier.operations, function.outputs))


def with_whole_attention(function: mil.Function) -> mil.Function:
    """Fuse each softmax(q @ k.T + mask) @ v into one op. Query row r takes the mask's row r, modulo its rows."""
    makers = {operation.outputs[0]: operation for operation in function.operations if _is_static(operation)}

    def maker(value: mil.Argument | None, op_type: str) -> mil.Operation | None:
        """Return the op that made `value`, looking through reshapes that keep the last axis."""
        operation = makers.get(value) if isinstance(value, mil.Variable) else None
        if operation and operation.type == "reshape":
            source = argument(operation)
            if shape_of(source)[-1:] == shape_of(value)[-1:]:
                return maker(source, op_type)
        return operation if operation and operation.type == op_type else None

    def is_product(operation: mil.Operation, transposed: bool) -> bool:
        flags = (
            setting(operation, name, 0 if name not in operation.inputs else -1)
            for name in ("transpose_x", "transpose_y")
        )
        return operation.type == "matmul" and tuple(flags) == (0, transposed)

    def joined(mix: mil.Operation) -> mil.Operation | None:
        softmax = maker(argument(mix), "softmax") if is_product(mix, False) else None
        masked = softmax and maker(argument(softmax), "add")
        scores = masked and maker(argument(masked), "matmul")
        if not (softmax and masked and scores and is_product(scores, True)):
            return None
        sums, mask = shape_of(masked.outputs[0]), shape_of(argument(masked, "y"))
        fits = (
            shape_of(scores.outputs[0])[-2:] == shape_of(argument(mix))[-2:]
            and sums == shape_of(argument(masked))
            and len(sums) >= len(mask) >= 2
            and mask[-2] in (1, sums[-2])
            and (
                "axis" not in softmax.inputs
                or _numbers(softmax, "axis") in ([-1], [len(shape_of(argument(softmax))) - 1])
            )
        )
        inputs = {
            "q": scores.inputs["x"],
            "k": scores.inputs["y"],
            "v": mix.inputs["y"],
            "mask": masked.inputs["y"],
        }
        return replace(mix, type=ATTENTION, inputs=inputs) if fits else None

    operations = [
        (operation.type == "matmul" and joined(operation)) or operation for operation in function.operations
    ]
    return replace(function, operations=needed(operations, function.outputs))

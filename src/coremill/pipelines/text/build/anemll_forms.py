"""The ops that ANEMLL 0.3.4's models become in coremltools 9, which others have run on many iPhones.

Moves that change no value are kept, as nobody knows which of them the Neural Engine's compiler needs.
"""

from collections.abc import Callable, Sequence

from coremill.builder.graph import Tensor, concat
from coremill.builder.graph.forms import Forms
from coremill.builder.layers.rotary import Rotary
from coremill.builder.layouts.contexts import IndexedContext
from coremill.formats.mil import Argument, DataType, Function, Operation, Variable
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor

_MOST_INT16 = 32767  # coremltools narrows the indices of a table that is no longer


def _transposed(x: Tensor, *order: int) -> Tensor:
    return x.rearranged("transpose", [x.shape[axis] for axis in order], perm=order)


def _reshaped(x: Tensor, *shape: int) -> Tensor:
    return x.rearranged("reshape", x.resolved(shape), shape=shape)


def _expanded(x: Tensor, axis: int) -> Tensor:
    return x.rearranged("expand_dims", (*x.shape[:axis], 1, *x.shape[axis:]), axes=[axis])


def _squeezed(x: Tensor, axis: int) -> Tensor:
    return x.rearranged("squeeze", (*x.shape[:axis], *x.shape[axis + 1 :]), axes=[axis])


def _for_each_query_head(cached: Tensor, heads: int) -> Tensor:
    num_kv_heads, length, head_dim = cached.shape[-3:]
    copies, x = heads // num_kv_heads, _expanded(cached.reshape(num_kv_heads, length, head_dim), 1)
    if copies > 1:
        x = x.rearranged("tile", (num_kv_heads, copies, length, head_dim), reps=[1, copies, 1, 1])
    return _reshaped(x, 1, -1, length, head_dim)


class QwenForms(Forms):
    """The residual is [1, T, C], and is moved to and from each convolution."""

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows

    def to_rows(self, x: Tensor) -> Tensor:
        return x

    def before_conv(self, x: Tensor) -> Tensor:
        return _expanded(_transposed(x, 0, 2, 1), 2)

    def after_conv(self, x: Tensor) -> Tensor:
        return _transposed(_squeezed(x, 2), 0, 2, 1)

    def norm_axis(self, axis: int) -> int:
        return -1

    def look_up(self, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """A negative index counts from the end, as in torch."""
        graph, rows = table.graph, table.shape[axis]
        narrow = DataType.INT16 if rows <= _MOST_INT16 else DataType.INT32
        indices = indices.cast(narrow).cast(DataType.INT32)
        is_plain = graph.emit("greater_equal", indices.shape, DataType.BOOL, x=indices, y=0)
        guarded = graph.emit(
            "select", indices.shape, indices.dtype, cond=is_plain, a=indices, b=indices + rows
        )
        return table.gather(guarded.cast(narrow), axis)

    def silu(self, x: Tensor) -> Tensor:
        return x.apply("silu").rescaled(
            *x.scale_keys
        )  # range fitting counts on the product keeping this scale

    def heads(
        self, x: Tensor, projections: Sequence[Callable[[Tensor], Tensor]], head_dim: int
    ) -> list[Tensor]:
        x = self.before_conv(x)
        if (tokens := x.shape[3]) == 1:
            return [project(x).reshape(1, -1, 1, head_dim) for project in projections]
        projected = [project(x) for project in projections]
        return [_transposed(each.reshape(1, -1, head_dim, tokens), 0, 1, 3, 2) for each in projected]

    def from_state(self, layer: Tensor) -> Tensor:
        return _squeezed(layer, 0)

    def softmax(self, scores: Tensor) -> Tensor:
        return scores.apply("softmax", axis=-1)

    def unbatched(self, values: Tensor) -> Tensor:
        return _reshaped(values, *values.shape[1:])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float = 1) -> Tensor:
        _, heads, tokens, head_dim = q.shape
        k, v = (_for_each_query_head(cached, heads) for cached in (k, v))
        scores = (q.matmul(k, transpose_y=True) * scale).unscaled()
        weights = self.softmax(scores if mask is None else scores + mask)
        if tokens == 1:
            mixed = weights.matmul(v)
        else:
            mixed = _reshaped(weights.reshape(*weights.shape[1:]).matmul(self.unbatched(v)), *q.shape)
        return _reshaped(_transposed(mixed, 0, 2, 1, 3), 1, tokens, heads * head_dim)

    def project(self, x: Tensor, weight: LazyTensor, bias: LazyTensor | None, part: Part) -> Tensor:
        return _transposed(_transposed(x, 0, 2, 1).pointwise(weight, bias, part), 0, 2, 1)

    def arrange(self, function: Function) -> None:
        """As in coremltools, a transpose waits for its first use, and an unread input is passed on to nothing."""
        waiting: dict[Argument, Operation] = {}
        ordered: list[Operation] = []

        def place(operation: Operation) -> None:
            for argument in operation.arguments():
                if argument in waiting:
                    place(waiting.pop(argument))
            ordered.append(operation)

        for operation in function.operations:
            if operation.type == "transpose":
                waiting[operation.outputs[0]] = operation
            else:
                place(operation)
        while waiting:
            place(waiting.popitem()[1])
        read = {argument for operation in ordered for argument in operation.arguments()}
        for port in function.inputs:
            if port not in read:
                name = f"{port.name}_unread"
                ordered.append(Operation("identity", name, {"x": (port,)}, (Variable(name, port.type),)))
        function.operations = ordered


class LlamaForms(QwenForms):
    """ANEMLL's Llama rotates each half apart, writes its softmax out, and ends attention with `linear`."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = x.shape[3] // 2
        first, second = x.split(3, half, half)
        cosines, sines = x.graph.once(cos, lambda: (cos.slice(3, 0, half), sin.slice(3, 0, half)))
        return concat([first * cosines - second * sines, second * cosines + first * sines], -1)

    def softmax(self, scores: Tensor) -> Tensor:
        shares = (scores - scores.largest(-1)).apply("exp")
        return shares.combine("real_div", shares.sum(-1))

    def unbatched(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[1:])  # one reshape from the tiled values, where Qwen has two

    def project(self, x: Tensor, weight: LazyTensor, bias: LazyTensor | None, part: Part) -> Tensor:
        return x.linear(weight, bias, part)


class AnemllContext(IndexedContext):
    """One token takes its angles at `current_pos`, and a block at `position_ids`."""

    def gather_angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        graph, tokens = self.ports.graph, self.ports.tokens
        tables = self.angle_tables(rotary, 1, self.bundle.context, rotary.dim)
        positions = self.slot() if tokens == 1 else self.positions()
        shape = (1, 1, 1, -1) if tokens == 1 else (1, tokens, 1, rotary.dim)
        leading, following = tables[::-1] if tokens == 1 else tables
        first = _reshaped(graph.forms.look_up(leading, positions, 1), *shape)
        if self.bundle.context <= _MOST_INT16:  # unsigned indices need no guard
            second = _reshaped(following.gather(positions.cast(DataType.UINT16), 1), *shape)
        else:
            second = _reshaped(graph.forms.look_up(following, positions, 1), *shape)
        if tokens == 1:
            return second, first
        return _transposed(first, 0, 2, 1, 3), _transposed(second, 0, 2, 1, 3)

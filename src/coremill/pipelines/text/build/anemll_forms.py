"""The op sequences that ANEMLL 0.3.4's models become in coremltools 9, which others have run on many iPhones.

Redundant reshapes and transposes are kept, as nobody knows which the Neural Engine's compiler needs.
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
    """Repeat the KV heads to match the query heads, for GQA."""
    num_kv_heads, length, head_dim = cached.shape[-3:]
    copies, x = heads // num_kv_heads, _expanded(cached.reshape(num_kv_heads, length, head_dim), 1)
    if copies > 1:
        x = x.rearranged("tile", (num_kv_heads, copies, length, head_dim), reps=[1, copies, 1, 1])
    return _reshaped(x, 1, -1, length, head_dim)


class QwenForms(Forms):
    """The ops of ANEMLL's Qwen. The residual stream is [1, T, C], and is transposed around each convolution."""

    def from_rows(self, rows: Tensor) -> Tensor:
        """Return [1, T, C] unchanged, as it is already the residual stream's layout."""
        return rows

    def to_rows(self, x: Tensor) -> Tensor:
        """Return the residual stream unchanged, as it is already [1, T, C]."""
        return x

    def before_conv(self, x: Tensor) -> Tensor:
        """Rearrange [1, T, C] to [1, C, 1, T]."""
        return _expanded(_transposed(x, 0, 2, 1), 2)

    def after_conv(self, x: Tensor) -> Tensor:
        """Rearrange [1, C, 1, T] to [1, T, C]."""
        return _transposed(_squeezed(x, 2), 0, 2, 1)

    def norm_axis(self, axis: int) -> int:
        """Return the last axis, which every norm here reduces over."""
        return -1

    def look_up(self, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Gather rows of a table. A negative index counts from the end, as in torch."""
        graph, rows = table.graph, table.shape[axis]
        narrow = DataType.INT16 if rows <= _MOST_INT16 else DataType.INT32
        indices = indices.cast(narrow).cast(DataType.INT32)
        is_plain = graph.emit("greater_equal", indices.shape, DataType.BOOL, x=indices, y=0)
        guarded = graph.emit(
            "select", indices.shape, indices.dtype, cond=is_plain, a=indices, b=indices + rows
        )
        return table.gather(guarded.cast(narrow), axis)

    def silu(self, x: Tensor) -> Tensor:
        """Apply SiLU as one op."""
        # Range fitting counts on the product keeping this scale.
        return x.apply("silu").rescaled(*x.scale_keys)

    def heads(
        self, x: Tensor, projections: Sequence[Callable[[Tensor], Tensor]], head_dim: int
    ) -> list[Tensor]:
        """Apply each projection, and split its result into [1, heads, T, head_dim]."""
        x = self.before_conv(x)
        tokens = x.shape[3]
        if tokens == 1:
            return [project(x).reshape(1, -1, 1, head_dim) for project in projections]
        projected = [project(x) for project in projections]
        return [_transposed(each.reshape(1, -1, head_dim, tokens), 0, 1, 3, 2) for each in projected]

    def from_state(self, layer: Tensor) -> Tensor:
        """Drop the leading axis from one layer's slice of the KV cache."""
        return _squeezed(layer, 0)

    def softmax(self, scores: Tensor) -> Tensor:
        """Apply softmax over the last axis."""
        return scores.apply("softmax", axis=-1)

    def unbatched(self, values: Tensor) -> Tensor:
        """Drop the batch axis from the attention values."""
        return _reshaped(values, *values.shape[1:])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float = 1) -> Tensor:
        """Compute scaled dot-product attention with GQA. Returns [1, T, heads * head_dim]."""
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
        """Apply attention's output projection, as a 1x1 convolution."""
        return _transposed(_transposed(x, 0, 2, 1).pointwise(weight, bias, part), 0, 2, 1)

    def arrange(self, function: Function) -> None:
        """Order ops as coremltools does: a transpose goes just before its first use, and unread inputs get a no-op."""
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
    """The ops of ANEMLL's Llama: RoPE on each half apart, softmax written out, and a `linear` output projection."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE, computing the two halves of each head separately."""
        half = x.shape[3] // 2
        first, second = x.split(3, half, half)
        cosines, sines = x.graph.once(cos, lambda: (cos.slice(3, 0, half), sin.slice(3, 0, half)))
        return concat([first * cosines - second * sines, second * cosines + first * sines], -1)

    def softmax(self, scores: Tensor) -> Tensor:
        """Apply softmax over the last axis, as max, exp, sum and divide."""
        shares = (scores - scores.largest(-1)).apply("exp")
        return shares.combine("real_div", shares.sum(-1))

    def unbatched(self, values: Tensor) -> Tensor:
        """Drop the batch axis from the attention values."""
        return values.reshape(*values.shape[1:])  # one reshape from the tiled values, where Qwen has two

    def project(self, x: Tensor, weight: LazyTensor, bias: LazyTensor | None, part: Part) -> Tensor:
        """Apply attention's output projection, as a `linear` op."""
        return x.linear(weight, bias, part)


class AnemllContext(IndexedContext):
    """A layer context that looks up RoPE angles at `current_pos` for one token, and at `position_ids` for a block."""

    def gather_angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Return RoPE's cos and sin for the step's positions."""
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

"""Read and write Core ML states."""

from functools import cached_property

from coremill.builder.graph.tensor import Tensor, concat


class StateVariable:
    def __init__(self, declared: Tensor) -> None:
        self._declared = declared
        self.shape = declared.shape

    @cached_property
    def value(self) -> Tensor:
        return self._read()

    def _read(self) -> Tensor:
        state = self._declared
        return state.graph.emit("read_state", state.shape, state.dtype, input=state)

    def write(self, value: Tensor) -> None:
        """S5, S6: the write follows the op that made `value`, and later readers get the state afresh."""
        self._declared.graph.operation(
            "write_state", [], input=self._declared, data=value.cast(self._declared.dtype)
        )
        self.value = self._read()

    def write_rows(self, update: Tensor, row: int, slot: Tensor) -> None:
        """`state[row, :heads, slot : slot + T] = update[0]`, with the bounds that coremltools traces for that."""
        graph, (_, heads, tokens, _) = self._declared.graph, update.shape
        length = graph.constant(1 if tokens == 1 else [tokens], slot.dtype)
        stop, whole, has_all_heads = (
            graph.once(slot, lambda: slot + length),
            self.value,
            heads == self.shape[1],
        )

        def bound(first: int, second: int, position: Tensor) -> Tensor:
            before, between, after = (graph.constant([n], slot.dtype) for n in (first, second, 0))
            return concat([before, between, position, after], 0)

        updated = graph.emit(
            "slice_update",
            whole.shape,
            whole.dtype,
            x=whole,
            update=update.cast(whole.dtype),  # S10: data and update share a type
            begin=bound(row, 0, slot),
            end=bound(row + 1, 0 if has_all_heads else heads, stop),
            stride=[1] * 4,
            begin_mask=[False] * 4,
            end_mask=[False, has_all_heads, False, True],
            squeeze_mask=[False] * 4,
        )
        self.write(updated)

"""Read and write Core ML states."""

from functools import cached_property

from coremill.builder.graph.tensor import Tensor, concat


class StateVariable:
    """A Core ML state in a graph, with its latest value."""

    def __init__(self, declared: Tensor) -> None:
        self._declared = declared
        self.shape = declared.shape

    @cached_property
    def value(self) -> Tensor:
        """The state's contents after the latest write."""
        return self._read()

    def _read(self) -> Tensor:
        state = self._declared
        return state.graph.emit("read_state", state.shape, state.dtype, input=state)

    def write(self, value: Tensor) -> None:
        """Write `value` right after the op that made it, and read the state afresh for later ops (S5, S6)."""
        state = self._declared
        state.graph.operation("write_state", [], input=state, data=value.cast(state.dtype))
        self.value = self._read()

    def write_rows(self, update: Tensor, row: int, slot: Tensor) -> None:
        """Do `state[row, :heads, slot : slot + T] = update[0]`, with the bounds that coremltools traces for that."""
        graph = self._declared.graph
        _, heads, tokens, _ = update.shape
        length = graph.constant(1 if tokens == 1 else [tokens], slot.dtype)
        stop = graph.once(slot, lambda: slot + length)
        whole = self.value
        has_all_heads = heads == self.shape[1]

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

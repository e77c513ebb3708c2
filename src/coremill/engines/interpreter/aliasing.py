"""Write states in place without changing a value that was read before."""

from collections.abc import Sequence

from coremill.engines.interpreter.ops import OPS
from coremill.formats import mil

_COPYING = {"concat", "stack", "pad", "slice_update"}  # they move values, but into a new array
_PASSING = {"cast"}  # it computes, but may give back its argument


def _may_view(op_type: str) -> bool:
    return op_type in OPS and OPS[op_type].moves and op_type not in _COPYING


class StateWrites:
    """Finds which state updates can be made in place. A state's reads are its own memory, and their slices are views.

    `in_place` holds each `slice_update` of a whole state whose result is what that state is set to next.
    `stale` holds, for each op that changes a state, the values used after it that may view that state.
    """

    def __init__(self, operations: Sequence[mil.Operation], last_use: dict[mil.Variable, int]) -> None:
        self.in_place: set[mil.Operation] = set()
        self.stale: dict[mil.Operation, list[mil.Variable]] = {}
        self._operations = operations
        self._last_use = last_use
        self._whole: dict[mil.Argument, mil.Argument] = {}  # the state whose present memory a value is
        self._views: dict[mil.Argument, mil.Argument] = {}  # the state that a value may view
        for position, operation in enumerate(operations):
            self._visit(position, operation)

    def _visit(self, position: int, operation: mil.Operation) -> None:
        if operation.type == "read_state":
            self._is_whole(operation, operation.inputs["input"][0])
        elif operation.type == "write_state":
            (state, *_), (data, *_) = operation.inputs["input"], operation.inputs["data"]
            if self._whole.get(data) is not state:
                self._changes(position, operation, state)
        elif operation.type == "slice_update" and (updated := self._updated_state(position, operation)):
            self.in_place.add(operation)
            self._changes(position, operation, updated)
            self._is_whole(operation, updated)
        elif operation.type in _PASSING or _may_view(operation.type):
            for argument in operation.inputs.get("x", ()):
                if argument in self._views:
                    self._views.update(dict.fromkeys(operation.outputs, self._views[argument]))

    def _is_whole(self, operation: mil.Operation, state: mil.Argument) -> None:
        for result in operation.outputs:
            self._whole[result] = self._views[result] = state

    def _changes(self, position: int, operation: mil.Operation, state: mil.Argument) -> None:
        views = [value for value, viewed in self._views.items() if viewed is state]
        self.stale[operation] = [
            value
            for value in views
            if isinstance(value, mil.Variable) and self._last_use.get(value, 0) > position
        ]
        for value in views:
            del self._views[value]
            self._whole.pop(value, None)

    def _updated_state(self, position: int, update: mil.Operation) -> mil.Argument | None:
        old = update.inputs["x"][0]
        state = self._whole.get(old)
        if state is None or not isinstance(old, mil.Variable) or self._last_use[old] > position:
            return None
        for index in range(position + 1, len(self._operations)):
            later = self._operations[index]
            if state in later.arguments():
                is_written = later.type == "write_state" and later.inputs["data"] == update.outputs
                return state if is_written else None
        return None

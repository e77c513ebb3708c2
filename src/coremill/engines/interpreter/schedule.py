"""A function as steps over numbered slots, and the loop that runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coremill.engines.base import Observer
from coremill.errors import CoremillError
from coremill.formats import mil
from coremill.formats.tensors import Array

# What numpy raises when an op's inputs do not suit it.
OP_FAILURES = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)


def op_failure(origin: str, operation: mil.Operation, error: Exception) -> CoremillError:
    """Return the error for an op that failed."""
    cause = "there is not enough memory for it" if isinstance(error, MemoryError) else str(error).strip(". ")
    return CoremillError(
        f"{origin} failed in op {operation.type} ({operation.name}): {cause}. "
        "Check the values of the inputs; if they are right, the model is damaged."
    )


class Instruction(NamedTuple):
    """One step of a schedule."""

    call: Callable[..., Any]
    fetch: Callable[[list[Any]], Sequence[Any]]  # the arguments, from the slots
    target: int | slice  # a slice takes a list of results
    dead: Sequence[int]  # slots that no later step reads
    operation: mil.Operation
    is_shown: bool  # false for a step that only prepares for its op


@dataclass(frozen=True)
class Schedule:
    """A planned function: its slots and its steps."""

    origin: str
    slots: list[Any]  # the inputs and the states come first; constants are in place
    steps: list[Instruction]
    observed_steps: list[Instruction]  # with one more for each op that was folded
    outputs: list[int]

    def run(self, arguments: Sequence[Array], observer: Observer | None) -> list[Array]:
        """Run the steps on the inputs and states, and return the outputs."""
        slots = [*arguments, *self.slots[len(arguments) :]]
        for call, fetch, target, dead, operation, is_shown in self.observed_steps if observer else self.steps:
            try:
                slots[target] = call(*fetch(slots))
            except OP_FAILURES as error:
                raise op_failure(self.origin, operation, error) from error
            if observer and is_shown:
                observer(operation, slots[target] if isinstance(target, slice) else [slots[target]])
            for slot in dead:
                slots[slot] = None
        return [slots[slot] for slot in self.outputs]

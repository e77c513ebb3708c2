"""Run one function on many samples, a weight at a time, so that only one weight is ever in memory."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import pairwise

from coremill.engines.base import Observer
from coremill.engines.select import portable_interpreter
from coremill.formats.mil import Argument, Constant, Function, Immediate, Operation, Variable
from coremill.formats.mil.views import layer_ended_by
from coremill.formats.tensors import Array
from coremill.utils.threads import in_parallel

Values = dict[str, Array]  # one sample's live values, by name


@dataclass(frozen=True)
class GraphSlice:
    """A run of ops. Unless it was cut elsewhere, that is a conv and the ops up to the next."""

    function: Function
    live: frozenset[str]  # what later slices read

    @property
    def conv(self) -> Operation | None:
        """The conv that starts the slice, if one does."""
        first = self.function.operations[0]
        return first if first.type == "conv" else None

    @property
    def weight(self) -> Argument | None:
        """That conv's weight."""
        return self.conv.inputs["weight"][0] if self.conv else None

    @property
    def input(self) -> str:
        """The name of that conv's input."""
        x = self.conv and self.conv.inputs["x"][0]
        assert isinstance(x, Variable)
        return x.name

    @property
    def residual(self) -> str | None:
        """The value that the conv's result is added to, if nothing else is done with it first."""
        conv, *rest = self.function.operations
        added = [*rest[0].arguments()] if rest and rest[0].type == "add" else []
        others = [v.name for v in self.function.inputs if v in added and v.type == conv.outputs[0].type]
        return others[0] if others and conv.outputs[0] in added else None

    @property
    def ends_layer(self) -> bool:
        """Whether a decoder layer's output is made in the slice."""
        return any(layer_ended_by(operation) is not None for operation in self.function.operations)

    def with_weight(self, values: Array) -> "GraphSlice":
        """Return the slice with `values` as its conv's weight."""
        conv, *rest = self.function.operations
        changed = replace(conv, inputs={**conv.inputs, "weight": (Immediate(values),)})
        return replace(self, function=replace(self.function, operations=[changed, *rest]))

    def advance(self, samples: Collection[Values], observer: Observer | None = None) -> None:
        """Run the slice on each sample in place, and drop the values that no later slice reads."""
        executable = portable_interpreter().prepare(self.function, kernels=False)

        def run(values: Values) -> None:
            if self.function.outputs or observer:
                inputs = {variable.name: values[variable.name] for variable in self.function.inputs}
                values |= executable.run(inputs, None, observer)
            for name in values.keys() - self.live:
                del values[name]

        list((map if observer or len(samples) == 1 else in_parallel)(run, samples))


def cut(
    function: Function,
    kept: Collection[Variable] = (),
    starts_at: Callable[[Operation], bool] = lambda operation: operation.type == "conv",
) -> list[GraphSlice]:
    """Split a function into slices, by default one for each conv. The values in `kept` outlive the last slice."""
    operations = function.operations
    starts = sorted({0, *(index for index, operation in enumerate(operations) if starts_at(operation))})
    pieces = []
    needed = set(kept)
    stop = len(operations)
    for start in reversed(starts):
        run = operations[start:stop]
        live = frozenset(variable.name for variable in needed)
        made = [variable for operation in run for variable in operation.outputs]
        read = dict.fromkeys(
            a for operation in run for a in operation.arguments() if not isinstance(a, Constant)
        )
        inputs = [variable for variable in read if variable not in made]
        outputs = [variable for variable in made if variable in needed]
        pieces.append(GraphSlice(Function("main", function.opset, inputs, [], run, outputs), live))
        needed = (needed - set(made)) | set(inputs)
        stop = start
    return pieces[::-1]


def cut_into_layers(function: Function, kept: Collection[Variable]) -> list[GraphSlice]:
    """Split a decoder into a slice for each layer, and one for what follows the last."""
    firsts = {after.name for end, after in pairwise(function.operations) if layer_ended_by(end) is not None}
    return cut(function, kept, lambda operation: operation.name in firsts)

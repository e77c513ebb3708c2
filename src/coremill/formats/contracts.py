"""Ports that other tools have fixed. A layout declares them, and a foreign package is checked against them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from coremill.errors import UnsupportedError
from coremill.formats import mil
from coremill.formats.manifest import FunctionEntry, Port, StateEntry, roles
from coremill.formats.manifest.schema import PortType
from coremill.formats.tensors import Shape


def index_inputs(tokens: int, context: int) -> tuple[Port, ...]:
    """Return the position, mask and write-index inputs of a function that updates its KV cache in a state."""
    return (
        Port("position_ids", "int32", (tokens,), roles.Positions()),
        Port("causal_mask", "fp16", (1, 1, tokens, context), roles.Mask("cache")),
        Port("current_pos", "int32", (1,), roles.WriteIndex()),
    )


def update_mask(tokens: int, context: int) -> Port:
    """Return the one-hot mask of the cache slots to write, which some stateful functions also take."""
    return Port("update_mask", "fp16", (1, 1, context, tokens), roles.WriteMask())


def hidden_states(tokens: int, hidden_size: int) -> Port:
    """Return the input for the residual stream."""
    return Port("hidden_states", "fp16", (1, tokens, hidden_size), roles.HIDDEN_STATE)


def inputs_embeds(hidden_size: int) -> Port:
    """Return the input for one token's input embedding."""
    return Port("inputs_embeds", "fp16", (1, 1, hidden_size), roles.Embeddings())


@dataclass(frozen=True)
class DeclaredFunction:
    """A function of another tool's package, with methods that check it against a contract or refuse it."""

    path: Path
    function: mil.Function

    def refusal(self, cause: str) -> UnsupportedError:
        """Return the error for a function that breaks its contract."""
        return UnsupportedError(
            f"Function {self.function.name!r} of {self.path} {cause}, so coremill cannot drive it. Check that the "
            "files belong together, or convert the source model with `convert()`."
        )

    def has_input(self, name: str) -> bool:
        """Return whether the function has an input of this name."""
        return any(port.name == name for port in self.function.inputs)

    def shape(self, name: str) -> Shape:
        """Return an input's shape, or its default shape if it is flexible."""
        port = next((port for port in self.function.inputs if port.name == name), None)
        if name in self.function.flexible:
            return self.function.flexible[name].default
        if port is None or not port.type.is_static or not port.type.shape:
            raise self.refusal(f"has no input {name!r} of a known shape")
        return port.type.static_shape

    def port(self, variable: mil.Variable, role: roles.Role, shape: Shape, *others: Shape) -> Port:
        """Return `variable` as a port with `role`, after checking that it accepts each of the shapes."""
        flexibility, type = self.function.flexible.get(variable.name), variable.type
        for each in (shape, *others):
            if not (flexibility.allows(each) if flexibility else not type.is_static or type.shape == each):
                raise self.refusal(
                    f"has {variable.name!r} as {flexibility or type}, where {list(each)} is needed"
                )
        if type.dtype.text not in get_args(PortType):
            raise self.refusal(f"has {variable.name!r} as {type}")
        return Port(variable.name, cast(PortType, type.dtype.text), shape, role, others)

    def require_inputs(self, needed: Sequence[str], known: Sequence[str] = ()) -> None:
        """Refuse a function that lacks a `needed` input, or has one that is neither needed nor `known`."""
        declared = [variable.name for variable in self.function.inputs]
        if unknown := [name for name in declared if name not in (*needed, *known)]:
            raise self.refusal(f"has the unknown input {unknown[0]!r}")
        if missing := [name for name in needed if name not in declared]:
            raise self.refusal(f"has no input {missing[0]!r}")

    def inputs(self, needed: Sequence[Port], optional: Sequence[Port] = ()) -> tuple[Port, ...]:
        """Match the inputs to these ports, and return them in the function's own order and types."""
        self.require_inputs([port.name for port in needed], [port.name for port in optional])
        known = {port.name: (port.role, port.shape) for port in (*needed, *optional)}
        return tuple(self.port(variable, *known[variable.name]) for variable in self.function.inputs)

    def logits(self) -> list[Port]:
        """Return the outputs, which must be the logits: whole, or in pieces from `logits1` on."""
        outputs = {variable.name: variable for variable in self.function.outputs}
        names = [f"logits{number}" for number in range(1, len(outputs) + 1)]
        if len(outputs) == 1 and re.fullmatch(r"(output_)?logits", only := next(iter(outputs))):
            names = [only]
        if unknown := [name for name in outputs if name not in names or not outputs[name].type.is_static]:
            raise self.refusal(f"has the output {unknown[0]!r}, which is no piece of the logits")
        pieces, first = [], 0
        for name in names:
            shape = outputs[name].type.static_shape
            pieces.append(self.port(outputs[name], roles.Logits(first), shape))
            first += math.prod(shape)
        return pieces

    def only_output(self, name: str) -> mil.Variable:
        """Return the function's only output, which must have this name."""
        names = [variable.name for variable in self.function.outputs]
        if names != [name]:
            raise self.refusal(f"has the outputs {', '.join(names)}, where only {name!r} is known")
        return self.function.outputs[0]

    def entry(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> FunctionEntry:
        """Return the function's entry in a manifest."""
        states = sorted((state.name, state.type.static_shape) for state in self.function.states)
        return FunctionEntry(
            self.function.name, tuple(inputs), tuple(outputs), tuple(StateEntry(*s) for s in states)
        )

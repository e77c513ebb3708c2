"""Declare a function's ports. One call makes the graph's input and its manifest entry, so they agree."""

from collections.abc import Iterable
from typing import cast

from msgspec.structs import replace

from coremill.builder.graph import Graph, Tensor
from coremill.builder.graph.state import StateVariable
from coremill.errors import UnsupportedError
from coremill.formats.manifest import FunctionEntry, Port, StateEntry, roles
from coremill.formats.manifest.schema import PortType
from coremill.formats.mil import DataType, Function
from coremill.formats.tensors import Shape
from coremill.formats.tensors.casting import FP16_MAX


class Ports:
    """The inputs, outputs and states of one function. Asking again for a role gives the same tensor.

    So a layout with a fixed contract declares its ports first, in its own names, order and types,
    and seals them; layers and caches then find them by role.
    """

    def __init__(self, graph: Graph, tokens: int) -> None:
        self.graph = graph
        self.tokens = tokens
        self.inputs: dict[roles.Role, Port] = {}
        self.outputs: dict[roles.Role, Port] = {}
        self._values: dict[roles.Role, Tensor] = {}
        self._states: list[StateEntry] = []
        self._sealed_by: str | None = None

    def declare(self, inputs: Iterable[Port]) -> list[Tensor]:
        """Declare these inputs in order, and return their values."""
        return [self.input(port.name, port.role, port.shape, DataType(port.type)) for port in inputs]

    def seal(self, layout: str) -> None:
        """Refuse any further input, as the contract of `layout` has no port for it."""
        self._sealed_by = layout

    def input(self, name: str, role: roles.Role, shape: Shape, dtype: DataType | None = None) -> Tensor:
        """Declare or find the input for `role`. Return it in `shape`, with floats cast to the graph's type."""
        if role not in self.inputs:
            if self._sealed_by:
                raise UnsupportedError(
                    f"The {self._sealed_by} layout has no port for {roles.describe(role)}, which this model "
                    'needs. Use `layout="native"`.'
                )
            value = self.graph.input(name, shape, dtype or self.graph.dtype)
            self.inputs[role] = Port(name, cast(PortType, value.dtype.text), shape, role)
            self._values[role] = value.cast(self.graph.dtype) if value.dtype.is_float else value
        return self._values[role].reshape(*shape)

    def output(self, name: str, role: roles.Role, value: Tensor, dtype: DataType | None = None) -> None:
        """Declare `value` as the output for `role`, cast to `dtype` if that is given."""
        peaks = self.graph.store.scales.peaks
        peak = max((peaks.get(scale_key, 0) for scale_key in value.scale_keys), default=0)
        if isinstance(role, roles.Link) and peak > FP16_MAX:
            raise UnsupportedError(
                f"{value.scale_keys[0].capitalize()} reaches {peak:.3g}, past fp16's {FP16_MAX:.0f}, and this layout's "
                f'port {name} must carry it unscaled. Use `chunks=1`, or `layout="native"`.'
            )
        value = value.unscaled().cast(dtype or value.dtype)
        self.graph.output(name, value)
        self.outputs[role] = Port(name, cast(PortType, value.dtype.text), value.shape, role)

    def also_take(self, tokens: int, axis: int) -> None:
        """Enumerate a second token count, for a finished function whose every value has its tokens on `axis`."""
        self.graph.enumerate_axis(axis, (self.tokens, tokens))
        for ports in (self.inputs, self.outputs):
            for role, port in ports.items():
                shape = (*port.shape[:axis], tokens, *port.shape[axis + 1 :])
                ports[role] = replace(port, other_shapes=(shape,))

    def state(self, name: str, shape: Shape) -> StateVariable:
        """Declare a state."""
        self._states.append(StateEntry(name, shape))
        return StateVariable(self.graph.state(name, shape))

    def finish(self) -> tuple[Function, FunctionEntry]:
        """Return the function and its entry in the manifest."""
        inputs, outputs = tuple(self.inputs.values()), tuple(self.outputs.values())
        return self.graph.finish(), FunctionEntry(self.graph.name, inputs, outputs, tuple(self._states))

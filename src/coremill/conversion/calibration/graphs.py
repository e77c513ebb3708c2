"""A whole decoder or encoder as one fp32 function, with sample inputs for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coremill.builder.graph import WeightStore
from coremill.builder.graph.scales import RecordedScales, Scales
from coremill.builder.layers.context import Table
from coremill.builder.layers.network import Component, Network, VocabularyHead
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.caches import NoCache
from coremill.builder.layouts.contexts import ProjectingContext
from coremill.conversion.calibration.sweep import Values, cut
from coremill.formats.manifest import Port, Source, roles
from coremill.formats.mil import DataType, Function, Variable
from coremill.formats.tensors import Array, LazyTensor
from coremill.runtime.feeders import feed
from coremill.runtime.step import Step
from coremill.runtime.tables import Tables

_HEAD_ROWS = 16384  # enough to show the head's inputs and the size of its logits


@dataclass(frozen=True)
class CalibrationGraph:
    """An fp32 function, the weights and scale sites that were recorded in building it, and sample inputs."""

    function: Function
    result: Variable  # a component's first output, or the normed state that the head reads
    store: WeightStore
    scales: RecordedScales
    inputs: list[Values]

    def fresh_inputs(self) -> list[Values]:
        """Return a copy of each sample's inputs, for a sweep to update."""
        return [dict(values) for values in self.inputs]

    def results(self) -> list[Array]:
        """Run the function, and return each sample's result."""
        samples = self.fresh_inputs()
        for piece in cut(self.function, [self.result]):
            piece.advance(samples)
        return [values[self.result.name] for values in samples]


class SourceWeights:
    """The weights of a graph: the checkpoint's, unless a subclass has others."""

    def store(self, scales: Scales | None = None) -> WeightStore:
        """Return an empty fp32 store."""
        return WeightStore(DataType.FP32, scales=scales)

    def rows(self, table: Table) -> LazyTensor:
        """Return a table's rows, times its scale."""
        return table.rows.scaled(table.scale)


SOURCE = SourceWeights()


def _new_bundle(
    network: Network, context: int, weights: SourceWeights
) -> tuple[BundleBuilder, RecordedScales]:
    scales = RecordedScales()
    return BundleBuilder(network, Source("", ""), context, weights.store(scales)), scales


def decoder_graph(
    network: Network, steps: Sequence[Step], weights: SourceWeights = SOURCE
) -> CalibrationGraph:
    """Build the decoder with no KV cache. All `steps` have the same width, and start at position 0."""
    tokens = steps[0].width
    bundle, scales = _new_bundle(network, tokens, weights)
    decoder, ports = bundle.decoder, bundle.function("main", tokens)
    ctx = ProjectingContext(bundle, ports, NoCache())
    hidden = decoder.run(ctx.embeddings(), ctx, decoder.layers)
    with ports.graph.scope("head"):
        normed = decoder.norm(hidden)
        ports.graph.output("result", normed)
        if network.heads and isinstance(head := network.heads[0], VocabularyHead):
            ports.graph.output("logits", head(normed, 0, min(_HEAD_ROWS, head.rows)))
    function, entry = ports.finish()
    tables = Tables({name: weights.rows(t) for file in bundle.tables.values() for name, t in file.items()})

    def value(port: Port, step: Step) -> Array:
        if isinstance(port.role, roles.Memory):
            return np.zeros(port.shape, np.float32)
        return feed(port, step, tables).reshape(port.shape).astype(np.float32)

    inputs = [{port.name: value(port, step) for port in entry.inputs} for step in steps]
    result = next(variable for variable in function.outputs if variable.name == "result")
    return CalibrationGraph(function, result, bundle.store, scales, inputs)


def component_graph(
    network: Network,
    component: Component,
    given: Sequence[Mapping[str, Array]],
    weights: SourceWeights = SOURCE,
) -> CalibrationGraph:
    """Build a component, such as an encoder, with the inputs of each call in `given`. An empty one is zeros."""
    bundle, scales = _new_bundle(network, 1, weights)
    graph = bundle.function("main", 1).graph
    with graph.scope(component.name):
        for key, value in component(lambda name, shape: graph.input(name, shape, DataType.FP32)).items():
            graph.output(f"result_{key}", value)
    function = graph.finish()
    shapes = {variable.name: variable.type.static_shape for variable in function.inputs}
    inputs = [
        {name: values[name].reshape(shape) if values else np.zeros(shape) for name, shape in shapes.items()}
        for values in given
    ]
    return CalibrationGraph(function, function.outputs[0], bundle.store, scales, inputs)

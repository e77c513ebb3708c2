"""Split the layers into packages that a phone can load."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import KVSpec
from coremill.builder.layers.decoder import residual_key
from coremill.builder.layers.linear import to_channels, to_rows
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.caches import NoCache
from coremill.builder.layouts.contexts import PortContext
from coremill.builder.layouts.ports import Ports
from coremill.errors import CoremillError
from coremill.formats.manifest import roles

MAX_PACKAGE_BYTES = 950_000_000  # G8: past 1 GB an iPhone falls back to the GPU or kills the app
MAX_CHUNK_LAYERS = 16  # G9: larger graphs have broken the iPhone's compiler


def layer_sizes(bundle: BundleBuilder) -> list[int]:
    """Return the bytes that each layer stores, found by building it alone."""
    scratch = BundleBuilder(bundle.network, bundle.source, bundle.context, bundle.store, forms=bundle.forms)
    sizes = []
    for block in bundle.decoder.blocks:
        ports = scratch.function("main", tokens=1)
        ctx = PortContext(scratch, ports, NoCache())
        ports.graph.output("output", block(ctx.embeddings(), ctx))
        sizes.append(sum(constant.type.byte_count for constant in set(ports.graph.finish().constants())))
    return sizes


def even_ranges(total: int, count: int) -> list[range]:
    """Split `range(total)` into `count` even runs. The first ones take what is left over."""
    bounds = np.cumsum([0, *(total // count + (index < total % count) for index in range(count))])
    return [range(start, stop) for start, stop in pairwise(bounds.tolist())]


def fill_packages(sizes: Sequence[int], most_items: int) -> list[range]:
    """Split items into the fewest runs within the limits, as even in count as their sizes allow."""

    def fill(most: int) -> list[range]:
        runs, start = [], 0
        for item in range(1, len(sizes)):
            if item - start == most or sum(sizes[start : item + 1]) > MAX_PACKAGE_BYTES:
                runs.append(range(start, item))
                start = item
        return [*runs, range(start, len(sizes))]

    return min((fill(most) for most in range(1, most_items + 1)), key=len)


def choose_chunks(bundle: BundleBuilder, count: int | None, cut: int | None = None) -> list[range]:
    """Return the layers of each package: `count` even runs, or by default as few as a phone can load.

    By default, a package also starts at the layer `cut`.
    """
    layers = len(bundle.decoder.blocks)
    if count is None:
        sizes = layer_sizes(bundle)
        return [
            range(start + run.start, start + run.stop)
            for start, stop in pairwise(sorted({0, cut or layers, layers}))
            for run in fill_packages(sizes[start:stop], MAX_CHUNK_LAYERS)
        ]
    if count > layers:
        raise CoremillError(
            f"`chunks` is {count}, but the model has only {layers} layers. Use {layers} or fewer."
        )
    return even_ranges(layers, count)


def wanted_after(bundle: BundleBuilder, layers: range) -> list[KVSpec]:
    """Return the KV caches that the layers after `layers` attend over."""
    decoder = bundle.decoder
    return decoder.needs(KVSpec, range(layers.stop, len(decoder.blocks)))


class HiddenLink:
    """Passes the hidden state between packages, at its true value."""

    def receive(self, ports: Ports, hidden_size: int, layer: int) -> Tensor:
        """Declare the input for the hidden state that enters `layer`."""
        return to_channels(self._input(ports, hidden_size))

    def send(self, ports: Ports, x: Tensor) -> None:
        """Output the hidden state for the next package."""
        ports.output("next_hidden", roles.HIDDEN_STATE, to_rows(x))

    def _input(self, ports: Ports, hidden_size: int) -> Tensor:
        return ports.input("hidden", roles.HIDDEN_STATE, (1, ports.tokens, hidden_size))

    def run(self, ctx: PortContext, layers: range) -> Tensor:
        """Build one chunk's layers, on the input embeddings or on the chunk before."""
        decoder = ctx.bundle.decoder
        x = self.receive(ctx.ports, decoder.hidden_size, layers.start) if layers.start else ctx.embeddings()
        return decoder.run(x, ctx, layers)


class ScaledHiddenLink(HiddenLink):
    """Passes the hidden state at its fitted scale, since its true value may not fit fp16."""

    def receive(self, ports: Ports, hidden_size: int, layer: int) -> Tensor:
        """Declare the input, at the scale of the residual stream that enters `layer`."""
        return to_channels(self._input(ports, hidden_size).stored_at(residual_key(layer)))

    def send(self, ports: Ports, x: Tensor) -> None:
        """Output the hidden state as it is stored."""
        super().send(ports, x.as_stored())


def core_package(number: int, count: int) -> str:
    """Return the file name of package `number` of `count`."""
    return "core.mlpackage" if count == 1 else f"core_{number}.mlpackage"


def build_pass(
    ctx: PortContext, layers: range, link: HiddenLink, result: str, head: Callable[[Tensor], Tensor]
) -> Ports:
    """Build one chunk. The last applies the final norm and `head`, and outputs that as the port `result`."""
    decoder, ports = ctx.bundle.decoder, ctx.ports
    x = link.run(ctx, layers)
    if layers.stop < len(decoder.blocks):
        link.send(ports, x)
        return ports
    with ports.graph.scope("head"):
        value = head(decoder.norm(x))
    ports.output(result, roles.Result(result), value)
    return ports

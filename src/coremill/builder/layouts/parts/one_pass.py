"""All the tokens in one call, with no cache, and then a head that gives a result."""

from collections.abc import Callable

from coremill.builder.graph import Tensor
from coremill.builder.layouts.parts.chunks import HiddenLink
from coremill.builder.layouts.parts.contexts import PortContext
from coremill.builder.layouts.parts.ports import Ports
from coremill.formats.manifest import roles


def core_package(number: int, count: int) -> str:
    return "core.mlpackage" if count == 1 else f"core_{number}.mlpackage"


def build_pass(
    ctx: PortContext, layers: range, link: HiddenLink, result: str, head: Callable[[Tensor], Tensor]
) -> Ports:
    """One chunk. The last gives the normed state to `head`, and what comes of it is the port `result`."""
    decoder, ports = ctx.bundle.decoder, ctx.ports
    x = link.run(ctx, layers)
    if layers.stop < len(decoder.blocks):
        link.send(ports, x)
        return ports
    with ports.graph.scope("head"):
        value = head(decoder.norm(x))
    ports.output(result, roles.Result(result), value)
    return ports

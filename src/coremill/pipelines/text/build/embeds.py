"""The `embeds` layout, as Mega-ASR's decoder has it: one stateful package from an input embedding to split logits."""

from coremill.builder.graph import Tensor
from coremill.builder.layers.linear import to_rows
from coremill.builder.layers.network import VocabularyHead
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.caches import whole_model_cache
from coremill.builder.layouts.chunks import even_ranges
from coremill.builder.layouts.components import add_components
from coremill.builder.layouts.contexts import IndexedContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.errors import UnsupportedError
from coremill.formats.contracts import index_inputs, inputs_embeds, update_mask
from coremill.formats.manifest import Plan, roles
from coremill.formats.mil import DataType

DECODER_PACKAGE = "decoder.mlpackage"
_PIECES = 16


def output_numbered_logits(ports: Ports, head: VocabularyHead, x: Tensor, count: int) -> None:
    """Output the logits of the normed `x` in `count` fp16 pieces. The first ones take the leftover rows."""
    if head.rows < count:
        raise UnsupportedError(
            f'A head of {head.rows} rows cannot make {count} pieces. Use `layout="native"`.'
        )
    forms = x.graph.forms
    x = forms.before_conv(x)
    for number, piece in enumerate(even_ranges(head.rows, count), 1):
        logits = to_rows(forms.after_conv(head(x, piece.start, piece.stop)))
        ports.output(f"logits{number}", roles.Logits(piece.start), logits, DataType.FP16)


class _SlotContext(IndexedContext):
    def positions(self) -> Tensor:
        """Return the cache slot, which in this layout is also the RoPE position."""
        return self.slot()


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add the decoder as one package with a decode plan, and any encoders beside it."""
    decoder = bundle.decoder
    context = bundle.context
    ports = bundle.function("main", tokens=1)
    ports.declare([inputs_embeds(decoder.hidden_size), *index_inputs(1, context)])
    ports.declare([update_mask(1, context)])  # never read
    ports.seal("embeds")
    ctx = _SlotContext(bundle, ports, whole_model_cache(bundle, ports, "embeds"))
    x = decoder.run(ctx.embeddings(), ctx, decoder.layers)
    with ports.graph.scope("head"):
        output_numbered_logits(ports, bundle.head, decoder.norm(x), _PIECES)
    bundle.plans["decode"] = Plan(1, tuple(bundle.add_package(DECODER_PACKAGE, ports)))
    add_components(bundle, options)


LAYOUT = Layout(lay_out, defaults=ConvertOptions(context=512, precision="fp32"), forces=("G3", "G9", "S2"))

"""The head in a set number of pieces, named `logits1` and on."""

from coremill.builder.graph import Tensor
from coremill.builder.layers.heads import VocabularyHead
from coremill.builder.layers.linear import to_rows
from coremill.builder.layouts.chunks import even_ranges
from coremill.builder.layouts.ports import Ports
from coremill.errors import UnsupportedError
from coremill.formats.manifest import roles
from coremill.formats.mil import DataType


def output_numbered_logits(ports: Ports, head: VocabularyHead, x: Tensor, count: int) -> None:
    """`x` has had its final norm. The pieces are fp16, and the first ones take the rows left over."""
    if head.rows < count:
        raise UnsupportedError(
            f'A head of {head.rows} rows cannot make {count} pieces. Use `layout="native"`.'
        )
    forms = x.graph.forms
    x = forms.before_conv(x)
    for number, piece in enumerate(even_ranges(head.rows, count), 1):
        logits = to_rows(forms.after_conv(head(x, piece.start, piece.stop)))
        ports.output(f"logits{number}", roles.Logits(piece.start), logits, DataType.FP16)

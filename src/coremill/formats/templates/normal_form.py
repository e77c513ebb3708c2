"""Parse a chat template with Jinja2, rewrite its tree, and write it again."""

import jinja2

from coremill.formats.templates.expressions import ExpressionRewriter
from coremill.formats.templates.loops import LoopRewriter
from coremill.formats.templates.names import Names, rename_reserved
from coremill.formats.templates.parsing import SYNTAX
from coremill.formats.templates.writing import UnwritableError, write


def normalised(source: str) -> str | None:
    """Return plain Jinja that renders as `source` does, and that avoids what swift-jinja reads differently.

    Whitespace control, comments, escapes and reserved names are resolved. Normalising the result changes nothing.
    Returns None if Jinja2 cannot parse the template, or if it has a statement that swift-jinja lacks.
    """
    try:
        tree = jinja2.Environment(**SYNTAX).parse(source)
        names = Names(tree)
        rename_reserved(tree, names)
        for rewriter in (LoopRewriter(names), ExpressionRewriter(names)):
            rewriter.visit(tree)
        text = write(tree.body)
        text.encode()  # an escape can spell half a surrogate pair
    except (jinja2.TemplateSyntaxError, UnwritableError, RecursionError, UnicodeError):
        return None
    return text

"""The settings with which transformers parses a chat template."""

from typing import Any

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser


class _GenerationBlock(Extension):
    """`{% generation %}` marks the text that training scores. Here only its body matters."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


SYNTAX: dict[str, Any] = {
    "trim_blocks": True,
    "lstrip_blocks": True,
    "extensions": [_GenerationBlock, "jinja2.ext.loopcontrols"],
}

"""Parse a model's HTML, however broken, and write it again in the form that Surya's client gives."""

from dataclasses import dataclass, field
from html import escape
from html.parser import HTMLParser

_VOID = frozenset(
    ["area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"]
)
_DEEPEST = 64  # a loop can open thousands of tags


@dataclass
class Element:
    """An HTML element. A child that is a string is text, with its entities decoded."""

    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Element | str"] = field(default_factory=list)

    @property
    def elements(self) -> list["Element"]:
        """The children that are not text."""
        return [child for child in self.children if isinstance(child, Element)]

    @property
    def text(self) -> str:
        """All the text inside it, with a newline for each `br`."""
        inner = "".join(child if isinstance(child, str) else child.text for child in self.children)
        return "\n" if self.tag == "br" else inner

    @property
    def html(self) -> str:
        """The element with its tags closed and its attributes sorted, less those that give a box or a label."""
        kept = sorted(item for item in self.attributes.items() if item[0] not in ("data-bbox", "data-label"))
        opening = self.tag + "".join(f" {name}={_quoted(value)}" for name, value in kept)
        inner = "".join(escape(each, False) if isinstance(each, str) else each.html for each in self.children)
        return f"<{opening}/>" if self.tag in _VOID else f"<{opening}>{inner}</{self.tag}>"


def _quoted(value: str) -> str:
    value = escape(value, quote=False)
    return f"'{value}'" if '"' in value and "'" not in value else '"' + value.replace('"', "&quot;") + '"'


class _TreeBuilder(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.open = [Element("")]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        element = Element(tag, {name: value or "" for name, value in attrs})
        self.open[-1].children.append(element)
        if tag not in _VOID and len(self.open) <= _DEEPEST:
            self.open.append(element)

    def handle_endtag(self, tag: str) -> None:
        for depth in reversed(range(1, len(self.open))):
            if self.open[depth].tag == tag:
                del self.open[depth:]
                return

    def handle_data(self, data: str) -> None:
        children = self.open[-1].children
        if children and isinstance(children[-1], str):
            data = str(children.pop()) + data
        if not data.strip(" \t\n\f\r") and all(each.tag != "pre" for each in self.open):
            data = "\n" if "\n" in data else " "
        children.append(data)

    def parse_html_declaration(self, start: int) -> int:
        # Some releases of Python raise an error at a "<![" that starts no section that they know.
        return self.parse_bogus_comment(start)


def parse_html(text: str) -> Element:
    """Return an element with no tag that holds all of `text`. An end tag closes whatever was opened inside it."""
    builder = _TreeBuilder()
    builder.feed(text)
    builder.close()
    return builder.open[0]

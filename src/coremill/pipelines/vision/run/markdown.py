"""Turn Surya's HTML into GitHub's Markdown, with formulas between dollar signs."""

import re
from itertools import groupby

from coremill.pipelines.vision.run.markup import Element

_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_BLOCKS = (*_HEADINGS, "p", "div", "pre", "ul", "ol", "li", "table", "hr")
_MARKS = {"b": "**", "strong": "**", "i": "*", "em": "*", "del": "~~"}
_KEPT = ("sup", "sub", "u")  # Markdown has no mark for these


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<$~]|&(?=#?\w+;)", r"\\\g<0>", re.sub(r"[ \t\r\n]+", " ", text))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _marked(tag: str, inner: str) -> str:
    """Put emphasis around text. Markdown's marks can fail beside punctuation, so there the tag stays."""
    if not (core := inner.strip(" \n").rstrip(".,:;!?" if tag in _MARKS else "")):
        return inner
    is_safe = tag in _MARKS and core[0].isalnum() and core[-1].isalnum()
    return inner.replace(core, _MARKS[tag] + core + _MARKS[tag] if is_safe else f"<{tag}>{core}</{tag}>", 1)


def _inline(node: Element | str) -> str:
    """Return running text, with a newline for each line break."""
    if isinstance(node, str):
        return _escaped(node)
    if node.tag in ("math", "code", "chem"):
        text = " ".join(node.text.split())
        if node.tag == "math" or not text:
            return text and f"${text}$"
        fence, gap = _fence(text, 1), " " * ("`" in text)
        return fence + gap + text + gap + fence
    if node.tag == "input":
        is_box = node.attributes.get("type") in ("checkbox", "radio")
        box = "☒ " if "checked" in node.attributes else "☐ "
        return box if is_box else _escaped(node.attributes.get("value", ""))
    inner = _joined(node.children)
    if node.tag == "a" and (target := node.attributes.get("href")):
        return f"[{inner}](<{re.sub(r'[<>]', '', ' '.join(target.split()))}>)"
    if node.tag in _MARKS or node.tag in _KEPT:
        return _marked(node.tag, inner)
    return f"\n{inner}\n" if node.tag in (*_BLOCKS, "br") else inner


def _joined(nodes: list[Element | str]) -> str:
    text = ""
    for piece in filter(None, map(_inline, nodes)):
        text += "<!---->" * (piece[0] in "*~`$" and text.endswith(piece[0])) + piece  # or two marks merge
    return text


def _lines(nodes: list[Element | str]) -> list[str]:
    lines = re.sub(" +", " ", _joined(nodes)).split("\n")
    return list(filter(None, (line.strip(" ") for line in lines)))


def _paragraph(nodes: list[Element | str]) -> str:
    # At the start of a line, these would begin a heading, a quote, a list or a table.
    lines = (re.sub(r"^([0-9]+(?=[.)]( |$))|(?=[-+#>=|]))", r"\1\\", line) for line in _lines(nodes))
    return "  \n".join(lines)


def _list(element: Element) -> str:
    items: list[str] = []
    for child in element.children:
        if not (text := to_markdown(Element("", children=[child]))):
            continue
        mark = f"{len(items) + 1}. " if element.tag == "ol" else "- "
        # Surya copies an item's own bullet or number into its text.
        if own := re.match(r"(?:([0-9]{1,9})\\([.)])|[•◦▪]|\\[-*]) ", text):
            mark, text = f"{own[1]}{own[2]} " if own[1] else "- ", text[own.end() :]
        items.append(mark + re.sub(r"\n(?=.)", "\n" + " " * len(mark), text))
    return "\n".join(items)


def _table(element: Element) -> str:
    """Return a pipe table. One that this cannot express, such as one with merged cells, stays HTML."""
    html = re.sub(r"\n(?=\s*\n)", "&#10;", element.html)  # a blank line would end it
    captions = [part for part in element.elements if part.tag == "caption"]
    parts = [part for part in element.elements if part.tag != "caption"]
    rows = [row for part in parts for row in ([part] if part.tag == "tr" else part.elements)]
    cells = [[" <br> ".join(_lines(c.children)).replace("|", "\\|") for c in row.elements] for row in rows]
    held = "".join(each.text for each in (*captions, *(cell for row in rows for cell in row.elements)))
    is_whole = "".join(held.split()) == "".join(element.text.split())
    if not (is_whole and any(cells)) or re.search(r'span="(?!1")|.<table|<td[^>]*>[^<]*<t[dr]', html):
        return html
    width = max(map(len, cells))
    lines = ["| " + " | ".join(row + [""] * (width - len(row))) + " |" for row in cells]
    table = "\n".join([lines[0], "|" + " --- |" * width, *lines[1:]])
    return "\n\n".join([*(_paragraph(caption.children) for caption in captions), table])


def _is_block(node: Element | str) -> bool:
    return isinstance(node, Element) and (node.tag in _BLOCKS or node.attributes.get("display") == "block")


def _block(element: Element) -> str:
    if element.tag in _HEADINGS:
        title = " ".join(_lines(element.children)).replace("#", "\\#")
        return title and f"{'#' * int(element.tag[1])} {title}"
    if element.tag in ("pre", "math"):
        text = element.text.strip("\n")
        fence = _fence(text, 3) if element.tag == "pre" else "$$"
        return f"{fence}\n{text}\n{fence}"
    if element.tag in ("ul", "ol"):
        return _list(element)
    if element.tag == "table":
        return _table(element)
    return "---" if element.tag == "hr" else to_markdown(element)


def to_markdown(element: Element) -> str:
    """Return the Markdown of what is inside an element."""
    parts: list[str] = []
    for is_block, nodes in groupby(element.children, _is_block):
        run = list(nodes)
        parts += (
            [_block(each) for each in run if isinstance(each, Element)] if is_block else [_paragraph(run)]
        )
    return "\n\n".join(filter(None, parts))

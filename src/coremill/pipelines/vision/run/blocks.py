"""Parse Surya's replies into blocks and tables, in the picture's pixels."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from coremill.pipelines.vision.recipe import BlockRules
from coremill.pipelines.vision.run.markdown import to_markdown
from coremill.pipelines.vision.run.markup import Element, parse_html

Box = tuple[float, float, float, float]  # left, top, right, bottom

_SCALE = 1000  # of a box in a reply


@dataclass(frozen=True)
class PageBlock:
    """One region of a page, with the fields that Surya's client gives it.

    Attributes:
        label: Its kind, such as "Text", "SectionHeader", "Table" or "Picture".
        raw_label: The model's own word for that.
        bbox: Its left, top, right and bottom, in pixels.
        polygon: The same as four corners, from the top left.
        reading_order: Its place on the page, from 0. A block that was dropped as blank can leave a gap.
        confidence: The mean probability of the tokens of the reply that it came from.
        html: Its content. It is the model's, so sanitise it before a browser shows it.
        markdown: The same as Markdown.
        skipped: Whether it is of a kind that is not read, such as a picture.
        error: Whether the reply for this block alone still looped at the last attempt.
        count: For the task "layout", the model's estimate of the tokens in its content.
    """

    label: str
    raw_label: str
    bbox: Box
    polygon: tuple[tuple[float, float], ...]
    reading_order: int
    confidence: float
    html: str = ""
    markdown: str = ""
    skipped: bool = False
    error: bool = False
    count: int = 0

    def moved(self, right: int, down: int) -> "PageBlock":
        """Return the block at an offset."""
        polygon = tuple((x + right, y + down) for x, y in self.polygon)
        return replace(self, polygon=polygon, bbox=(*polygon[0], *polygon[2]))


@dataclass(frozen=True)
class TableCell:
    """Where a table's row crosses a column. Both are counted from 0."""

    row_id: int
    col_id: int
    bbox: Box


@dataclass(frozen=True)
class TableGrid:
    """The boxes of a table's rows and columns, and its cells, row by row."""

    rows: tuple[Box, ...]
    cols: tuple[Box, ...]
    cells: tuple[TableCell, ...]


def overlap(first: Box, second: Box) -> Box | None:
    """Return the area that two boxes share, or None."""
    left, top = map(max, first[:2], second[:2])
    right, bottom = map(min, first[2:], second[2:])
    return (left, top, right, bottom) if left < right and top < bottom else None


def without_fence(text: str) -> str:
    """Return a reply without the code fence and the white space around it."""
    text = text.strip()
    return re.sub(r"\A```[a-zA-Z]*\n|\n```\Z", "", text).strip() if text.startswith("```") else text


def _box(given: Any, size: tuple[int, int]) -> Box | None:
    """Scale a reply's four numbers to pixels. Returns None for anything else."""
    try:
        numbers = given.replace(",", " ").split() if isinstance(given, str) else given
        x0, y0, x1, y1 = (float(value) / _SCALE * size[index % 2] for index, value in enumerate(numbers))
    except (TypeError, ValueError, OverflowError):
        return None
    return (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)) if math.isfinite(x0 + y0 + x1 + y1) else None


def _block(label: str, box: Box, order: int, confidence: float, rules: BlockRules) -> PageBlock:
    left, top, right, bottom = box
    polygon = (left, top), (right, top), (right, bottom), (left, bottom)
    name = rules.labels.get(label, label)
    return PageBlock(name, label, box, polygon, order, confidence, skipped=name in rules.skipped_labels)


def page_blocks(
    page: Element, size: tuple[int, int], confidence: float, rules: BlockRules
) -> list[PageBlock]:
    """Return a block for each outermost `div` that has a label and a box."""
    blocks: list[PageBlock] = []
    for div in page.elements:
        label, box = div.attributes.get("data-label"), _box(div.attributes.get("data-bbox"), size)
        if div.tag == "div" and label and box:
            block = _block(label, box, len(blocks), confidence, rules)
            # As in Surya's client, text that is in no inner tag has its entities decoded.
            html = "".join(each if isinstance(each, str) else each.html for each in div.children).strip()
            blocks.append(block if block.skipped else replace(block, html=html, markdown=to_markdown(div)))
    return blocks


def with_content(block: PageBlock, reply: str) -> PageBlock:
    """Return a block of the layout with the reply that read it."""
    html = without_fence(reply)
    return replace(block, html=html, markdown=to_markdown(parse_html(html)))


def page_html(blocks: list[PageBlock], size: tuple[int, int]) -> str:
    """Write blocks in the form of a reply for a whole page."""

    def div(block: PageBlock) -> str:
        box = " ".join(f"{value * _SCALE / size[index % 2]:.0f}" for index, value in enumerate(block.bbox))
        return f'<div data-bbox="{box}" data-label="{block.raw_label}">{block.html}</div>'

    return "".join(map(div, blocks))


def _entries(reply: str, size: tuple[int, int]) -> list[tuple[dict[str, Any], Box]] | None:
    """Return the objects with a box in a reply's JSON list, or None if it has no such list."""
    try:
        listed = json.loads(reply[reply.index("[") : reply.rindex("]") + 1])
    except (ValueError, RecursionError):
        return None
    return [
        (each, box) for each in listed if isinstance(each, dict) and (box := _box(each.get("bbox"), size))
    ]


def layout_blocks(
    reply: str, size: tuple[int, int], confidence: float, rules: BlockRules
) -> list[PageBlock] | None:
    """Return the blocks of a layout, with no content, or None if the reply is not one."""
    if (entries := _entries(reply, size)) is None:
        return None
    blocks = []
    for order, (entry, box) in enumerate(entries):
        block, count = (
            _block(str(entry.get("label", "block")), box, order, confidence, rules),
            entry.get("count"),
        )
        blocks.append(replace(block, count=max(count, 0) if isinstance(count, int) else 0))
    return blocks


def table_grid(reply: str, size: tuple[int, int]) -> TableGrid | None:
    """Return a table's rows, columns and cells, or None if the reply is not a table."""
    if (entries := _entries(reply, size)) is None:
        return None
    rows, cols = (
        tuple(box for entry, box in entries if str(entry.get("label")).strip() == label)
        for label in ("Row", "Col")
    )
    cells = (
        TableCell(row_id, col_id, box)
        for row_id, row in enumerate(rows)
        for col_id, col in enumerate(cols)
        if (box := overlap(row, col))
    )
    return TableGrid(rows, cols, tuple(cells))

"""Read a page as Surya's client does: ask again after a loop, fall back to the layout, and drop blank blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from coremill.errors import warn
from coremill.media.images import Page
from coremill.pipelines.text.run.generation import Generation
from coremill.pipelines.vision.recipe import BlockRules, OcrPrompt, OcrPrompts
from coremill.pipelines.vision.run.blocks import (
    Box,
    PageBlock,
    TableGrid,
    layout_blocks,
    page_blocks,
    page_html,
    table_grid,
    with_content,
    without_fence,
)
from coremill.pipelines.vision.run.markdown import to_markdown
from coremill.pipelines.vision.run.markup import parse_html

_LONGEST_PERIOD = 250
_STUCK_TOKENS = 2048
_LOOSE_END = 50  # characters after a loop that do not hide it
_WHITE, _WHITE_SHARE, _FLAT_DEVIATION = 245, 0.99, 8
_MARGIN = 4  # pixels around a block
_SPARE_TOKENS = 100  # beyond a block's count


@dataclass(frozen=True)
class OcrPage(Generation):
    """The reply for one page, and what it holds. Only Surya gives blocks and tables.

    Attributes:
        image_bbox: The whole picture, as a box in pixels.
        markdown: The page as Markdown. For a model that writes plain text, it is `text`.
        blocks: For the tasks "page" and "layout", the page's regions in reading order.
        table: For the task "table", its rows, columns and cells.
        fell_back: Whether the page was read a block at a time, as no reply for the whole could be used.
        error: Whether no reply could be parsed, so that the page's content is missing.
    """

    image_bbox: Box = field(kw_only=True)
    markdown: str = ""
    blocks: tuple[PageBlock, ...] = ()
    table: TableGrid | None = None
    fell_back: bool = False
    error: bool = False

    @staticmethod
    def of(replies: Sequence[Generation], page: Page, **found: Any) -> "OcrPage":
        """Join the replies for a page's parts, and add what was `found` in them."""
        cut_short = next((reply for reply in replies if reply.stop_reason != "eos"), replies[0])
        values = {each.name: getattr(cut_short, each.name) for each in fields(Generation)}
        for name in ("prompt_tokens", "steps", "prompt_seconds", "decode_seconds"):
            values[name] = sum(getattr(reply, name) for reply in replies)
        values |= {"tokens": [id for reply in replies for id in reply.tokens], "logprobs": None}
        return OcrPage(**values | found, image_bbox=(0, 0, *page.picture.size))


@dataclass(frozen=True)
class Attempt:
    """One request to the model. If it `stops_when_stuck`, a reply that `is_stuck` is cancelled."""

    prompt: OcrPrompt
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    schema: dict[str, Any] | None = None
    stops_when_stuck: bool = False


def ends_in_loop(text: str) -> bool:
    """Whether a text ends in repeats of one run of characters. The shorter the run, the more repeats it takes."""
    lengths = range(1, min(len(text), _LONGEST_PERIOD) + 1)
    return any(text.endswith(text[-length:] * (5 + 12 // length)) for length in lengths)


def is_stuck(tokens: list[int]) -> bool:
    """Whether a reply has long been repeating itself. `ends_in_loop` would also stop one in a row of empty cells."""
    if len(tokens) < _STUCK_TOKENS or len(tokens) % 64:
        return False
    last = tokens[-_STUCK_TOKENS:]
    return any(last[period:] == last[:-period] for period in range(1, _LONGEST_PERIOD + 1))


def _is_blank(picture: Image.Image) -> bool:
    """Whether a picture is nearly all white, or of one colour."""
    channels = [np.asarray(band) for band in picture.split()]
    if not channels[0].size or (np.minimum.reduce(channels) >= _WHITE).mean() > _WHITE_SHARE:
        return True
    return bool(max(channel.std() for channel in channels) < _FLAT_DEVIATION)


def _crop(picture: Image.Image, box: Box, margin: int) -> Image.Image:
    """Return a box's part of the picture, or one pixel if it has none."""
    left, top = (max(0, int(value) - margin) for value in box[:2])
    right, bottom = (
        min(side, int(value) + margin) for side, value in zip(picture.size, box[2:], strict=True)
    )
    return picture.crop((left, top, right, bottom) if left < right and top < bottom else (0, 0, 1, 1))


def _confidence(reply: Generation) -> float:
    written = (reply.logprobs or [])[: -1 if reply.stop_reason == "eos" else None]
    return fmean(math.exp(each.logprob) for each in written) if written else 1.0


def _layout_schema(rules: BlockRules) -> dict[str, Any]:
    members = {
        "label": {"enum": list(rules.labels)},
        "bbox": {"type": "string", "pattern": "^[0-9]{1,4}( [0-9]{1,4}){3}$"},
        "count": {"type": "integer", "minimum": 0, "maximum": 10_000},
    }
    entry = {
        "type": "object",
        "properties": members,
        "required": list(members),
        "additionalProperties": False,
    }
    return {"type": "array", "items": entry, "maxItems": 200}


@dataclass(frozen=True)
class PageReader:
    """Carries out Surya's tasks. `ask` runs the model, and `max_tokens` replaces each task's own limit."""

    prompts: OcrPrompts
    rules: BlockRules
    ask: Callable[[Page, Attempt], Generation]
    max_tokens: int | None = None

    def read(self, page: Page, task: str) -> OcrPage:
        """Read a page for one of the four tasks."""
        if task == "page":
            return self._whole(page) or self._by_blocks(page)
        if task == "layout":
            return self._layout(page)
        reply = self._reply(page, task)
        if task == "block":
            return OcrPage.of([reply], page, markdown=to_markdown(parse_html(without_fence(reply.text))))
        table = table_grid(reply.text, page.picture.size)
        return OcrPage.of([reply], page, table=table, error=table is None)

    def _reply(self, page: Page, task: str, most: int | None = None) -> Generation:
        """Return the first reply that does not loop, or else the last."""
        own, rules = self.prompts.tasks[task], self.rules
        limit = min(filter(None, (self.max_tokens or own.max_tokens, most)), default=None)
        schema = _layout_schema(rules) if task == "layout" else None
        attempt = Attempt(OcrPrompt(own.instruction, limit), schema=schema, stops_when_stuck=True)
        reply = self.ask(page, attempt)
        for number, temperature in enumerate(rules.temperatures, 1):
            loops = ends_in_loop(reply.text) or ends_in_loop(reply.text[:-_LOOSE_END])
            if not (loops or reply.stop_reason == "cancelled"):
                break
            # Only a page has something to fall back to, so any other task's last reply runs to its end.
            stops = task == "page" or number < len(rules.temperatures)
            attempt = replace(
                attempt, temperature=temperature, top_p=rules.top_p, seed=number, stops_when_stuck=stops
            )
            reply = self.ask(page, attempt)
        return reply

    def _inked(self, blocks: list[PageBlock], page: Page, margin: int) -> list[PageBlock]:
        """Drop the text that the model made up for blank paper."""
        return [
            block
            for block in blocks
            if not (
                block.label in self.rules.text_labels and _is_blank(_crop(page.picture, block.bbox, margin))
            )
        ]

    def _whole(self, page: Page) -> OcrPage | None:
        reply = self._reply(page, "page")
        if (
            reply.stop_reason == "cancelled"
            or ends_in_loop(reply.text)
            or not (reply.text or _is_blank(page.picture))
        ):
            return None
        root = parse_html(without_fence(reply.text))
        found = page_blocks(root, page.picture.size, _confidence(reply), self.rules)
        blocks = self._inked(found, page, _MARGIN)
        markdown = joined_markdown(blocks) if found else to_markdown(root)
        return OcrPage.of([reply], page, blocks=tuple(blocks), markdown=markdown)

    def _layout(self, page: Page) -> OcrPage:
        reply = self._reply(page, "layout")
        found = layout_blocks(reply.text, page.picture.size, _confidence(reply), self.rules)
        blocks = (
            replace(block, reading_order=n) for n, block in enumerate(self._inked(found or [], page, 0))
        )
        return OcrPage.of([reply], page, blocks=tuple(blocks), error=found is None)

    def _by_blocks(self, page: Page) -> OcrPage:
        warn(f"{page.name} is read a block at a time, as the reply for the whole page looped or was empty.")
        layout = self._layout(page)
        replies: list[Generation] = [layout]
        blocks = []
        for block in layout.blocks:
            if block.skipped:
                blocks.append(replace(block, confidence=1.0))
                continue
            crop = Page(f"{page.name}, block {len(blocks) + 1}", _crop(page.picture, block.bbox, _MARGIN))
            replies.append(reply := self._reply(crop, "block", block.count + _SPARE_TOKENS))
            block = with_content(block, reply.text)
            blocks.append(replace(block, confidence=_confidence(reply), error=ends_in_loop(reply.text)))
        found = {"text": page_html(blocks, page.picture.size), "markdown": joined_markdown(blocks)}
        return OcrPage.of(replies, page, blocks=tuple(blocks), fell_back=True, error=layout.error, **found)


def joined_markdown(parts: Sequence[PageBlock | OcrPage]) -> str:
    """Join the Markdown of blocks or of pages, with a blank line between them."""
    return "\n\n".join(part.markdown for part in parts if part.markdown)

"""Surya's blocks, against what its own client made of the same replies. tools/record_surya_client.py recorded that."""

import json
import math
import random
import re
from dataclasses import asdict
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from coremill import Generation, Logprob
from coremill.media.images import Page
from coremill.pipelines.vision.patch_grid import first_size
from coremill.pipelines.vision.recipe import SURYA_OCR
from coremill.pipelines.vision.run.markdown import to_markdown
from coremill.pipelines.vision.run.markup import parse_html
from coremill.pipelines.vision.run.page_reader import PageReader, is_stuck
from coremill.pipelines.vision.run.strips import Strip, place_blocks

VECTORS = Path(__file__).parents[2] / "vectors"
CLIENT = json.loads((VECTORS / "surya_client.json").read_text("utf-8"))
CASES = {case["name"]: case for case in CLIENT["cases"]}
MARKDOWN = json.loads((VECTORS / "markdown.json").read_text("utf-8"))

pytestmark = pytest.mark.filterwarnings("ignore:.*a block at a time")


def scripted(case, **changes):
    """Reads a case's page. Returns the result as JSON has it, and each picture with the attempt at it."""
    case, asked = case | changes, []
    picture = Image.new("RGB", case["size"], "white")
    for *box, level in case["ink"]:
        picture.paste((level,) * 3, box)

    def ask(page, attempt):
        asked.append((page.picture, attempt))
        logprobs = [
            Logprob(0, "", [], math.log(share)) for share in (1, 1 / len(asked), 0.01)
        ]  # the last ends it
        text = case["replies"][len(asked) - 1]
        return Generation(
            text or "", [len(asked)], "cancelled" if text is None else "eos", "", 1, 0, 0, logprobs=logprobs
        )

    page = PageReader(SURYA_OCR, SURYA_OCR.blocks, ask).read(Page("page", picture), case["task"])
    return SimpleNamespace(page=page, json=json.loads(json.dumps(asdict(page))), asked=asked)


def request(picture, attempt):
    sent = picture.resize(first_size(picture.size[::-1], SURYA_OCR.resize)[::-1], Image.Resampling.LANCZOS)
    sampling = {"temperature": attempt.temperature, "top_p": attempt.top_p} if attempt.temperature else {}
    prompt = {"instruction": attempt.prompt.instruction, "max_tokens": attempt.prompt.max_tokens}
    return (
        prompt
        | {"schema": bool(attempt.schema), "size": list(sent.size), "sum": sum(sent.tobytes())}
        | sampling
    )


@pytest.mark.parametrize("name", CASES)
def test_requests_and_results_are_those_of_suryas_client(name):
    found, expected = scripted(CASES[name]), CASES[name]["result"]
    assert [request(*each) for each in found.asked] == CASES[name]["requests"]
    assert found.json["image_bbox"] == expected["image_bbox"]
    assert found.page.error == expected.get("error", name == "no layout either")
    blocks = expected.get("blocks", expected.get("bboxes", []))
    for ours, theirs in zip(found.json["blocks"], blocks, strict=True):
        theirs = {"reading_order" if key == "position" else key: value for key, value in theirs.items()}
        assert sorted(ours.pop("polygon")) == sorted(
            theirs.pop("polygon")
        )  # ours always starts at the top left
        assert {key: ours[key] for key in theirs} == theirs | {
            "confidence": pytest.approx(theirs["confidence"])
        }
    table = found.json["table"] or {"rows": [], "cols": [], "cells": []}
    for key in ("rows", "cols"):
        assert table[key] == [each["bbox"] for each in expected.get(key, [])]
    assert table["cells"] == [
        {key: c[key] for key in ("row_id", "col_id", "bbox")} for c in expected.get("cells", [])
    ]


def test_a_picture_gets_the_clients_size():
    for width, height, *expected in CLIENT["resized"]:
        assert list(first_size((height, width), SURYA_OCR.resize)[::-1]) == expected


def test_a_page_that_fell_back_has_the_text_and_markdown_of_its_blocks():
    page = scripted(CASES["an empty reply"]).page
    again = scripted(CASES["an empty reply"], replies=[page.text]).page
    assert page.fell_back and page.markdown == again.markdown == "# Goats\n\n<table></table>"
    assert [(b.label, b.bbox, b.html) for b in page.blocks] == [
        (b.label, b.bbox, b.html) for b in again.blocks
    ]


def test_a_reply_with_no_blocks_keeps_its_words():
    assert scripted(CASES["one loop"], replies=["<p>Two goats.</p>"]).page.markdown == "Two goats."


def test_only_a_long_repeat_is_stopped_and_a_stopped_reply_is_never_kept():
    row = [1, *[2, 3] * 10, 4]
    assert not is_stuck([*range(1024), *row * 64][:2048]) and is_stuck([*range(1024), *row * 200][:3072])
    page = scripted(CASES["one loop"], replies=[None] * 7 + ["[]"])
    assert page.page.fell_back and [attempt.stops_when_stuck for _, attempt in page.asked] == [True] * 7 + [
        False
    ]


def test_blocks_of_strips_move_onto_the_page_and_come_once():
    (block,) = scripted(CASES["one loop"]).page.blocks
    (moved,) = place_blocks([block], Strip((0, 400, 300, 820)), [block])
    assert moved.reading_order == 1 and moved.bbox == pytest.approx((15, 408.4, 285, 484))
    assert place_blocks([block], Strip((0, 10, 300, 430), overlaps=True), [block]) == []


@pytest.mark.parametrize("case", MARKDOWN, ids=lambda case: case["html"][:20])
def test_markdown(case):
    assert to_markdown(parse_html(case["html"])) == case["markdown"]


def test_a_renderer_gives_back_every_character_of_the_text():
    renderer, draw = MarkdownIt("commonmark").enable(["table", "strikethrough"]), random.Random(0)
    pieces = [
        *"*_`[]()#-+=|~$\\!:.> ",
        "&lt;",
        "&amp;",
        "amp;",
        "a",
        "b",
        "1",
        "<br>",
        "<b>a</b>",
        "<i>b.</i>",
    ]
    frames = ["<p>{}</p>", "<h3>{}</h3>", "<p>a<b>{}</b>b</p>", "<table><tr><td>{}</td></tr></table>"]

    def shown(html):
        return "".join(unescape(re.sub(r"<[^<>]*>", "", html)).split())

    for _ in range(1000):
        html = draw.choice(frames).format("".join(draw.choices(pieces, k=draw.randint(1, 6))))
        assert shown(renderer.render(to_markdown(parse_html(html)))) == shown(html), html


def test_endless_nesting_is_parsed():
    assert to_markdown(parse_html("<div><ul><li>" * 3000 + "deep")).endswith("deep")

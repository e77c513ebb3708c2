"""Surya OCR 2 with its release's config, files and tokenizer, from `convert` to blocks."""

import base64
import io
import json

import jsonschema
import numpy as np
import openai
import pytest
import torch
from PIL import Image

import coremill
from coremill.bundle import open_runner
from coremill.formats.manifest.storage import read_manifest
from coremill.media.images import Page
from coremill.pipelines.text.run.constraints import GrammarConstraint, Grammars
from coremill.pipelines.vision.run import page_reader
from coremill.pipelines.vision.run.views import image_vectors, view_of
from coremill.runtime.sampling import Sampler
from tests.pipelines.vision.test_blocks import CLIENT
from tests.pipelines.vision.test_ocr import INSTRUCTIONS
from tests.support import surya
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.parity import assert_close
from tests.support.servers import serving
from tests.support.vision import noise

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*was cut short")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return surya.save_surya(tmp_path_factory.mktemp("surya"), surya.tiny_surya())


def test_the_tokenizer_has_the_releases_ids():
    tokenizer = surya.surya_tokenizer()
    assert tokenizer.encode("87\u0bf8\u4690 ,.:>Aa}🙂").ids == [
        100,
        5000,
        20000,
        1979,
        1990,
        1992,
        1994,
        1998,
        2001,
        2033,
        2061,
        65424,
    ]


def test_the_default_bundle_is_ready_to_ship(source, tmp_path):
    assert_ready_to_ship(source, tmp_path / "bundle", bits=8)
    noise(1587, 2245).save(tmp_path / "page.png")
    finished = run("verify", tmp_path / "bundle", "--image", tmp_path / "page.png", "--json")
    vectors = finished.json["stages"][0]["comparisons"][0]
    assert finished.status == 0 and len(vectors["relative_errors"]) == 26 * 38


def test_the_top_step_gives_transformers_vectors_for_a_page(source, tmp_path):
    convert_plain(source, tmp_path / "bundle", fit_range=False)
    picture, runner = noise(1600, 2240), open_runner(tmp_path / "bundle", "fp16")
    with torch.no_grad():
        expected = surya.tiny_surya().get_image_features(
            **surya.surya_processor()(picture, return_tensors="pt")
        )
    assert_close(
        image_vectors(runner, view_of(Page("A4", picture), runner.manifest.recipe)),
        expected.pooler_output[0].numpy(),
    )


def test_a_recording_on_a_small_step_is_diagnosed(taught_bundle, tmp_path):
    surya.ruled_page().save(file := tmp_path / "page.png")
    asked = ("--image", file, "--prompt", "Read.", "--max-tokens", 2)
    assert run("record", taught_bundle, *asked, "-o", tmp_path / "recording").status == 0
    assert "window_1024" in (tmp_path / "recording" / "index.json").read_text()
    assert run("diagnose", taught_bundle, tmp_path / "recording").status == 0


def test_the_largest_default_picture_is_not_scaled_down_and_leaves_a_whole_reply_room(taught_bundle, recwarn):
    bundle = coremill.load(taught_bundle)
    a4_at_200_dpi = Image.new("RGB", (1654, 2339), "white")
    (page,) = bundle.ocr(a4_at_200_dpi, prompt=INSTRUCTIONS["page"], max_tokens=1).pages
    assert (
        page.prompt_tokens == surya.prompt_inputs(a4_at_200_dpi, INSTRUCTIONS["page"])["input_ids"].shape[1]
    )
    spare = (read_manifest(taught_bundle).recipe.patches - 104 * 148) // 4
    assert bundle.context - page.prompt_tokens - spare >= 12288
    assert not any("scaled down" in str(each.message) for each in recwarn)


@pytest.mark.parametrize(
    ("options", "ladder", "patches"),
    [
        ({}, [512, 2048, 8192, 16320], "1,024 4,096 8,192 15,552"),
        ({"context": 4096}, [4096], "1,024 4,096"),
        ({"separate": True, "patches": 25600}, [16320], "25,600"),
    ],
)
def test_the_ladders_give_way_to_options(source, tmp_path, options, ladder, patches):
    summary = coremill.convert(source, tmp_path / "bundle", dry_run=True, **options)
    assert [step.context for step in summary.steps] == ladder
    assert [part.split()[0].rstrip(",") for part in summary.remarks[0].split("B at ")[1:]] == patches.split()


@pytest.mark.parametrize("task", ["page", "block", "table"])
def test_a_task_gives_transformers_reply_for_the_clients_picture(source, tmp_path, task):
    picture, model = noise(333, 150), surya.tiny_surya()
    convert_plain(source, tmp_path / "bundle", context=512, precision="fp32")
    (page,) = coremill.load(tmp_path / "bundle").ocr(picture, task=task, max_tokens=4).pages
    inputs = surya.prompt_inputs(picture, INSTRUCTIONS[task])
    with torch.no_grad():
        reply = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    assert page.tokens == reply[0, page.prompt_tokens :].tolist()


def test_a_page_comes_as_blocks_markdown_and_json(taught_bundle, tmp_path):
    surya.ruled_page().save(file := tmp_path / "page.png")
    reading = coremill.load(taught_bundle).ocr(file)
    assert reading.text == surya.PAGE and reading.markdown == "## Stock\n\n| Tea |\n| --- |\n| 4 |"
    assert [block.label for block in reading.blocks] == [
        "SectionHeader",
        "Table",
    ]  # the third is on blank paper
    assert (
        reading.blocks[0].bbox == pytest.approx((15, 10.4, 235, 52))
        and 0.9 < reading.blocks[0].confidence < 1
    )
    assert run("ocr", taught_bundle, file).out == surya.PAGE + "\n"
    assert (
        run("ocr", taught_bundle, file, file, "--markdown").out
        == f"{reading.markdown}\n\n{reading.markdown}\n"
    )
    (layout,) = run("ocr", taught_bundle, file, "--task", "layout", "--json").json
    assert [(block["label"], block["count"]) for block in layout["blocks"]] == [
        ("SectionHeader", 20),
        ("Picture", 0),
    ]
    (table,) = run("ocr", taught_bundle, file, "--task", "table", "--json").json
    assert table["table"]["cells"] == [{"row_id": 0, "col_id": 0, "bbox": [62.5, 0, 187.5, 130]}]
    assert_refused(run("ocr", taught_bundle, file, "--task", "table", "--markdown"), "--json")


def test_a_page_that_loops_is_read_a_block_at_a_time(taught_bundle):
    with pytest.warns(coremill.CoremillWarning, match="a block at a time"):
        (page,) = coremill.load(taught_bundle).ocr(surya.ruled_page("black")).pages
    assert page.fell_back and [block.html for block in page.blocks] == [surya.BLOCK, ""]


def test_a_stuck_reply_is_stopped_and_asked_for_again(taught_bundle, monkeypatch):
    choose, lengths = Sampler.__call__, []

    def stuck_when_greedy(sampler, logits):
        if sampler._sampling.temperature:
            return choose(sampler, logits)
        lengths.append(1)
        return 2033

    monkeypatch.setattr(Sampler, "__call__", stuck_when_greedy)
    monkeypatch.setattr(page_reader, "_STUCK_TOKENS", 320)
    assert coremill.load(taught_bundle).ocr(surya.ruled_page()).text == surya.PAGE and len(lengths) == 320


def test_a_long_picture_gives_blocks_on_the_whole(source, tmp_path, monkeypatch):
    convert_plain(source, tmp_path / "bundle", context=512, patches=256)
    reply = (
        surya.surya_tokenizer()
        .encode('<div data-bbox="0 0 1000 500" data-label="Text">a</div><|im_end|>')
        .ids
    )
    written = iter(reply * 9)
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(written))
    (page,) = coremill.load(tmp_path / "bundle").ocr(noise(200, 900)).pages
    tops = [block.bbox[1] for block in page.blocks]
    assert len(tops) > 2 and tops == sorted(set(tops)) and page.markdown == "\n\n".join("a" * len(tops))


def test_the_clients_schema_allows_the_models_own_tokens_and_no_other_end(taught_bundle):
    tokenizer = open_runner(taught_bundle).tokenizer
    for schema in (
        CLIENT["layout_schema"],
        page_reader._layout_schema(read_manifest(taught_bundle).recipe.ocr.blocks),
    ):
        branch = Grammars(tokenizer, [2]).of_schema(schema)
        constraint = GrammarConstraint([branch], tokenizer.has_token, [2], [])
        for id in [*surya.surya_tokenizer().encode(surya.LAYOUT).ids, 2]:
            allowed = constraint.allowed(np.zeros(0))
            assert allowed[id] and allowed[2] == (id == 2) and not allowed[[0, 1, 11, 65424]].any()
            constraint.accept(id)


def test_the_server_answers_the_clients_request_for_a_layout(taught_bundle):
    surya.ruled_page().resize((252, 252), Image.Resampling.LANCZOS).save(file := io.BytesIO(), "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    schema = {"name": "structured_output", "schema": CLIENT["layout_schema"], "strict": True}
    with serving(f"datalab-to/surya-ocr-2={taught_bundle}") as (url, _):
        (choice,) = (
            openai.OpenAI(base_url=url, api_key="EMPTY")
            .chat.completions.create(
                model="datalab-to/surya-ocr-2",
                messages=[
                    {"role": "user", "content": [image, {"type": "text", "text": INSTRUCTIONS["layout"]}]}
                ],
                max_tokens=3072,
                temperature=0.0,
                top_p=0.1,
                logprobs=True,
                response_format={"type": "json_schema", "json_schema": schema},
            )
            .choices
        )
    jsonschema.validate(json.loads(choice.message.content), CLIENT["layout_schema"])
    assert choice.message.content == surya.LAYOUT and choice.logprobs.content

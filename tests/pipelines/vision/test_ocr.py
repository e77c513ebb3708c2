"""`coremill ocr` and `Bundle.ocr`."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

import coremill
from coremill.compat.surya.project import sample_page
from coremill.formats.manifest.storage import read_manifest
from coremill.pipelines.vision.run.strips import Strip, cut_strips, place_boxes, without_overlap
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_refused, run
from tests.support.vision import IMAGE, noise, qwen_processor

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
INSTRUCTIONS = {
    "page": "OCR this image to HTML. Each block is a div with data-label and data-bbox (x0 y0 x1 y1, normalized 0-1000).",  # noqa: E501
    "block": "OCR this block image to HTML.",
    "layout": 'Output the layout of this image as JSON. Each entry is a dict with "label", "bbox", and "count" fields. Bbox is x0 y0 x1 y1, normalized 0-1000.',  # noqa: E501
    "table": 'Output the table rows then columns as JSON. Each entry is a dict with "label" ("Row" or "Col") and "bbox" (x0 y0 x1 y1, normalized 0-1000).',  # noqa: E501
}

pytestmark = pytest.mark.filterwarnings("ignore:.*was cut short")


def greedy(tiny_qwen, picture, instruction, count):
    """The prompt's length, and transformers' reply."""
    folder, model = tiny_qwen
    inputs = qwen_processor()(picture, return_tensors="pt")
    image = "<|vision_start|>" + "<|image_pad|>" * (len(inputs["pixel_values"]) // 4) + "<|vision_end|>"
    text = f"<|im_start|>user\n{image}{instruction}<|im_end|>\n<|im_start|>assistant\n"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    settings = {"max_new_tokens": count, "suppress_tokens": list(range(len(tokenizer), 277))}
    reply = model.generate(ids, mm_token_type_ids=(ids == IMAGE).int(), **inputs, **settings)
    return ids.shape[1], reply[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("task", [None, *INSTRUCTIONS])
def test_each_task_gives_transformers_reply(tiny_qwen, qwen_bundle, task):
    picture = noise(128, 64)
    reading = coremill.load(qwen_bundle).ocr(picture, task=task, max_tokens=8)
    own = "Transcribe all the text in this image, in reading order. Reply with the text alone."
    expected = greedy(tiny_qwen, picture, INSTRUCTIONS.get(task, own), 8)
    assert (reading.pages[0].prompt_tokens, reading.tokens) == expected


def receipt(lines):
    picture = Image.new("RGB", (96, 40 * lines), "white")
    for line in range(lines):
        ImageDraw.Draw(picture).text((4, 40 * line + 8), f"No. {line}", "black", ImageFont.load_default(22))
    return picture


@pytest.mark.slow
def test_a_long_picture_is_read_in_strips_that_cut_no_line(qwen_bundle):
    bundle, picture = coremill.load(qwen_bundle), receipt(20)
    boxes = [strip.box for strip in cut_strips(picture, read_manifest(qwen_bundle).recipe)]
    assert len(boxes) > 2 and [box[1] for box in boxes] + [800] == [0] + [box[3] for box in boxes]
    assert all(np.asarray(picture)[box[1]].min() == 255 for box in boxes)
    alone = [bundle.ocr(picture.crop(box), prompt="Hi", max_tokens=3) for box in boxes]
    (page,) = bundle.stream_ocr(picture, prompt="Hi", max_tokens=3)
    assert (
        "".join(page) == page.result().text == "\n".join(filter(None, (each.text.strip() for each in alone)))
    )
    assert page.result().tokens == [id for each in alone for id in each.tokens]


def test_strips_overlap_where_no_row_is_blank_and_their_texts_and_boxes_join(qwen_bundle):
    first, second, *_ = cut_strips(noise(900, 96), read_manifest(qwen_bundle).recipe)
    assert second.overlaps and second.box[0] < first.box[2]
    assert without_overlap("Milk 1.20\nBread 2.45", "Bread 2.45\nTea 3.10") == "Tea 3.10"
    placed = place_boxes('<div data-bbox="10 0 900 500">', Strip((0, 200, 96, 600)), (96, 800))
    assert placed == '<div data-bbox="10 250 900 500">'


@pytest.mark.slow
@pytest.mark.parametrize("instruction", ["OCR this image to HTML.", "Read.", INSTRUCTIONS["block"]])
def test_a_surya_bundle_takes_prompts_of_its_length_and_around_it(tiny_qwen, surya_bundle, instruction):
    picture = sample_page().picture
    reading = coremill.load(surya_bundle).ocr(picture, prompt=instruction, max_tokens=6)
    assert (reading.pages[0].prompt_tokens, reading.tokens) == greedy(tiny_qwen, picture, instruction, 6)


@pytest.mark.slow
def test_a_surya_bundle_stretches_other_shapes_and_says_so(surya_bundle, tmp_path):
    noise(300, 100).save(tmp_path / "wide.png")
    finished = run("ocr", surya_bundle, tmp_path / "wide.png", "--task", "block", "--max-tokens", 2)
    assert finished.status == 0 and "wide.png (300x100) is stretched to 512x512" in finished.err


@pytest.mark.slow
def test_several_images_and_pages_are_read_apart(qwen_bundle, tmp_path):
    first, second = noise(64, 64), noise(96, 64, seed=1)
    first.save(tmp_path / "one.png")
    second.save(tmp_path / "scan.tiff", save_all=True, append_images=[noise(64, 64)])
    options = ("--prompt", "Read.", "--max-tokens", 5)
    finished = run("ocr", qwen_bundle, tmp_path / "one.png", tmp_path / "scan.tiff", *options, "--json")
    alone, other, again = finished.json
    assert [(result["image"][-4:], result["page"]) for result in finished.json] == [
        (".png", 1),
        ("tiff", 1),
        ("tiff", 2),
    ]
    assert alone["tokens"] == again["tokens"] and other["prompt_tokens"] == alone["prompt_tokens"] + 2
    assert "[3/3]" in finished.err and "--max-tokens" in finished.err
    assert run("ocr", qwen_bundle, tmp_path / "one.png", *options).out == alone["text"] + "\n"
    reading = coremill.load(qwen_bundle).ocr(tmp_path / "scan.tiff", prompt="Read.", max_tokens=5)
    assert reading.text == f"{other['text']}\n\n{again['text']}"


def test_a_page_cut_short_by_the_context_says_what_would_help(qwen_bundle, tmp_path):
    noise(128, 128).save(tmp_path / "page.png")
    finished = run("ocr", qwen_bundle, tmp_path / "page.png", "--task", "layout", "--json")
    (result,) = finished.json
    assert result["stop_reason"] == "context"
    assert f"--context {result['prompt_tokens'] + 3072} would leave room for 3072" in finished.err


@pytest.mark.parametrize("has_template", [True, False])
def test_a_prompt_that_looks_like_a_placeholder_stays_text(qwen_bundle, tmp_path, has_template):
    bundle = shutil.copytree(qwen_bundle, tmp_path / "bundle")
    if not has_template:
        edit_json(bundle / "coremill.json", text={"tokenizer": "tokenizer.json"})
    reading = coremill.load(bundle).ocr(noise(64, 64), prompt="<|image_pad|>", max_tokens=1)
    assert reading.pages[0].prompt_tokens == 21 + 4 + len("<|image_pad|>")


def test_refusals_come_before_any_reading(qwen_bundle, tmp_path):
    good, bad = tmp_path / "good.png", tmp_path / "bad.png"
    noise(64, 64).save(good)
    bad.write_text("words")
    finished = run("ocr", qwen_bundle, good, bad)
    assert_refused(finished, "bad.png is not an image")
    assert not finished.out
    assert_refused(run("ocr", qwen_bundle, good, "--task", "page", "--prompt", "Read."), "not both")
    assert_refused(run("ocr", qwen_bundle, good, "--prompt", "x" * 200), "225 tokens", "--context")


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm_reads_a_drawn_invoice_with_transformers_tokens(tmp_path):
    picture = Image.new("RGB", (512, 128), "white")  # four tiles, and the whole
    font = ImageFont.load_default(32)
    ImageDraw.Draw(picture).text((40, 24), "Invoice 123\nTotal $42.00", fill="black", font=font)
    picture.save(tmp_path / "invoice.png")
    assert run("convert", SMOLVLM, "-o", tmp_path / "smolvlm").status == 0
    (result,) = run("ocr", tmp_path / "smolvlm", tmp_path / "invoice.png", "--max-tokens", 40, "--json").json
    assert "Invoice 123" in result["text"] and "Total $42.00" in result["text"], result["text"]
    assert result["stop_reason"] == "eos"

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    content = [{"type": "image"}, {"type": "text", "text": "Type out all the words in this image."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(images=picture, text=text, return_tensors="pt")
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(SMOLVLM, dtype=torch.float32)
    reply = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    assert result["tokens"] == reply[0, result["prompt_tokens"] :].tolist()

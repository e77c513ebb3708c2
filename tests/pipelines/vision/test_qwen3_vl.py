"""Qwen3-VL and its deepstack features against transformers, through the saved bundle."""

import shutil

import pytest
import torch

import coremill
from tests.pipelines.vision.test_chat import with_two_images
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.chats import image_part
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.parity import assert_close
from tests.support.vision import IMAGE, noise, qwen_case, qwen_processor, save_tiny_qwen3_vl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The source, transformers' model, and a bundle whose second chunk starts with a deepstack feature."""
    root = tmp_path_factory.mktemp("qwen3-vl")
    model = save_tiny_qwen3_vl(root / "source")
    path = convert_plain(root / "source", root / "bundle", context=192, batch=8, chunks=2, patches=96).path
    return root / "source", model, path


@pytest.mark.parametrize("engine", ["portable", "fp16"])
def test_logits_match_wherever_prefill_ends(made, engine):
    _, model, path = made
    bundle, picture = coremill.load(path, engine), noise(128, 96)
    ids, expected = qwen_case(model, picture, before=5, after=9)
    for start in (0, 9, len(ids) - 3):  # before, within and after the picture
        assert_close(bundle.logits(ids, start, image=picture), expected[start:])
    text = [id for id in random_ids(20) if id != IMAGE]
    assert_close(bundle.logits(text, 9), reference_logits(model, text)[9:])


def test_a_chat_with_two_pictures_and_ocr_are_transformers(made):
    _, model, path = made
    images, bundle = [noise(96, 64), noise(64, 128, 1)], coremill.load(path)
    bundle.generate(with_two_images(image_part(images[0]), image_part(noise(64, 128, 2))), max_tokens=2)
    messages = with_two_images(*map(image_part, images))
    ids, reply = torch.tensor([bundle.encode(messages)]), bundle.generate(messages, max_tokens=6)
    inputs = {**qwen_processor()(images, return_tensors="pt"), "mm_token_type_ids": (ids == IMAGE).int()}
    expected = model.generate(ids, max_new_tokens=6, do_sample=False, **inputs)[0, ids.shape[1] :]
    assert reply.tokens == expected.tolist() and reply.cached_tokens > 0
    asked = [{"role": "user", "content": [image_part(images[0]), {"type": "text", "text": "Read"}]}]
    assert (
        bundle.ocr(images[0], prompt="Read", max_tokens=6).text == bundle.generate(asked, max_tokens=6).text
    )


def test_verify_compares_the_features_and_coremltools_accepts_the_packages(made, tmp_path):
    source, _, path = made
    report = coremill.verify(path, image=noise(96, 64), engine="fp16")
    assert report.passed and [layer.error < 0.01 for layer in report.stages[0].layers] == [True] * 4
    assert_apple_agrees_with_bundle(path, tmp_path / "scratch")
    other, name = (
        shutil.copytree(source, tmp_path / "other"),
        "model.visual.deepstack_merger_list.1.linear_fc2.weight",
    )
    edit_tensors(other, lambda tensors: tensors | {name: tensors[name] / 2})
    assert not coremill.verify(path, image=noise(96, 64), against=other).passed


def test_a_default_bundle_is_ready_to_ship(made, tmp_path):
    assert_ready_to_ship(made[0], tmp_path / "bundle", bits=8)


def test_rotating_and_fitting_ranges_keep_the_features(made, tmp_path):
    options = {"context": 96, "patches": 96, "lut": 6, "calibrate": True, "fit_range": True, "measure": True}
    summary = convert_plain(made[0], tmp_path / "bundle", **options)
    assert any("rotation" in remark for remark in summary.remarks)
    assert coremill.verify(summary.path, image=noise(96, 64)).graph_is_right


def test_a_recording_with_a_picture_is_diagnosed_as_right(made, tmp_path):
    noise(96, 64).save(picture := tmp_path / "a.png")
    assert (
        run("record", made[2], "-o", tmp_path / "calls", "--prompt", "What?", "--image", picture).status == 0
    )
    assert (found := run("diagnose", made[2], tmp_path / "calls")).status == 0, found.out


def test_what_cannot_take_the_features_is_refused(made, tmp_path):
    source = shutil.copytree(made[0], tmp_path / "source")
    assert_refused(run("convert", source, "-o", tmp_path / "b", "--layout", "surya"), "layout")
    tower = made[1].config.vision_config.to_dict()
    edit_json(source / "config.json", vision_config=tower | {"deepstack_visual_indexes": [1, 7]})
    assert_refused(run("convert", source, "-o", tmp_path / "b"), "deepstack_visual_indexes")

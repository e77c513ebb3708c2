"""Pictures through the towers and into the decoder."""

import shutil
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import coremill
from coremill.builder.layers import encoder_block
from coremill.bundle import open_runner
from coremill.formats.coreml.reader import read_program
from coremill.formats.manifest.storage import read_manifest
from coremill.media.images import Page
from coremill.pipelines.vision.patch_grid import fitted_size, natural_size
from coremill.pipelines.vision.run.views import GridView, image_vectors, view_of, with_image
from coremill.runtime.runner import Hooks
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from coremill.runtime.tokenizer import Tokenizer
from tests.support.apple import assert_apple_agrees, assert_apple_agrees_with_bundle
from tests.support.chats import user
from tests.support.checkpoints import edit_tensors
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.parity import LIMIT, assert_close, worst_error
from tests.support.vision import IMAGE, noise, qwen_case, qwen_processor, save_tiny_idefics

SHAPES = {
    "two by three": (96, 64),
    "wide": (250, 70),
    "tall": (60, 200),
    "square": (128, 128),
    "tiny": (9, 5),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_position_matches_transformers(tiny_qwen, qwen_bundle, shape):
    picture = noise(*SHAPES[shape])
    ids, expected = qwen_case(tiny_qwen[1], picture, before=9, after=12)
    for engine in ("portable", "fp16", "ane-sim"):
        runner = open_runner(qwen_bundle, engine)
        view = view_of(Page(shape, picture), runner.manifest.recipe)
        tokens = with_image(Tokens.of(ids), view, image_vectors(runner, view))
        assert_close(Session(runner).score(tokens, len(ids) - 8), expected)
    assert_close(coremill.load(qwen_bundle).logits(ids, 3, image=picture), expected[3:])


@pytest.mark.slow
def test_attention_over_thousands_of_patches_keeps_its_small_weights(tiny_qwen, tmp_path):
    convert_plain(tiny_qwen[0], tmp_path / "bundle", patches=2304, fit_range=False)
    picture = noise(768, 768)
    with torch.no_grad():
        expected = tiny_qwen[1].get_image_features(**qwen_processor()(picture, return_tensors="pt"))
    runner = open_runner(tmp_path / "bundle", "ane-sim")
    ours = image_vectors(runner, view_of(Page("noise", picture), runner.manifest.recipe))
    assert_close(ours, expected.pooler_output[0].numpy(), limit=0.003)


@pytest.mark.slow
def test_each_step_of_the_ladder_attends_in_blocks_and_matches_transformers(tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(
        encoder_block, "_SCORES_OF_A_HEAD", 1000
    )  # 100 queries go in ten blocks, and 52 in three
    convert = ("convert", tiny_qwen[0], "-o", tmp_path / "bundle", "--context", 192, "--bits", 16)
    assert "kB at 100 patches" in run(*convert, "--patches", "24,52,100").out
    assert_apple_agrees_with_bundle(tmp_path / "bundle", tmp_path)
    functions = read_program(tmp_path / "bundle" / "vision.mlpackage").functions
    assert {op.outputs[0].type.shape[2:] for op in functions["main"].operations if op.type == "exp"} == {
        (10, 100)
    }
    ran = []
    runner = open_runner(tmp_path / "bundle").with_hooks(Hooks(on_step=lambda plan, *_: ran.append(plan)))
    for size in [(96, 64), (128, 64), (128, 96), (160, 160)]:
        with torch.no_grad():
            expected = tiny_qwen[1].get_image_features(**qwen_processor()(noise(*size), return_tensors="pt"))
        ours = image_vectors(runner, view_of(Page("noise", noise(*size)), runner.manifest.recipe))
        assert_close(ours, expected.pooler_output[0].numpy(), limit=0.003)
    assert ran == ["vision_24", "vision_52", "vision_52", "vision"]


@pytest.mark.slow
def test_wrong_positions_are_seen(tiny_qwen, qwen_bundle, monkeypatch):
    picture, positioned = noise(96, 64), GridView.positioned
    ids, expected = qwen_case(tiny_qwen[1], picture, before=9, after=8)

    def slots_after_the_image(view, tokens):
        placed = positioned(view, tokens)
        placed.positions[:, -8:] = tokens.positions[:, -8:]
        return placed

    for mistake in (slots_after_the_image, lambda view, tokens: tokens):
        monkeypatch.setattr(GridView, "positioned", mistake)
        ours = coremill.load(qwen_bundle).logits(ids, len(ids) - 8, image=picture)
        assert worst_error(ours, expected[-8:]) > 5 * LIMIT


def test_a_larger_image_is_scaled_down_whole_with_a_warning(tiny_qwen, qwen_bundle):
    picture = noise(500, 330)
    ids, expected = qwen_case(tiny_qwen[1], picture, 3, 4, qwen_processor(max_pixels=96 * 256))
    with pytest.warns(coremill.CoremillWarning, match=r"500x330.*640 patches.*takes 96.*192x96.*`patches`"):
        assert_close(coremill.load(qwen_bundle).logits(ids, image=picture), expected)


def test_sizes_and_pixels_are_the_preprocessors(qwen_bundle):
    runner, processor = open_runner(qwen_bundle), qwen_processor()
    settings = runner.manifest.recipe
    for height, width in np.random.default_rng(0).integers(30, 5500, size=(300, 2)).tolist():
        natural = natural_size((height, width), settings)
        assert natural[0] * natural[1] == 256 * processor.get_number_of_image_patches(height, width)
    assert fitted_size((20, 30000), settings) == (32, 24 * 32)
    picture = noise(131, 75)
    (given,) = view_of(Page("noise", picture), runner.manifest.recipe).inputs(runner.tables)
    expected = processor(picture)["pixel_values"]
    np.testing.assert_allclose(given["pixels"][: len(expected)], expected, atol=1e-6)


def test_placeholders_must_suit_the_image(qwen_bundle):
    bundle = coremill.load(qwen_bundle)
    with pytest.raises(coremill.CoremillError, match="gives 4 vectors, but the prompt has 3 placeholders"):
        bundle.logits([7, *[IMAGE] * 3], image=noise(64, 64))
    with pytest.raises(coremill.CoremillError, match="follow one another"):
        bundle.logits([IMAGE, 7, *[IMAGE] * 3], image=noise(64, 64))


def test_coremltools_accepts_the_packages(qwen_bundle, tmp_path):
    assert_apple_agrees_with_bundle(qwen_bundle, tmp_path)


@pytest.mark.slow
def test_the_tower_is_read_as_mlx_saves_it_and_may_be_absent(tiny_qwen, qwen_bundle, tmp_path):
    folder = shutil.copytree(tiny_qwen[0], tmp_path / "model")

    def as_mlx(tensors):
        return {
            name.replace("model.visual", "vision_tower"): t.movedim(1, -1).contiguous() if t.ndim == 5 else t
            for name, t in tensors.items()
        }

    edit_tensors(folder, as_mlx)
    convert_plain(folder, tmp_path / "mlx", context=192, patches=96)
    weights = "vision.mlpackage/Data/com.apple.CoreML/weights/weight.bin"
    assert (tmp_path / "mlx" / weights).read_bytes() == (qwen_bundle / weights).read_bytes()

    edit_tensors(folder, lambda tensors: {name: t for name, t in tensors.items() if "vision" not in name})
    convert_plain(folder, tmp_path / "text")
    assert_refused(run("ocr", tmp_path / "text", "page.png"), "cannot read images")


@pytest.mark.slow
def test_defaults_and_refusals_of_the_patch_count(tiny_qwen, tiny_llama, tmp_path):
    convert_plain(tiny_qwen[0], tmp_path / "bundle")
    manifest = read_manifest(tmp_path / "bundle")
    assert (manifest.context, manifest.recipe.patches, manifest.recipe.windows) == (4096, 4096, (1024,))
    convert = ("convert", tiny_qwen[0], "-o", tmp_path / "other")
    assert_refused(run(*convert, "--patches", 30), "multiple of 4")
    assert_refused(run(*convert, "--patches", 512, "--context", 100), "raise --context")
    assert_refused(run("convert", tiny_llama[0], *convert[2:], "--patches", 64), "--patches")


@pytest.mark.slow
def test_verify_compares_vectors_carried_tensors_and_logits(tiny_qwen, qwen_bundle, tmp_path):
    noise(150, 70).save(tmp_path / "page.png")
    finished = run("verify", qwen_bundle, "--image", tmp_path / "page.png", "--engine", "ane-sim", "--json")
    assert finished.status == 0
    for stage in finished.json["stages"]:
        counts = {each["name"]: len(each["relative_errors"]) for each in stage["comparisons"]}
        carried = {f"{kind}_state_{layer}": 1 for kind in ("conv", "recurrent") for layer in (0, 2)}
        assert counts == {"image vectors": 10, **carried, "logits": 44 + 10 + 16}
    # Rounding may tip a near tie, so the tokens must agree up to the first of those.
    greedy, inputs = finished.json["greedy"], qwen_processor()(noise(150, 70), return_tensors="pt")
    asked = [{"type": "image", "image": noise(150, 70)}, {"type": "text", "text": "OCR this image to HTML."}]
    ids = torch.tensor([coremill.load(qwen_bundle).encode([user(asked)]) + greedy["reference_tokens"]])
    with torch.no_grad():
        logits = tiny_qwen[1](ids, mm_token_type_ids=(ids == IMAGE).int(), use_cache=False, **inputs).logits[
            0, -17:-1
        ]
    best = logits.topk(2)
    assert best.indices[:, 0].tolist() == greedy["reference_tokens"]
    is_clear = (best.values[:, 0] - best.values[:, 1] > 0.03 * logits.std()).tolist()
    assert greedy["common_prefix"] >= [*is_clear, False].index(False)


@pytest.mark.slow
def test_palettes_reach_the_tower(tiny_qwen, qwen_bundle, tmp_path):
    convert_plain(tiny_qwen[0], tmp_path / "bundle", context=192, patches=96, lut=8)
    (function,) = read_program(tmp_path / "bundle" / "vision.mlpackage").functions.values()
    assert any(op.type == "constexpr_lut_to_dense" for op in function.operations)
    plain, packed = (open_runner(path) for path in (qwen_bundle, tmp_path / "bundle"))
    view = view_of(Page("noise", noise(96, 64)), plain.manifest.recipe)
    assert_close(image_vectors(packed, view), image_vectors(plain, view))


@pytest.mark.slow
def test_verify_finds_a_damaged_tower(qwen_bundle, tmp_path):
    bundle = shutil.copytree(qwen_bundle, tmp_path / "bundle")
    tables = load_file(bundle / "positions.safetensors")
    save_file({**tables, "patch_positions": tables["patch_positions"].flip(0)}, tmp_path / "tables")
    shutil.move(tmp_path / "tables", bundle / "positions.safetensors")
    text_only = coremill.verify(bundle)
    assert text_only.graph_is_right and any("`image`" in note for note in text_only.notes)
    assert not text_only.passed and "positions.safetensors" in text_only.damaged_files[0]
    report = coremill.verify(bundle, image=noise(96, 64))
    assert not report.graph_is_right and not report.stages[0].comparisons[0].passed


@pytest.mark.slow
@pytest.mark.parametrize("preprocessing", [{}, {"do_image_splitting": False}, {"do_resize": False}])
def test_idefics_tiles_prompt_and_logits_match_transformers(tmp_path, preprocessing):
    model, processor = save_tiny_idefics(tmp_path / "model", **preprocessing)
    with warnings.catch_warnings(action="error", category=coremill.CoremillWarning):
        convert_plain(tmp_path / "model", tmp_path / "bundle", context=320)
    runner = open_runner(tmp_path / "bundle", "ane-sim")
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Read."}]}
    for picture in (noise(95, 41), noise(23, 70), noise(20, 20)):
        inputs = processor(images=picture, text=processor.apply_chat_template([message]), return_tensors="pt")
        view = view_of(Page("noise", picture), runner.manifest.recipe)
        ids = view.prompt_ids(Tokenizer(runner.folder, runner.manifest), "Read.")
        assert ids == inputs["input_ids"][0].tolist()
        with torch.no_grad():
            expected = model(**inputs).logits[0].numpy()
        tokens = with_image(Tokens.of(ids), view, image_vectors(runner, view))
        assert_close(Session(runner).score(tokens, len(ids) - 3), expected)
    assert coremill.verify(tmp_path / "bundle", image=picture).passed
    assert_apple_agrees(tmp_path / "bundle" / "vision.mlpackage", tmp_path / "scratch")


@pytest.mark.slow
def test_the_default_bundle_is_ready_to_ship(tiny_qwen, tmp_path):
    assert_ready_to_ship(tiny_qwen[0], tmp_path / "bundle", bits=8)


@pytest.mark.slow
def test_the_default_bundle_of_a_tiled_tower_is_ready_to_ship(tmp_path):
    save_tiny_idefics(tmp_path / "model")
    assert_ready_to_ship(tmp_path / "model", tmp_path / "bundle", bits=8)

"""What a conversion makes of a checkpoint's end tokens, rotary base and calibration text."""

import json

import pytest
import transformers

import coremill
from coremill.bundle import open_runner
from coremill.conversion.calibration import samples
from coremill.formats.manifest.storage import read_manifest
from tests.support.architectures import MODELS
from tests.support.checkpoints import SPECIAL_TOKENS, edit_json, save_tiny, save_tokenizer
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain


def end_ids(folder, **options):
    convert_plain(folder, folder.parent / "bundle", context=32, **options)
    return read_manifest(folder.parent / "bundle").text.end_ids


@pytest.mark.parametrize(
    ("closing", "expected"), [("<close>", (2, 3)), ("\n <close>\n", (2, 3)), (".", (2,))]
)
def test_the_token_that_closes_a_turn_ends_a_reply(llama_folder, closing, expected):
    template = "{% for m in messages %}<|im_start|>{{ m.content }}" + closing + "{% endfor %}<|im_start|>"
    save_tokenizer(llama_folder, [*SPECIAL_TOKENS, "<close>"], template)
    assert end_ids(llama_folder, layout="anemll", batch=8) == expected
    (llama_folder.parent / "bundle/coremill.json").unlink()  # as another tool would publish it
    assert open_runner(llama_folder.parent / "bundle").manifest.text.end_ids == expected


@pytest.mark.parametrize("stated", [7.0, "7", ["7", 2.0]])
def test_an_end_id_is_read_however_it_is_spelled(llama_folder, stated):
    edit_json(llama_folder / "generation_config.json", eos_token_id=stated)
    assert end_ids(llama_folder) == (2, 7)


@pytest.mark.parametrize("stated", [7.5, "</s>", True])
def test_an_end_id_that_is_no_id_is_refused(llama_folder, tmp_path, stated):
    edit_json(llama_folder / "generation_config.json", eos_token_id=stated)
    assert_refused(run("convert", llama_folder, "-o", tmp_path / "bundle"), f"eos_token_id {stated!r}")


def test_a_missing_tokenizer_gets_the_cure_for_sentencepiece(llama_folder):
    (llama_folder / "tokenizer.json").unlink()
    with pytest.warns(coremill.CoremillWarning, match=r"tokenizer\.model.*save_pretrained"):
        end_ids(llama_folder)


def test_two_rotary_bases_are_named_with_the_one_that_transformers_takes(llama_folder):
    edit_json(llama_folder / "config.json", rope_theta=500000)
    taken = transformers.AutoConfig.from_pretrained(llama_folder).rope_parameters["rope_theta"]
    with pytest.warns(
        coremill.CoremillWarning, match=rf"rope_theta 500000 and .* 10000\. {taken:.0f} is taken"
    ):
        end_ids(llama_folder)


def test_two_rotary_bases_are_also_named_by_layer_type_and_with_the_library_that_saved_them(tmp_path):
    save_tiny(tmp_path / "model", MODELS["gemma3"][0], **MODELS["gemma3"][1])
    edit_json(tmp_path / "model/config.json", rope_theta=37, transformers_version="4.57.6")
    with pytest.warns(coremill.CoremillWarning, match=r"37 and .* 1000000 is taken.* transformers 4 saved"):
        end_ids(tmp_path / "model", fit_range=False)


def test_a_long_calibration_text_is_sampled_before_it_is_tokenized(tmp_path, monkeypatch):
    (path := tmp_path / "long.txt").write_text(f"First {'word ' * 1_000_000}last")
    text = samples.read_samples([path])
    assert len(text) < 600_000 and text.startswith("First") and text.endswith("last")
    monkeypatch.setattr(samples, "MAX_TEXT_BYTES", 1_000_000)
    with pytest.raises(coremill.CoremillError, match="Give a part of it"):
        samples.read_samples([path])


def test_a_d1a_bundle_has_the_configs_that_describe_its_tables(d1a, pointer_bundle):
    mx = pytest.importorskip("mlx.core")
    tensors = mx.load(str(pointer_bundle / "embeddings.safetensors"))
    config, export = (
        json.loads((pointer_bundle / n).read_text()) for n in ("config.json", "d1a_config.json")
    )
    assert export["quantization"] == config["quantization"] and export["temperature"] == 1.45
    for name in ("embed_tokens", "embed_tokens_per_layer"):
        module = f"language_model.model.{name}"
        parts = (tensors[f"{module}.{part}"] for part in ("weight", "scales", "biases"))
        rows = mx.dequantize(*parts, **config["quantization"][module]).astype(mx.float32)
        assert rows[9].tolist() == pytest.approx(getattr(d1a.trunk, name).weight[9].tolist(), abs=2e-3)

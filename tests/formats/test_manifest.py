"""What a manifest says beyond its ports, and which format version that takes."""

import hashlib
import json
import shutil

import jsonschema
import numpy as np
import pytest
import transformers
from msgspec.structs import replace

import coremill
from coremill.formats.manifest.storage import read_manifest, write_manifest
from tests.support.checkpoints import edit_json, random_ids, reference_logits
from tests.support.converting import convert_plain
from tests.support.parity import assert_close
from tools import manifest_schema


def stored(bundle):
    return json.loads((bundle / "coremill.json").read_text())


@pytest.fixture
def bundles(
    tiny_bundle, anemll_bundle, qwen_bundle, surya_bundle, asr_bundle, plapre_bundles, pointer_bundle
):
    return [
        tiny_bundle,
        anemll_bundle,
        qwen_bundle,
        surya_bundle,
        asr_bundle,
        *plapre_bundles.values(),
        pointer_bundle,
    ]


@pytest.mark.slow
def test_the_published_schema_is_current_and_takes_every_layout(bundles):
    assert manifest_schema.PAGE.read_text("utf-8") == manifest_schema.render(), "Run `make docs`."
    validator = jsonschema.Draft202012Validator(json.loads(manifest_schema.render()))
    for bundle in bundles:
        validator.validate(values := stored(bundle))
        assert values["format_version"] == 3
    values["recipe"]["kind"] = "other"
    assert not validator.is_valid(values)


def test_every_file_is_listed_with_its_size_and_hash(bundles):
    for bundle in bundles:
        files = {str(p.relative_to(bundle)): p.read_bytes() for p in bundle.rglob("*") if p.is_file()}
        del files["coremill.json"]
        listed = stored(bundle)["files"]
        assert listed.keys() == files.keys()
        for name, data in files.items():
            if not name.endswith("/Manifest.json"):  # coremltools rewrites it on opening a package
                assert listed[name] == {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def test_the_options_make_the_same_bundle_again(tiny_llama, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "first", context=40, lut=6, cache="io", chunks=2, force=True)
    first = stored(tmp_path / "first")
    assert first["options"].items() >= {"context": 40, "lut": 6, "batch": 64, "layout": "native"}.items()
    assert "force" not in first["options"]
    convert_plain(tiny_llama[0], tmp_path / "second", **first["options"])
    assert stored(tmp_path / "second") == first


def test_each_plan_states_its_kv_caches(tiny_bundle, qwen_bundle, surya_bundle):
    assert stored(tiny_bundle)["plans"]["prefill"]["caches"] == {"kv_cache_1": 112, "kv_cache_2": 112}
    for bundle, context in ((qwen_bundle, 192), (surya_bundle, 512)):  # layers 0 and 2 are recurrent
        plans = stored(bundle)["plans"]
        caches = {f"{side}_{layer}": context for side in ("keys", "values") for layer in (1, 3)}
        assert [(plans[n]["context"], plans[n]["caches"]) for n in ("prefill", "decode")] == [
            (context, caches)
        ] * 2
        assert "caches" not in plans["vision"]


@pytest.mark.parametrize("cache", ["state", "io"])
def test_a_plan_that_is_shorter_than_its_bundle_sets_the_limit(tiny_llama, tmp_path, cache):
    convert_plain(tiny_llama[0], tmp_path, context=20, batch=8, cache=cache)
    write_manifest(replace(read_manifest(tmp_path), context=64), tmp_path)
    ids = random_ids(20)
    assert_close(coremill.load(tmp_path).logits(ids, 18), reference_logits(tiny_llama[1], ids)[18:])
    with pytest.raises(coremill.ContextFullError, match="context is 20"):
        coremill.load(tmp_path).logits([*ids, 5])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}, None),
        ({"do_sample": True, "min_p": 0.1}, {"temperature": 1.0, "top_k": 50, "min_p": 0.1}),
        ({"repetition_penalty": 1.1}, None),
    ],
)
def test_the_sampling_defaults_are_the_models(llama_folder, tmp_path, settings, expected):
    transformers.GenerationConfig(**settings).save_pretrained(llama_folder)
    convert_plain(llama_folder, tmp_path / "bundle", context=8)
    stated = {key: value for key, value in settings.items() if key != "do_sample"}
    assert stored(tmp_path / "bundle")["text"]["sampling"] == (expected or stated)


@pytest.mark.parametrize(
    ("card", "license"),
    [
        (b"---\nlicense: apache-2.0\n---\nlicense: no\n", "apache-2.0"),
        (b"---\r\ntags: [a]\r\nlicense:\r\n- mit\r\n- 'gemma'\r\n---\r\n\xe9", "mit, gemma"),
        ("---\nlicense: mit\n---\n".encode("utf-16"), "mit"),
        (b"# A model\nlicense: mit\n", None),
    ],
)
def test_the_licence_comes_from_the_cards_front_matter(llama_folder, tmp_path, card, license):
    (llama_folder / "README.md").write_bytes(card)
    convert_plain(llama_folder, tmp_path / "bundle", context=8)
    assert stored(tmp_path / "bundle")["source"].get("license") == license


def test_a_task_follows_its_recipe_and_no_constant(plapre_bundles, tmp_path):
    bundle = shutil.copytree(plapre_bundles["native"], tmp_path / "bundle")
    recipe = stored(bundle)["recipe"]
    recipe["prompt"] |= {"language": "en", "sample_rate": 8000}
    edit_json(bundle / "coremill.json", recipe=recipe)
    with pytest.warns(coremill.CoremillWarning, match="cut short"):
        speech = coremill.load(bundle).speak("2", speaker=np.ones(128), max_tokens=9, seed=0)
    assert (speech.utterances[0].text, speech.sample_rate) == ("two.", 8000)

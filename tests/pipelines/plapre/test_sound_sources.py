"""Converting a codec, a vocoder and a speaker encoder: their files, compression, and what checks them."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import coremill
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.sound import recording, some_codes

SMALL = {"context": 32, "layout": "plapre"}


@pytest.fixture
def sources(sound_sources, tmp_path):
    return {name: shutil.copytree(folder, tmp_path / name) for name, folder in sound_sources.items()}


def edit_vocoder(sources, change):
    torch.save(change(torch.load(sources["vocoder"] / "hift.pt")), sources["vocoder"] / "hift.pt")


def with_older_names(state):
    def older(name):
        name = name.replace("parametrizations.weight.original0", "weight_g")
        return name.replace("parametrizations.weight.original1", "weight_v").removeprefix("generator.")

    return {older(name): tensor for name, tensor in state.items()}


@pytest.mark.slow
def test_other_spellings_of_the_same_weights_give_the_same_sound(plapre, sources, sound_bundle, tmp_path):
    edit_vocoder(sources, with_older_names)
    state = with_older_names(load_file(wavlm := sources["speaker_encoder"] / "model.safetensors"))
    torch.save(
        {f"wavlm.{name}": tensor for name, tensor in state.items()}, wavlm.with_name("pytorch_model.bin")
    )
    wavlm.unlink()
    config = sources["codec"] / "config.yaml"
    config.write_text(config.read_text(), "utf-16", newline="\r\n")
    convert_plain(plapre[0], tmp_path / "out", **SMALL, **sources)
    usual, other = map(coremill.load, (sound_bundle, tmp_path / "out"))
    np.testing.assert_array_equal(*(each.synthesize(some_codes(3), seed=0) for each in (usual, other)))
    np.testing.assert_array_equal(*(each.encode_voice(recording(24000)) for each in (usual, other)))
    assert coremill.verify(tmp_path / "out").passed


@pytest.mark.slow
def test_the_pair_alone_makes_a_bundle_with_their_licences(plapre, sources, tmp_path):
    pair = "--codec", sources["codec"], "--vocoder", sources["vocoder"]
    (sources["codec"] / "README.md").write_text("---\nlicense: mit\n---\n")
    (sources["vocoder"] / "LICENSE").write_text("The vocoder's terms")
    dry = run("convert", plapre[0], "-o", tmp_path / "out", *pair, "--prefix=da", "--dry-run")
    assert "da_vocoder.mlpackage" in dry.out and not (tmp_path / "out").exists()
    assert run("convert", plapre[0], "-o", tmp_path / "out", *pair, "--context=32").status == 0
    manifest = json.loads((tmp_path / "out" / "coremill.json").read_text())
    assert manifest["source"]["components"]["codec"] == {"model": "a local folder", "license": "mit"}
    assert {"vocoder_LICENSE", "codec_MODEL_CARD.md"} <= manifest["files"].keys()
    assert manifest["pipeline"] == "plapre" and "codec" not in manifest["options"]
    with pytest.raises(coremill.WrongTaskError, match="no speaker encoder"):
        coremill.load(tmp_path / "out").encode_voice(recording(24000))


def test_options_that_do_not_fit_are_refused(plapre, tiny_llama, sound_sources, tmp_path):
    def convert(*options, model=plapre[0], output=tmp_path / "out"):
        return run("convert", model, "-o", output, *options)

    codec, vocoder, wavlm = sound_sources.values()
    assert_refused(convert("--codec", codec), "--codec needs --vocoder too", "--sound")
    assert_refused(convert("--speaker-encoder", wavlm), "--speaker-encoder needs --codec")
    assert_refused(convert("--sound", model=tiny_llama[0]), "--sound is for a model that speaks")
    assert_refused(convert("--codec", vocoder, "--vocoder", vocoder), "has no config.yaml")
    assert_refused(convert("--codec", codec, "--vocoder", tmp_path), "has no hift.pt")
    assert_refused(convert("--codec", codec, "--vocoder", codec), "conv_pre", "HiFT")
    pair = "--codec", codec, "--vocoder", vocoder
    assert_refused(convert(*pair, "--speaker-encoder", plapre[0]), "model_type", "wavlm")
    assert_refused(convert(*pair, "--layout=anemll"), "anemll layout has no option")
    assert not (tmp_path / "out").exists()


def test_a_source_inside_the_output_is_not_lost(plapre, plapre_bundles, sound_sources, tmp_path):
    output = shutil.copytree(plapre_bundles["plapre"], tmp_path / "out")
    inside = shutil.copytree(sound_sources["codec"], output / "codec")
    with pytest.raises(coremill.CoremillError, match="would be lost"):
        convert_plain(plapre[0], output, force=True, **sound_sources | {"codec": inside})


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("config", {"vocoder_name": "vocos"}, "vocoder_name is 'vocos'"),
        ("config", {"mel_upsample_factor": 4}, "mel_upsample_factor is 4"),
        ("config", {"global_ssl_layers": [6]}, "reads layer 6"),
        ("mel_prenet", {"causal": True}, "causal attention"),
        ("mel_prenet", {"n_layers": 1}, "config.yaml does not explain"),
        ("mel_decoder", {"adanorm_condition_dim": 64}, "have 64 numbers"),
        ("local_quantizer", {"levels": [8, 1]}, "levels must list"),
    ],
)
def test_a_codec_that_is_not_built_is_refused_by_name(plapre, sources, tmp_path, section, change, cause):
    config = yaml.safe_load((path := sources["codec"] / "config.yaml").read_text())
    values = config["model"]["init_args"][section]
    values.get("init_args", values).update(change)
    path.write_text(yaml.safe_dump(config))
    with pytest.raises(coremill.CoremillError, match=cause):
        convert_plain(plapre[0], tmp_path / "out", **sources)


@pytest.mark.slow
def test_a_snake_with_no_frequency_is_still_finite(plapre, sources, tmp_path):
    name = "generator.resblocks.0.activations1.0.alpha"
    edit_vocoder(
        sources, lambda state: state | {name: state[name] * torch.logspace(0, -9, 16).round(decimals=8)}
    )
    del sources["speaker_encoder"]
    convert_plain(plapre[0], tmp_path / "out", **SMALL, **sources)
    assert coremill.verify(tmp_path / "out", engine="ane-sim").passed


@pytest.mark.slow
def test_verify_blames_the_component_whose_source_differs(sound_bundle, sources):
    state = load_file(path := sources["codec"] / "model.safetensors")
    save_file(state | {"mel_prenet.norm.bias": -state["mel_prenet.norm.bias"]}, path)
    edit_vocoder(
        sources, lambda state: state | {(name := "generator.m_source.l_linear.weight"): -state[name]}
    )
    finished = run(
        "verify", sound_bundle, *(f"--sources={name}={sources[name]}" for name in ("codec", "vocoder"))
    )
    assert finished.status == 1 and "an error in the mel and the sound." in " ".join(finished.out.split())
    assert "final norm" not in finished.out
    assert_refused(run("verify", sound_bundle, "--sources", f"codec={path}x"), "codec's source", "--sources")
    assert_refused(run("verify", sound_bundle, "--sources", "mel=x"), "codec, vocoder, speaker_encoder")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"int8": True}, pytest.param({"lut": 4, "calibrate": True, "fit_range": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_compression_is_verified_and_leaves_the_pitch_alone(
    plapre, sound_sources, sound_bundle, tmp_path, options
):
    summary = convert_plain(plapre[0], tmp_path / "out", context=32, **sound_sources, **options)
    assert summary.bits_per_weight["fine"] == 8
    for name in ("codec", "vocoder", "voice", "pitch"):
        plain, packed = (
            next(each.glob(f"{name}.mlpackage/**/weight.bin")).stat().st_size
            for each in (sound_bundle, tmp_path / "out")
        )
        assert packed == plain if name == "pitch" else packed != plain
    report = coremill.verify(tmp_path / "out")
    graph, loss = (
        {each.name: each.worst for each in stage.comparisons} for stage in (report.stages[0], report.loss)
    )
    lossy = ["mel"] + ["sound", "voice"] * (
        "int8" in options
    )  # 256 entries hold a tiny weight almost exactly
    assert report.passed and all(loss[name] > 2 * graph[name] for name in lossy)


@pytest.mark.slow
def test_lint_objects_only_to_the_pitch_s_fp32_and_other_commands_take_it(sound_bundle):
    report = coremill.lint(sound_bundle)
    assert report.rules("error") + report.rules("warning") == ["G3"]
    assert "vocoder.mlpackage" in run("inspect", sound_bundle).out


@pytest.mark.slow
def test_core_ml_gets_the_pitch_in_fp32_on_any_unit(mac, sound_bundle):
    expected = coremill.load(sound_bundle, "fp16").synthesize(some_codes(3), seed=0)
    np.testing.assert_array_equal(coremill.load(sound_bundle).synthesize(some_codes(3), seed=0), expected)
    assert [load[1:] for load in mac.loads] == [
        ("CPU_AND_NE", "window_64"),
        ("ALL", "window_128"),
        ("CPU_AND_NE", "window_32"),
    ]

"""Mega-ASR's release as one bundle: the router against torch, and its two models against peft."""

import shutil

import numpy as np
import openai
import pytest
import soundfile
import torch
from openai.types.audio import TranscriptionVerbose
from safetensors.torch import load_file, save_file

import coremill
from coremill.bundle import open_runner
from coremill.engines.interpreter.engine import Interpreter
from coremill.formats.manifest.storage import read_manifest
from coremill.pipelines.qwen3_asr.build import mega_asr
from coremill.pipelines.qwen3_asr.run.router import recording_probability
from coremill.utils.files import size_on_disk
from tests.support.apple import assert_apple_agrees
from tests.support.checkpoints import reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship, convert_plain
from tests.support.mega_asr import ROUTER_FILE, noisy, recordings, save_router
from tests.support.parity import assert_close, worst_error
from tests.support.servers import serving
from tests.support.speech import AUDIO_ID, RATE, clip, reference_features
from tests.utils.test_hub import RangedHub, hub  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short")

QUICK = {"context": 128, "fit_range": False}
FLAGS = ("--context=128", "--no-fit-range")


@pytest.fixture
def source(mega_release, tmp_path):
    return shutil.copytree(mega_release[0], tmp_path / "source")


def probability(path, samples):
    return recording_probability(open_runner(path), samples, None)


@pytest.mark.parametrize("samples", [1, 480, 640, 800, RATE, 163_839, 163_840, 30 * RATE, 70 * RATE])
def test_the_router_matches_torch_at_every_length(mega_release, mega_bundle, samples):
    """Frames leave each remainder by 4, fill a window or pass it by one, and pass the stored positions."""
    sound = clip(samples / RATE)
    sound[len(sound) // 2 + 1 : len(sound) * 3 // 4] = 0  # silence has no floor under it
    assert probability(mega_bundle, sound) == pytest.approx(mega_release[1].probability(sound), abs=2e-4)


def test_a_longer_recording_is_judged_whole_and_a_prefix_keeps_names_apart(
    mega_release, tmp_path, monkeypatch
):
    monkeypatch.setattr(mega_asr, "_WINDOWS", (64, 128))
    summary = convert_plain(mega_release[0], tmp_path / "b", prefix="asr", **QUICK)
    assert {"asr_router.mlpackage", "base/asr_base_audio.mlpackage"} <= summary.sizes.keys()
    pieces = [clip(1.27), noisy(1.27), noisy(0.5)]
    expected = np.average([mega_release[1].probability(p) for p in pieces], weights=list(map(len, pieces)))
    assert probability(summary.path, np.concatenate(pieces)) == pytest.approx(expected, abs=2e-4)


def test_each_route_is_its_own_model(mega_release, mega_bundle, tmp_path):
    ids, expected = [5, *[AUDIO_ID] * 13, 6], {}
    for route, model in mega_release[2].items():
        expected[route] = reference_logits(model, ids, **reference_features(clip(1)))
        assert_close(coremill.load(mega_bundle, subfolder=route).logits(ids, audio=clip(1)), expected[route])
    assert worst_error(*expected.values()) > 0.1
    manifest = read_manifest(mega_bundle)
    assert (manifest.pipeline, manifest.source.license) == ("qwen3_asr", "apache-2.0")
    assert "adapted/coremill.json" in manifest.files
    assert_apple_agrees(mega_bundle / "router.mlpackage", tmp_path)


@pytest.mark.parametrize("route", ["base", "adapted"])
def test_only_the_chosen_model_is_loaded_and_writes(mega_bundle, route, monkeypatch):
    sound, other = recordings()[route], {"base": "adapted", "adapted": "base"}[route]
    alone = coremill.load(mega_bundle / route).transcribe(sound, max_tokens=6, vad=False)
    loaded, load = [], Interpreter.load
    monkeypatch.setattr(
        Interpreter, "load", lambda self, path, *rest: loaded.append(path) or load(self, path, *rest)
    )
    bundle = coremill.load(mega_bundle, "portable")
    chosen = bundle.transcribe(sound, max_tokens=6, vad=False)
    assert (chosen.route, chosen.tokens, alone.route) == (route, alone.tokens, None)
    assert chosen.route_probability == pytest.approx({"base": 0.2, "adapted": 0.8}[route], abs=0.01)
    assert {path.parent.name for path in loaded} == {mega_bundle.name, route}
    told = bundle.transcribe(sound, max_tokens=6, vad=False, route=other)
    assert (told.route, told.route_probability) == (other, None) and told.segments != chosen.segments


@pytest.mark.slow
def test_the_command_says_which_it_took_and_warns_once(mega_bundle, asr_bundle, tmp_path):
    clean, cancelling = tmp_path / "clean.wav", tmp_path / "noisy.wav"
    soundfile.write(clean, clip(1), RATE, "FLOAT")
    soundfile.write(cancelling, np.stack([noisy(1), -noisy(1)], 1), RATE, "FLOAT")
    done = run("transcribe", mega_bundle, clean, cancelling, "--max-tokens=2", "--json")
    assert [each["route"] for each in done.json] == ["base", "adapted"]
    assert "by the adapted model, as the router gave 0.80" in done.err
    assert done.err.count("cancel each other") == 1
    told = run("transcribe", mega_bundle, clean, "--max-tokens=2", "--route=adapted")
    assert "by the adapted model, as asked" in told.err
    assert_refused(run("transcribe", mega_bundle, clean, "--route=../base"), "--route", "base, adapted")
    assert_refused(run("transcribe", asr_bundle, clean, "--route=base"), "no router")
    assert_refused(run("generate", mega_bundle, "--prompt=Hi"), "only transcribes", "base or adapted")


@pytest.mark.slow
def test_the_server_routes_too(mega_bundle, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", noisy(1), RATE, "FLOAT")
    with serving(mega_bundle) as (url, _), openai.OpenAI(base_url=url, api_key="unused") as client:
        asked = {"model": mega_bundle.name, "file": path, "response_format": "verbose_json"}
        found = client.audio.transcriptions.create(**asked, extra_body={"vad": False})
        verbose = TranscriptionVerbose.model_validate(found.to_dict())
        assert verbose.route == "adapted" and verbose.segments[0].avg_logprob < 0
        assert client.audio.transcriptions.create(**asked, extra_body={"route": "base"}).route == "base"


@pytest.mark.slow
def test_verify_judges_the_router_and_both_models(mega_bundle, source):
    report = coremill.verify(mega_bundle, audio=clip(1))
    assert report.passed and "base passed, and adapted passed" in report.notes[0]
    router = load_file(path := source / ROUTER_FILE)
    save_file({name: t.clone() for name, t in router.items()} | {"classifier.3.bias": torch.zeros(2)}, path)
    weights = source / "mega-asr-merged" / "adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights)
    report = coremill.verify(mega_bundle, against=source, audio=clip(1))
    assert "base passed, and adapted failed" in report.notes[0]
    assert not next(each for each in report.stages[0].comparisons if "router" in each.name).passed


def test_the_other_tools_reach_both_models(mega_bundle, tmp_path):
    assert coremill.load(mega_bundle).self_test().passed and coremill.lint(mega_bundle).passed
    copy = shutil.copytree(mega_bundle, tmp_path / "copy")
    weights = next((copy / "adapted" / "head_1.mlpackage").rglob("weight.bin"))
    weights.write_bytes(weights.read_bytes()[:-20000] + b"\x3c" * 20000)
    assert not coremill.load(copy).self_test().passed
    assert coremill.lint(copy).damaged_files[0].startswith("adapted/head_1")


def test_compiling_reaches_both_models(mac, mega_release, tmp_path):
    path = convert_plain(mega_release[0], tmp_path / "b", compile=True, **QUICK).path
    packages = {each.with_suffix(".mlmodelc") for each in path.rglob("*.mlpackage")}
    assert len(packages) == 9 and packages == set(path.rglob("*.mlmodelc"))
    assert not [name for name in read_manifest(path).files if ".mlmodelc" in name]


@pytest.mark.slow
def test_the_doctor_tries_each_model(mega_bundle, linux):
    found = run("doctor", mega_bundle, "--json").json
    assert found["passed"] and [each["title"] for each in found["checkups"]][1:] == [
        "Bundle, base",
        "Bundle, adapted",
    ]


@pytest.mark.slow
def test_max_size_holds_for_the_whole_folder(mega_release, mega_bundle, tmp_path):
    most = round(size_on_disk(mega_bundle) / 1e6 + 0.2, 2)
    summary = convert_plain(mega_release[0], tmp_path / "b", max_size=most, **QUICK)
    assert size_on_disk(summary.path) <= most * 1e6
    assert read_manifest(summary.path / "base").options["max_size"] < most / 2


@pytest.mark.slow
def test_a_hub_id_gives_the_same_bundle(hub, mega_release, mega_bundle, tmp_path):  # noqa: F811
    files = (path for path in mega_release[0].rglob("*") if path.is_file())
    hub.files = {path.relative_to(mega_release[0]).as_posix(): path.read_bytes() for path in files}
    hub.RequestHandlerClass = RangedHub
    flags = (*FLAGS, "--bits=16", "--embedding-bits=16")  # as `mega_bundle` has
    dry = hub.convert("mega", *flags, "--dry-run", "--json")
    assert not [name for name in hub.downloaded if name.startswith("Qwen3-ASR-1.7B/model-")]
    assert hub.convert("mega", *flags, "--json").json["sizes"] == dry.json["sizes"]
    source = read_manifest(tmp_path / "bundle" / "adapted").source
    assert (source.model, source.adapter) == ("owner/mega:Qwen3-ASR-1.7B", "owner/mega:mega-asr-merged")
    ours, local = (read_manifest(each).files for each in (tmp_path / "bundle", mega_bundle))
    assert all(ours[name] == local[name] for name in local if name.endswith("weight.bin"))
    assert_refused(hub.convert("mega:absent"), "no model in a folder absent")


def test_a_release_that_is_not_whole_is_refused_and_leaves_nothing(source, tmp_path):
    def convert(*more):
        return run("convert", source, "-o", tmp_path / "b", *FLAGS, *more)

    assert_refused(convert("--adapter", source / "mega-asr-merged"), "has its own adapter")
    tensors = save_router(source / ROUTER_FILE).state_dict()
    save_file(tensors | {"transformer.layers.1.norm1.bias": torch.zeros(16)}, source / ROUTER_FILE)
    assert_refused(convert(), "does not explain: transformer.layers.1.norm1.bias")
    save_file(tensors, source / ROUTER_FILE)
    for file in source.glob("Qwen3-ASR-1.7B/model*"):
        file.unlink()
    assert_refused(convert(), "Qwen3-ASR-1.7B has no weights")
    shutil.rmtree(source / "mega-asr-merged")
    assert_refused(convert(), "mega-asr-merged")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.slow
def test_the_default_bundle_is_ready_to_ship(mega_release, tmp_path):
    assert_ready_to_ship(mega_release[0], tmp_path / "bundle", bits=8, forced=["G3"])  # the router is fp32

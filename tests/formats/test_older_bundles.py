"""Bundles of each format version keep opening, and keep their results. Never rewrite the archives.

Each holds a tiny random model's bundle, with inputs and the results that transformers gave for them.
"""

import json
import shutil
import zipfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import coremill
from coremill.formats.manifest.integrity import damaged_files
from coremill.formats.manifest.storage import read_manifest
from coremill.media import audio
from coremill.registry import owners
from tests.support.commands import assert_refused, run
from tests.support.parity import assert_close

HERE = Path(__file__).parent


def weights_of(folder):
    return {
        path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in (".bin", ".safetensors")
    }


def assert_whole(bundle, versions):
    for path in bundle.rglob("coremill.json"):
        manifest = read_manifest(path.parent)
        assert manifest.format_version in versions and damaged_files(path.parent, manifest) == []
        assert manifest.format_version < 3 or not manifest.source.model.startswith("/")


@pytest.mark.parametrize("name", ["v1/native-vision", "v2/native-router"])
def test_an_upgrade_that_is_interrupted_at_any_write_leaves_the_bundle_whole(name, tmp_path, monkeypatch):
    replace = Path.replace
    for allowed in count():
        shutil.unpack_archive(HERE / f"{name}.zip", tmp_path / str(allowed))
        bundle, writes = tmp_path / str(allowed) / "bundle", iter(range(allowed))

        def interrupted(path, target, writes=writes):
            if next(writes, None) is None:
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", interrupted)
            coremill.upgrade(bundle)
            break
        assert_whole(bundle, {1, 2, 3})
        assert coremill.upgrade(bundle)
        assert_whole(bundle, {3})
    assert allowed > 0


def test_upgrade_refuses_what_it_cannot_save(tiny_bundle, tmp_path):
    assert_refused(run("upgrade", shutil.make_archive(tmp_path / "zipped", "zip", tiny_bundle)), "unpack")


def test_every_layout_has_a_stored_bundle_of_format_1():
    stored = {path.stem.partition("-")[0] for path in HERE.glob("v1/*.zip")}
    assert stored == {"anemll", "embeds", "native", "plapre", "pointer", "surya"}


def test_each_format_has_a_stored_bundle_for_each_of_its_layouts_and_tasks():
    stored = {1: set(), 2: set(), 3: set()}
    for path in HERE.glob("v*/*.zip"):
        manifest = json.loads(zipfile.Path(path, "bundle/coremill.json").read_text("utf-8"))
        stored[manifest["format_version"]] |= {manifest["layout"], *manifest.get("settings", {})}
    assert stored[1] >= {"vision", "audio", "speaker", "codec", "decide"}
    assert stored[2] >= {"native", "vision", "audio", "router", "speaker", "embed"}
    assert set().union(*stored.values()) >= set(owners("layouts"))


@pytest.mark.slow
def test_the_first_releases_recipes_become_todays(
    qwen_bundle, asr_bundle, plapre_bundles, pointer_bundle, tmp_path
):
    for name, bundle, fields in (
        ("native-vision", qwen_bundle, ["turn"]),
        ("embeds", asr_bundle, ["frames_per_vector", "features", "prompt"]),
        ("plapre", plapre_bundles["plapre"], ["prompt"]),
        ("pointer", pointer_bundle, ["default_model"]),
    ):
        shutil.unpack_archive(HERE / "v1" / f"{name}.zip", tmp_path / name)
        old, new = (read_manifest(each).recipe for each in (tmp_path / name / "bundle", bundle))
        assert [getattr(old, field) for field in fields] == [getattr(new, field) for field in fields]


@pytest.mark.parametrize(
    "archive", sorted(HERE.glob("v*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
@pytest.mark.filterwarnings("ignore:.*was cut short")
@pytest.mark.parametrize("upgraded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stored_bundle_gives_its_results(archive, upgraded, tmp_path, monkeypatch):
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(tmp_path)
    if upgraded:
        before = weights_of(tmp_path)
        assert run("upgrade", tmp_path / "bundle", "--json").json["upgraded"] == (archive.parent.name != "v3")
        assert not coremill.upgrade(tmp_path / "bundle") and weights_of(tmp_path) == before
        assert_whole(tmp_path / "bundle", {3})
    bundle, case = coremill.load(tmp_path / "bundle"), dict(np.load(tmp_path / "case.npz"))
    assert run("inspect", tmp_path / "bundle").status == 0
    expected = case.pop("expected")
    if "request" in case:
        answer = bundle.decide(json.loads(str(case["request"])))["answers"]["team"]
        np.testing.assert_allclose(list(answer["probabilities"].values()), expected, atol=0.005)
        return
    if "texts" in case:
        np.testing.assert_allclose(
            bundle.embed(case["texts"].tolist(), prompt_name="query", truncate=True), expected, atol=0.003
        )
        return
    if "documents" in case:
        np.testing.assert_allclose(
            bundle.rerank(str(case["query"]), case["documents"].tolist()), expected, atol=0.003
        )
        return
    if "said" in case:
        words = bundle.align(case["audio"], str(case["said"]))
        within = np.minimum(
            expected, len(case["audio"]) / 16000
        )  # transformers' times may pass the clip's end
        assert [[word.start, word.end] for word in words] == within.tolist()
        return
    if "codes" in case:  # these results are those of the codec's own code
        sound = bundle.synthesize(case["codes"], speaker=case["speaker"], seed=0)
        assert np.corrcoef(sound, expected)[0, 1] > 0.999
        with pytest.warns(coremill.CoremillWarning, match="little of a voice"):
            assert_close(bundle.encode_voice(case["recording"])[None], case["voice"][None])
        return
    if "routes" in case:  # the probabilities are those of the router's own code
        monkeypatch.setattr(audio, "checked_samples", np.asarray)  # they are for peaks above 1, unscaled
        for index, samples in enumerate(case["recordings"]):
            transcript = bundle.transcribe(samples, max_tokens=case["tokens"].shape[1], vad=False)
            assert (transcript.route, transcript.tokens) == (
                case["routes"][index],
                case["tokens"][index].tolist(),
            )
            assert transcript.route_probability == pytest.approx(expected[index], abs=0.005)
        return
    heard = {key: case.pop(key) for key in {"tokens"} & case.keys()}
    if "image" in case:
        case["image"] = Image.fromarray(case["image"])
    assert_close(bundle.logits(case.pop("ids"), 9, **case), expected[9:])
    if "tokens" in heard:
        asked = {"vad": False, "timestamps": False, "fallback": False, "max_tokens": len(heard["tokens"])}
        assert bundle.transcribe(case["audio"], **asked).tokens == heard["tokens"].tolist()
    elif "audio" in case and not hasattr(type(bundle), "generate"):
        assert bundle.transcribe(np.zeros(16000, np.float32)).text == ""  # by its own voice detector
    else:
        assert len(bundle.generate("Hi", raw=True, max_tokens=2, end_ids=[]).tokens) == 2


@pytest.mark.parametrize("name", ["default", "rings", "recurrent"])
def test_a_stored_chat_resumes_with_its_cache(name, tmp_path):
    shutil.unpack_archive(HERE / f"v3/native-{name}.zip", tmp_path)
    case = json.loads((tmp_path / "chat.json").read_text("utf-8"))
    chat = coremill.load(tmp_path / "bundle").resume_chat(tmp_path / "saved.chat", max_tokens=4)
    assert (chat.resumption, chat.messages) == ("whole", case["messages"])
    reply = chat.send(case["next"])
    assert reply.tokens == case["tokens"] and reply.cached_tokens > 0


@pytest.mark.parametrize("archive", sorted(HERE.glob("recordings/*.zip")), ids=lambda path: path.stem)
def test_a_stored_recording_is_diagnosed(archive, tmp_path):
    """The archive's name is that of its bundle."""
    version, name = archive.stem.split("-", 1)
    shutil.unpack_archive(HERE / version / f"{name}.zip", tmp_path)
    shutil.unpack_archive(archive, calls := tmp_path / "calls")
    assert run("diagnose", tmp_path / "bundle", calls, "--json").json["passed"]
    mask = max(calls.glob("call_*/in_mask*.npy"))
    np.save(mask, np.zeros_like(np.load(mask)))
    assert run("diagnose", tmp_path / "bundle", calls, "--json").json["cause"] == "mask"

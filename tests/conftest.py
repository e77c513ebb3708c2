"""Fixtures that many tests share. Each imports what it needs, so that no pipeline's tests need another pipeline."""

import functools
import gc
import json
import os
import shutil
import sys
from functools import cache
from pathlib import Path

# Test processes already fill the cores, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TQDM_DISABLE", "1")
# Tests compare exact tokens, so on a Mac too they run the interpreter unless they name another engine.
os.environ["COREMILL_ENGINE"] = "portable"

import huggingface_hub
import pytest

import coremill
from tests.support.as_a_mac import stand_in
from tests.support.converting import convert_plain

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def why_the_hub_is_out_of_reach():
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(SMOLLM2, "config.json"))
    except Exception as error:  # the client raises its own, and its HTTP library's
        return f"The Hugging Face hub is out of reach: {type(error).__name__}"
    return None


def pytest_collection():
    gc.disable()  # until the libraries are imported, whose objects every collection would walk


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "device: runs on each compute unit of a Mac, and elsewhere on the stand-in"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hub"):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and (reason := why_the_hub_is_out_of_reach()):
        pytest.skip(reason)


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """The stand-in Mac, in this process and in those that it starts. `mac.set` changes its settings."""
    import coremltools.models.compute_plan  # noqa: F401 (before the stand-in, which must not outlast the test)

    def set_up(**settings):
        monkeypatch.setenv(stand_in.SETTINGS, json.dumps(settings))
        stand_in.install(monkeypatch.setattr, monkeypatch.setitem)

    monkeypatch.delenv("COREMILL_ENGINE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(stand_in.__file__).parent), prepend=os.pathsep)
    for record in ("freed_without_the_gil", "loads", "compiles", "releases"):
        monkeypatch.setattr(stand_in, record, [])
    monkeypatch.setattr(stand_in, "set", set_up, raising=False)
    set_up()
    return stand_in


@pytest.fixture
def linux(monkeypatch):
    """Keeps `doctor` to the interpreter on a Mac, where it would try every compute unit."""
    monkeypatch.setattr("platform.system", lambda: "Linux")


@pytest.fixture
def device(request, monkeypatch, tmp_path):
    """Core ML itself on a Mac, and the stand-in elsewhere."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if sys.platform != "darwin":
        request.getfixturevalue("mac")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """(folder, transformers model). Do not change the folder: `llama_folder` is a copy for that."""
    from tests.support.checkpoints import save_tiny

    folder = tmp_path_factory.mktemp("tiny-llama")
    return folder, save_tiny(folder)


@pytest.fixture
def llama_folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama[0], tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def tiny_bundle(tiny_llama, tmp_path_factory):
    """Context 96, blocks of 8, steps of 4, two chunks. Do not change it: `bundle_folder` is a copy for that."""
    path = tmp_path_factory.mktemp("tiny-bundle") / "bundle"
    convert_plain(tiny_llama[0], path, context=96, batch=8, step=4, chunks=2)
    return path


@pytest.fixture
def bundle_folder(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "copy")


@pytest.fixture(scope="session")
def smollm2():
    """(hub id, transformers model in fp32, its tokenizer)."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation="eager")
    return SMOLLM2, model.eval(), AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="session")
def anemll_bundle(tiny_llama, tmp_path_factory):
    """Context 96, blocks of 8, two chunks. Do not change it: `published` is a copy for that."""
    path = tmp_path_factory.mktemp("anemll") / "bundle"
    convert_plain(tiny_llama[0], path, layout="anemll", context=96, batch=8, chunks=2)
    return path


@pytest.fixture
def published(anemll_bundle, tmp_path, monkeypatch):
    """With no manifest of ours."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(
        anemll_bundle, tmp_path / "mes modèles", ignore=shutil.ignore_patterns("coremill.json")
    )


@pytest.fixture(scope="session")
def anemll_release(tmp_path_factory):
    """Gives the folder and transformers' model for a form of ANEMLL 0.3.5, made on first use. Do not change them."""
    from tests.support.anemll_release import save_release

    @functools.cache
    def made(form):
        root = tmp_path_factory.mktemp(form)
        return root / "bundle", save_release(root, form)

    return made


@pytest.fixture(scope="session")
def d1a(tmp_path_factory):
    from tests.support.d1a import save_d1a

    return save_d1a(tmp_path_factory.mktemp("d1a"))


@pytest.fixture(scope="session")
def pointer_bundle(d1a, tmp_path_factory):
    """One package, a context of 160, and 3 questions of 4 options in a pass."""
    path = tmp_path_factory.mktemp("pointer") / "bundle"
    convert_plain(d1a.folder, path, context=160, max_questions=3, max_options=4)
    return path


@pytest.fixture(scope="session")
def asr(tmp_path_factory):
    """(folder in transformers' layout, model)"""
    from tests.support.speech import save_asr

    folder = tmp_path_factory.mktemp("asr")
    return folder, save_asr(folder)


@pytest.fixture(scope="session")
def original_asr(asr, tmp_path_factory):
    from tests.support.speech import as_original

    return as_original(asr[0], tmp_path_factory.mktemp("original-asr"))


@pytest.fixture(scope="session")
def asr_bundle(original_asr, tmp_path_factory):
    path = tmp_path_factory.mktemp("asr-bundle") / "bundle"
    convert_plain(original_asr, path, context=512)
    return path


@pytest.fixture(scope="session")
def aligner(tmp_path_factory):
    """(folder in transformers' layout, model)"""
    from tests.support.speech import save_aligner

    folder = tmp_path_factory.mktemp("aligner-source")
    return folder, save_aligner(folder)


@pytest.fixture(scope="session")
def aligner_bundle(aligner, tmp_path_factory):
    path = tmp_path_factory.mktemp("aligner-bundle") / "aligner"
    return convert_plain(aligner[0], path, chunks=2, fit_range=False).path


@pytest.fixture
def sound_is_speech(monkeypatch):
    """Has the voice detector take every frame for speech that is not all zeros."""
    from coremill.transcription.detector import FRAME
    from coremill.transcription.detector.run import VoiceDetector

    monkeypatch.setattr(VoiceDetector, "__call__", lambda _, block: block.reshape(-1, FRAME).any(axis=1))


@pytest.fixture(scope="session")
def mega_release(tmp_path_factory):
    """(folder, router, the models by route)"""
    from tests.support.mega_asr import save_release

    folder = tmp_path_factory.mktemp("mega-release")
    return folder, *save_release(folder)


@pytest.fixture(scope="session")
def mega_bundle(mega_release, tmp_path_factory):
    path = tmp_path_factory.mktemp("mega-bundle") / "mega"
    return convert_plain(mega_release[0], path, context=128, fit_range=False, self_test=True).path


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """(folder, model)"""
    from tests.support.whisper import save_whisper

    folder = tmp_path_factory.mktemp("whisper-source")
    return folder, save_whisper(folder)


@pytest.fixture(scope="session")
def whisper_bundle(whisper, tmp_path_factory):
    """A window of 2 s, a context of 96, blocks of 16, two chunks, and a self-test."""
    path = tmp_path_factory.mktemp("whisper-bundle") / "whisper"
    return convert_plain(whisper[0], path, batch=16, chunks=2, self_test=True).path


@pytest.fixture(scope="session")
def plapre(tmp_path_factory):
    """(folder, model, projection)"""
    from tests.support.plapre import save_plapre

    folder = tmp_path_factory.mktemp("plapre")
    return folder, *save_plapre(folder)


@pytest.fixture(scope="session")
def plapre_bundles(plapre, tmp_path_factory):
    """By layout."""
    folder = tmp_path_factory.mktemp("plapre-bundles")
    for layout in ("native", "plapre"):
        convert_plain(plapre[0], folder / layout, layout=layout, context=96)
    return {layout: folder / layout for layout in ("native", "plapre")}


@pytest.fixture(scope="session")
def sound_sources(tmp_path_factory):
    """The folders of a tiny codec, vocoder and speaker encoder, as `convert`'s keywords."""
    from tests.support.sound import save_sound

    return save_sound(tmp_path_factory.mktemp("sound"))


@pytest.fixture(scope="session")
def sound_bundle(plapre, sound_sources, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound-bundle") / "bundle"
    convert_plain(plapre[0], path, context=96, **sound_sources)
    return path


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """(folder, transformers model)."""
    from tests.support.vision import save_tiny_qwen

    folder = tmp_path_factory.mktemp("tiny-qwen3_5")
    return folder, save_tiny_qwen(folder)


@pytest.fixture(scope="session")
def qwen_bundle(tiny_qwen, tmp_path_factory):
    """Context 192, blocks of 20 (which end inside a sub-block), two chunks, up to 96 patches."""
    path = tmp_path_factory.mktemp("qwen-bundle") / "bundle"
    convert_plain(tiny_qwen[0], path, context=192, batch=20, chunks=2, patches=96)
    return path


@pytest.fixture(scope="session")
def surya_bundle(tiny_qwen, tmp_path_factory):
    path = tmp_path_factory.mktemp("surya-bundle") / "bundle"
    convert_plain(tiny_qwen[0], path, layout="surya")
    return path


@pytest.fixture(scope="session")
def taught_bundle(tmp_path_factory):
    """A default bundle of a tiny Surya that knows its replies by heart. Its source is the folder beside it."""
    from tests.support.surya import save_surya, taught_surya

    folder = tmp_path_factory.mktemp("taught-surya")
    return coremill.convert(save_surya(folder / "source", taught_surya()), folder / "bundle").path


class Outcomes:
    """Lets a CoremillError pass, and counts, so that a fuzz test cannot pass by refusing everything."""

    passed = refused = 0

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.passed += error is None
        self.refused += isinstance(error, coremill.CoremillError)
        return isinstance(error, coremill.CoremillError)


@pytest.fixture
def outcomes():
    return Outcomes()

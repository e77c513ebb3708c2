"""The bundles of ANEMLL 0.3.5 in `coremill-swift`, against transformers."""

import shutil

import pytest

import coremill
from coremill.checks.diagnosis.recording import Recording
from tests.support.anemll_release import FORMS, assert_greedy
from tests.support.commands import assert_refused, run

pytestmark = pytest.mark.slow

TEXT = "A prompt of several blocks, which passes the window twice."


@pytest.fixture
def upgraded(anemll_release, tmp_path):
    def copy(form):
        folder = shutil.copytree(anemll_release(form)[0], tmp_path / form)
        assert coremill.upgrade(folder)
        return folder

    return copy


@pytest.mark.parametrize("form", FORMS)
def test_replies_are_those_of_transformers(form, swift, upgraded, anemll_release):
    folder = upgraded(form)
    for length in (1, 8, 9, 17, 21, len(TEXT)):
        done = swift(
            "generate", folder, "--raw", "--prompt", TEXT[:length], "--max-tokens", 8, "--end-id", 0, "--json"
        )
        assert done.status == 0 and len(done.json["tokens"]) == 8, done.err
        prompt = coremill.load(folder).encode(TEXT[:length], raw=True)
        assert_greedy(form, anemll_release(form)[1], prompt, done.json["tokens"])


@pytest.mark.parametrize("form", ["gemma", "gemma-monolithic"])
def test_a_chat_goes_back_in_a_cache_that_has_rotated(form, swift, upgraded):
    """Random bytes do not come back as the tokens that made them, so each turn departs from the cache."""
    folder = upgraded(form)
    chat = coremill.load(folder, prefix_caches=0).chat()
    replies = [chat.send(line, max_tokens=6) for line in "abc"]
    assert replies[1].prompt_tokens > replies[0].prompt_tokens + 5 > replies[1].cached_tokens > 0
    assert swift("chat", folder, "--max-tokens", 6, stdin="a\nb\nc\n").out == "".join(
        r.text + "\n" for r in replies
    )


@pytest.mark.parametrize("form", ["monolithic", "gemma-split"])
def test_swift_makes_the_calls_that_python_makes(form, swift, upgraded, tmp_path):
    folder, calls = upgraded(form), []
    for name, host in (("swift", swift), ("python", run)):
        assert (
            host(
                "record", folder, "--raw", "--prompt", TEXT[:39], "--max-tokens", 2, "-o", tmp_path / name
            ).status
            == 0
        )
        calls.append([(call.package, call.function) for call in Recording(tmp_path / name).index.calls])
    assert calls[0] == calls[1] and run("diagnose", folder, tmp_path / "swift").status == 0


def test_what_needs_logits_or_a_manifest_is_refused_by_name(swift, upgraded, anemll_release, tmp_path):
    assert_refused(swift("generate", anemll_release("argmax")[0], "--prompt", "Hi"), "`coremill upgrade`")
    asked = (upgraded("argmax"), "--prompt", "Hi")
    assert_refused(swift("generate", *asked, "--temperature", 0.7), "temperature needs logits")
    assert_refused(swift("record", *asked, "-o", tmp_path / "calls"), "recording needs logits")
    assert not (tmp_path / "calls").exists()


def test_models_that_come_only_compiled_are_loaded_as_they_are(swift, upgraded):
    """The stand-in's compiled model is a folder that holds the package."""
    folder = upgraded("monolithic")
    asked = ("generate", folder, "--prompt", "Hi", "--max-tokens", 4)
    expected, (package,) = swift(*asked).out, folder.glob("*.mlpackage")
    package.with_suffix(".mlmodelc").mkdir()
    package.rename(package.with_suffix(".mlmodelc") / "source.mlpackage")
    manifest = folder / "coremill.json"
    manifest.write_text(manifest.read_text().replace(".mlpackage", ".mlmodelc"))
    assert swift(*asked).out == expected != ""

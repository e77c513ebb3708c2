"""The argmax, monolithic and Gemma 3 bundles of ANEMLL 0.3.5, against transformers."""

import shutil
from itertools import groupby

import pytest

import coremill
from coremill.bundle import open_runner
from coremill.runtime.runner import Hooks
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from tests.formats.test_anemll import edit_meta, zip_up
from tests.support.anemll_release import BATCH, CONTEXT, FORMS, TOKENS, WINDOW, assert_greedy
from tests.support.checkpoints import random_ids, reference_logits
from tests.support.commands import run
from tests.support.parity import assert_close

pytestmark = pytest.mark.slow

LENGTHS = (1, BATCH - 1, BATCH, BATCH + 1, WINDOW - 1, WINDOW, WINDOW + 1, WINDOW + 2 * BATCH + 3, CONTEXT)
WITH_LOGITS = [name for name, form in FORMS.items() if not form.argmax]


@pytest.mark.parametrize("form", FORMS)
def test_replies_are_those_of_transformers(form, anemll_release):
    folder, source = anemll_release(form)
    bundle = coremill.load(folder, prefix_caches=0)
    for length in LENGTHS:
        prompt = random_ids(length, TOKENS, seed=length)
        made = bundle.generate(prompt, max_tokens=12, end_ids=[]).tokens
        assert len(made) == min(12, CONTEXT + 1 - length)
        assert_greedy(form, source, prompt, made)


@pytest.mark.parametrize("form", WITH_LOGITS)
def test_logits_are_those_of_transformers_up_to_a_full_context(form, anemll_release):
    folder, source = anemll_release(form)
    ids = random_ids(CONTEXT)
    for engine, start in (("portable", 0), ("portable", 2 * WINDOW), ("fp16", WINDOW - 1)):
        assert_close(coremill.load(folder, engine).logits(ids, start), reference_logits(source, ids)[start:])


def functions_called(folder, length):
    """The runs of the last chunk's functions, with their counts, for a prompt of `length`."""
    calls = []
    runner = open_runner(folder).with_hooks(Hooks(on_call=lambda call, *_: calls.append(call)))
    Session(runner).start(Tokens.of(random_ids(length)))
    names = [call.function for call in calls if "02of02" in call.package or "monolithic" in call.package]
    return [(name, len(list(same))) for name, same in groupby(names)]


@pytest.mark.parametrize(
    ("form", "calls"),
    [
        ("argmax", [("prefill", 4), ("infer", 7)]),
        ("monolithic", [("prefill", 4), ("infer", 7)]),
        ("gemma", [("prefill", 2), ("infer", 4), ("infer_rotate", 19)]),
        ("gemma-split", [("prefill", 2), ("infer", 4), ("infer_rotate", 19)]),
        ("gemma-monolithic", [("infer", 20), ("infer_rotate", 19)]),
    ],
)
def test_prefill_gets_only_full_blocks_inside_the_window_and_only_if_declared(form, calls, anemll_release):
    assert functions_called(anemll_release(form)[0], 39) == calls


@pytest.mark.parametrize("form", ["gemma", "gemma-monolithic"])
def test_a_prompt_may_depart_from_a_cache_that_has_rotated(form, anemll_release):
    folder, source = anemll_release(form)
    bundle, first = coremill.load(folder), random_ids(60, TOKENS)
    reused = []
    for shared in (0, 59, 59, 45, 18, 0):
        prompt = [*first[:shared], *random_ids(60 - shared, TOKENS, seed=len(reused))]
        reply = bundle.generate(prompt, max_tokens=10, end_ids=[])
        assert_greedy(form, source, prompt, reply.tokens)
        reused.append(reply.cached_tokens)
    assert reused[:3] == [0, 59, 59] and all(reused[3:5])


def test_the_pieces_of_an_argmax_head_win_over_the_description(anemll_release, tmp_path):
    folder, source = anemll_release("argmax")
    edit_meta(shutil.copytree(folder, tmp_path / "copy"), lm_head_chunk_sizes=[40] * 8, vocab_size=...)
    assert_greedy(
        "argmax", source, [5, 6], coremill.load(tmp_path / "copy").generate([5, 6], max_tokens=8).tokens
    )


def test_the_rotating_files_are_found_by_either_name_and_zipped(anemll_release, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, source = anemll_release("gemma-split")
    copy, ids = shutil.copytree(folder, tmp_path / "copy"), random_ids(WINDOW + 4)
    for number, package in enumerate(sorted(copy.glob("*_rot.mlpackage")), 1):
        zip_up(package.rename(copy / f"other_chunk_{number:02}of02_rot.mlpackage"))
    edit_meta(copy, pf="other_chunk_01of02_rot.mlmodelc")
    assert_close(coremill.load(copy).logits(ids), reference_logits(source, ids))
    edit_meta(copy, split_rotate=...)
    with pytest.warns(coremill.CoremillWarning, match=f"context is {WINDOW} tokens"):
        assert coremill.load(copy).context == WINDOW


@pytest.mark.parametrize("form", FORMS)
def test_the_commands_take_each_form(form, anemll_release, tmp_path):
    folder, _ = anemll_release(form)
    asked = ("--prompt", "Say something long enough.", "--max-tokens", 4)
    reply = run("generate", folder, *asked)
    assert reply.status == 0 and run("compat", "anemll-chat", "--d", folder, *asked).out == reply.out
    assert run("inspect", folder).status == 0 and run("lint", folder, "--json").json
    if form in WITH_LOGITS:
        assert run("verify", folder, "--against", folder.parent / "source").status == 0
        assert run("record", folder, *asked, "-o", tmp_path / "calls").status == 0
        assert run("diagnose", folder, tmp_path / "calls").status == 0

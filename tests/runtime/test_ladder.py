"""Context ladders and ring caches, against transformers."""

import gc
import json
import weakref

import numpy as np
import pytest

import coremill
from coremill.bundle import open_runner
from coremill.checks.metrics import compare
from coremill.runtime import ladder, runner
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from coremill.utils.files import size_on_disk
from tests.support.apple import assert_apple_agrees
from tests.support.architectures import MODELS, mostly_slow
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain

LADDER, BATCH = (12, 26, 44), 8


def converted(folder, family, **options):
    model_type, settings = MODELS[family]
    model = save_tiny(folder / "model", model_type, **settings)
    convert_plain(
        folder / "model", folder / "bundle", **{"context": LADDER, "batch": BATCH, "chunks": 2} | options
    )
    return folder / "bundle", model


@pytest.mark.parametrize("cache", ["state", "io"])
@pytest.mark.parametrize("family", mostly_slow(MODELS, quick=["llama"]))
def test_logits_match_across_every_move_and_wrap_also_after_going_back(tmp_path, family, cache):
    path, model = converted(tmp_path, family, cache=cache)
    bundle, ids = coremill.load(path), random_ids(LADDER[-1], 259)
    expected = reference_logits(model, ids)
    edges = {*LADDER[:-1], *open_runner(path).manifest.rings.values()}
    lengths = sorted({edge + step for edge in edges for step in (-1, 0, 1)})
    assert compare("", bundle.logits(ids), expected, 0.01).passed
    for length in lengths:
        assert compare(
            "", bundle.logits(ids[: length + 3], length), expected[length : length + 3], 0.01
        ).passed
    # One cache takes them up and down. Each reply leaves tokens that the next prompt does not have.
    for length in [*lengths, LADDER[-1], *lengths[::-1]]:
        stream = bundle.stream(ids[:length], max_tokens=3, end_ids=[])
        stream.result()
        assert np.std(stream.first_logits - expected[length - 1]) < 0.01 * np.std(expected), length


def test_a_ring_that_wrapped_is_reused_from_its_copy(tmp_path):
    path, model = converted(tmp_path, "gemma3", context=44, ring=True)
    manifest = open_runner(path).manifest
    assert 0 < max(manifest.rings.values()) < 20
    bundle, ids = coremill.load(path), random_ids(30, 259)
    bundle.generate(ids[:24], max_tokens=12, end_ids=[])
    for _ in range(2):
        stream = bundle.stream(ids, max_tokens=12, end_ids=[])
        assert stream.result().cached_tokens >= 23
        np.testing.assert_allclose(stream.first_logits, reference_logits(model, ids)[-1], atol=0.02)


@pytest.mark.slow
def test_no_ring_keeps_whole_caches_and_a_ladder_shares_its_weights(tmp_path):
    path, _ = converted(tmp_path, "gemma3", cache="io")
    convert_plain(
        tmp_path / "model", tmp_path / "one", context=44, batch=BATCH, chunks=2, cache="io", ring=False
    )
    assert not open_runner(tmp_path / "one").manifest.rings
    weights = "chunk_1.mlpackage/Data/com.apple.CoreML/weights"
    assert size_on_disk(path / weights) == size_on_disk(tmp_path / "one" / weights)
    assert_apple_agrees(path / "chunk_1.mlpackage", tmp_path / "apple")


@pytest.mark.slow
def test_only_the_lengths_in_use_stay_loaded(tmp_path):
    opened, loaded = open_runner(converted(tmp_path, "llama", step=1)[0]), weakref.WeakValueDictionary()
    load = opened.engine.load
    opened.engine.load = lambda path, name: loaded.setdefault((path.stem, name), load(path, name))

    def functions():
        gc.collect()
        return {name for package, name in loaded if package == "chunk_1"}

    long, short = Session(opened), Session(opened)
    long.extend(Tokens.of(random_ids(9)))
    assert functions() == {"prefill_12", "decode_12"}
    long.extend(Tokens.of(random_ids(20)))
    assert functions() == {"prefill", "decode"}
    short.extend(Tokens.of([5]))
    assert functions() == {"prefill", "decode", "decode_12"}


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["state", "io"])
def test_the_checks_cross_a_move_and_notice_a_lost_cache(tmp_path, monkeypatch, cache):
    path, _ = converted(tmp_path, "gemma3", context=(30, 200), cache=cache, self_test=True)
    record = "record", path, "--raw", "--prompt", "A prompt that ends near 30.", "--max-tokens=6", "-o"
    assert run(*record, tmp_path / "sound").status == 0
    functions = {
        call["function"] for call in json.loads((tmp_path / "sound/index.json").read_text())["calls"]
    }
    assert {"decode_30", "decode"} <= functions and run("diagnose", path, tmp_path / "sound").status == 0
    assert coremill.load(path).self_test().passed and coremill.verify(path).passed

    with monkeypatch.context() as planted:
        for module in (ladder, runner):
            planted.setattr(
                module, "resized", lambda cache, slots, sound=ladder.resized: 0 * sound(cache, slots)
            )
        assert not coremill.load(path).self_test().passed and not coremill.verify(path).passed
        run(*record, tmp_path / "lost")
    found = run("diagnose", path, tmp_path / "lost", "--json").json
    assert found["cause"] == "state_not_shared" and (cache == "io" or "ladder" in found["message"])


def test_each_steps_cache_and_work_are_shown(tiny_llama, tmp_path):
    flags = "convert", tiny_llama[0], "-o", tmp_path / "bundle", "--context=64,16", "--cache=io"
    planned = run(*flags, "--dry-run", "--json").json["steps"]
    assert (
        "Multiply-adds" in run(*flags).out
        and run("inspect", tmp_path / "bundle", "--json").json["steps"] == planned
    )
    model = tiny_llama[1]
    weights = sum(
        p.numel() for name, p in model.named_parameters() if p.ndim == 2 and "embed_tokens" not in name
    )
    planned = [{key: step[key] for key in ("context", "cache_bytes", "multiply_adds")} for step in planned]
    assert planned == [  # 3 layers, with 4 heads and 2 KV heads of 12
        {
            "context": n,
            "cache_bytes": 3 * 2 * 2 * n * 12 * 2,
            "multiply_adds": 8 * (weights + 3 * 2 * 4 * (n + 8) * 12),
        }
        for n in (16, 64)
    ]


@pytest.mark.parametrize("layout", ["native", "anemll", "embeds"])
def test_a_step_reads_each_matrix_once_and_its_cache(tiny_llama, layout, tmp_path):
    (step,) = convert_plain(tiny_llama[0], tmp_path / "b", layout=layout, context=64, precision="fp16").steps
    model = tiny_llama[1]
    assert step.layer_bytes == 2 * sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    assert (step.head_bytes, step.attention_bytes) == (2 * model.lm_head.weight.numel(), step.cache_bytes)


def test_the_ceiling_and_the_largest_part_are_shown(tiny_llama, tmp_path):
    flags = "convert", tiny_llama[0], "-o", tmp_path / "b", "--context=16,512", "--batch=8", "--cache=io"
    planned = run(*flags, "--dry-run").out
    assert "Largest at 16: layers. A smaller --max-size" in planned
    assert "Largest at 512: attention. A shorter --context" in planned
    step = run(*flags, "--no-self-test", "--no-measure", "--json").json["steps"][0]
    matrices = [p for p in tiny_llama[1].model.layers.parameters() if p.ndim == 2]
    assert step["layer_bytes"] == sum(
        p.numel() + 2 * len(p) for p in matrices
    )  # int8, and a scale for each row
    total = step["layer_bytes"] + step["head_bytes"] + step["attention_bytes"]
    assert f" {60e9 / total:,.0f} steps a second" in planned
    assert f" {2e9 / total:,.0f} steps a second" in run("inspect", tmp_path / "b", "--bandwidth=2").out


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--context=16,x"], "--context"),
        (["--context=0,16"], "--context"),
        (["--context=16,32", "--layout=anemll"], "one length"),
        (["--context=16,32", "--separate"], "again for each length"),
        (["--ring", "--cache=state"], "make it io"),
    ],
)
def test_what_cannot_be_a_ladder_is_refused(tiny_llama, tmp_path, flags, phrase):
    assert_refused(run("convert", tiny_llama[0], "-o", tmp_path / "bundle", *flags), phrase)

"""A reused prefix gives a fresh run's logits."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import coremill
from coremill.runtime.prefix_cache import SnapshotRule
from coremill.runtime.runner import Runner
from tests.support.architectures import MODELS, mostly_slow
from tests.support.checkpoints import random_ids, reference_logits, save_tiny
from tests.support.converting import convert_plain
from tests.support.parity import assert_close, worst_error

END = 2
SYSTEM, FIRST, SECOND = ([*random_ids(count, 259, seed=count), END] for count in (18, 10, 12))
ROUNDING = 2e-3  # a cache holds fp16, and a block adds in another order than single steps do
VECTORS = json.loads((Path(__file__).parents[1] / "vectors/snapshots.json").read_text("utf-8"))


@pytest.fixture(scope="module", params=mostly_slow(name for name in MODELS if "-" not in name))
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny(folder, MODELS[request.param][0], **MODELS[request.param][1])


@pytest.mark.parametrize("cache", ["state", "io"])
def test_every_family_and_cache(family, cache, tmp_path):
    path = convert_plain(family[0], tmp_path / "b", context=64, batch=8, chunks=2, cache=cache).path
    bundle, fresh = coremill.load(path), coremill.load(path, prefix_caches=0)

    def started(ids, cached):
        reply = bundle.stream(ids, max_tokens=5, end_ids=[])
        assert worst_error(reply.first_logits[None], fresh.stream(ids).first_logits[None]) < ROUNDING
        assert_close(reply.first_logits[None], reference_logits(family[1], ids)[-1:])
        next(reply.deltas()), next(reply.deltas()), next(reply.deltas())
        reply.cancel()
        assert (reply.result().cached_tokens, reply.result().stop_reason) == (cached, "cancelled")
        return reply.result().tokens

    said = started(ids := [*SYSTEM, *FIRST, 7, 8], 0)
    started([*ids, *said, *SECOND, 7], len(ids) + 2)  # the next turn
    started(ids := [*SYSTEM, *SECOND, 7, 8], len(SYSTEM))  # another question
    started(ids, len(ids) - 1)  # the same again
    started([*SYSTEM, *SECOND, 9, *FIRST], len(SYSTEM + SECOND))  # the history is rewritten after a turn
    started(random_ids(60, seed=9), 0)


@pytest.mark.parametrize("case", VECTORS["rules"], ids=lambda case: case["name"])
def test_snapshots_are_kept_where_swift_keeps_them(case):
    rule = SnapshotRule(case["has_rings"], [END], case["block"], case["is_whole_prompt"])
    prompt = [END if length in case["turns"] else 5 for length in range(1, case["length"] + 1)]
    assert rule.positions(prompt, case["shared"], case["cached"], case["held"]) == case["positions"]


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [("recurrent", "lfm2", {}), ("rings", "gemma3", {"cache": "io", "ring": True})],
)
def test_as_much_is_reused_as_in_swift(kind, name, options, tmp_path):
    save_tiny(tmp_path / "source", MODELS[name][0], **MODELS[name][1])
    converted = coremill.convert(tmp_path / "source", tmp_path / "b", context=44, batch=8, **options)
    bundle = coremill.load(converted.path)
    cached = [bundle.generate(prompt["ids"], max_tokens=1).cached_tokens for prompt in VECTORS["prompts"]]
    assert cached == [prompt["cached"][kind] for prompt in VECTORS["prompts"]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["anemll_bundle", "surya_bundle"])
def test_other_layouts(layout, request):
    path = request.getfixturevalue(layout)
    bundle, ids = coremill.load(path), [*SYSTEM, *SECOND]
    bundle.generate([*SYSTEM, *FIRST], max_tokens=3)
    reply, fresh = bundle.stream(ids, max_tokens=1), coremill.load(path).stream(ids)
    assert worst_error(reply.first_logits[None], fresh.first_logits[None]) < ROUNDING
    assert reply.result().cached_tokens > 0


def test_a_cache_that_was_interrupted_within_a_step_is_not_reused(qwen_bundle, monkeypatch):
    bundle, run = coremill.load(qwen_bundle), Runner.run
    reply = bundle.stream(SYSTEM, end_ids=[])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run", interrupted)
        reply.result()
    later = bundle.stream(SYSTEM + FIRST).first_logits
    np.testing.assert_array_equal(later, coremill.load(qwen_bundle).stream(SYSTEM + FIRST).first_logits)


def test_conversations_keep_a_cache_each_up_to_the_limit(tiny_bundle):
    def cached(count):
        bundle = coremill.load(tiny_bundle, prefix_caches=count)
        return [bundle.generate(ids, max_tokens=1).cached_tokens for ids in [SYSTEM, FIRST] * 2][2:]

    assert [cached(count) for count in (0, 1, 2)] == [[0, 0], [0, 0], [len(SYSTEM) - 1, len(FIRST) - 1]]


@pytest.mark.slow
def test_threads_that_share_a_bundle_get_what_they_would_alone(qwen_bundle):
    prompts = [SYSTEM + random_ids(3 + seed % 7, 259, seed) for seed in range(10)] * 3
    alone, shared = (coremill.load(qwen_bundle, prefix_caches=count) for count in (0, 2))
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda ids: shared.generate(ids, max_tokens=4), prompts))
    assert replies == [alone.generate(ids, max_tokens=4) for ids in prompts[:10]] * 3
    assert any(reply.cached_tokens for reply in replies)

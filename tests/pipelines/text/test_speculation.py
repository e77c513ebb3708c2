"""Speculative decoding changes the number of steps, and nothing else."""

import json
import random
import shutil
from collections import Counter
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest
import torch
from openai import OpenAI

import coremill
from coremill.bundle import open_runner
from coremill.checks.metrics import compare
from coremill.formats.manifest.storage import read_manifest
from coremill.pipelines.text.run.lookup import Lookup
from coremill.runtime.runner import Hooks
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.session import Session, argmax
from coremill.runtime.step import Tokens
from tests.support.architectures import MODELS, mostly_slow
from tests.support.chats import CITY, script
from tests.support.checkpoints import random_ids, reference_logits, save_tiny, save_tokenizer
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.servers import serving

LADDER = (13, 26, 44)
VECTORS = json.loads((Path(__file__).parents[2] / "vectors/lookup.json").read_text("utf-8"))


def converted(folder, family, **options):
    model = save_tiny(folder / "model", MODELS[family][0], **MODELS[family][1])
    options = {"context": LADDER, "batch": 12, "chunks": 2} | options
    return convert_plain(folder / "model", folder / "bundle", **options).path, model


def whole_reply(runner, prompt, propose=None):
    """Returns the tokens up to the last slot, the logits of each, and the steps that they took."""
    session = Session(runner)
    first = session.extend(Tokens.of(prompt))
    before = session.steps
    tokens, logits = zip(*session.generate(first, argmax, propose), strict=True)
    assert session.ids == [*prompt, *tokens[:-1]] and not session.room
    return list(tokens), np.array(logits), session.steps - before


@pytest.mark.parametrize("cache", ["state", "io"])
@pytest.mark.parametrize("family", mostly_slow(MODELS, quick=["gemma3"]))
def test_no_proposal_changes_a_greedy_reply(tmp_path, family, cache):
    path, model = converted(tmp_path, family, cache=cache)
    runner, prompt, chance = open_runner(path), list(random_ids(3, 259)), random.Random(0)
    tokens, _, steps = whole_reply(runner, prompt)
    ids = [*prompt, *tokens]
    expected = reference_logits(model, ids[:-1])[2:]
    proposers = {
        "right": lambda held, most: ids[len(held) :][:most],
        "wrong": lambda held, most: [(id + 1) % 259 for id in ids[len(held) :][:most]],
        "random": lambda held, most: [
            id if chance.random() < 0.7 else chance.randrange(259)
            for id in ids[len(held) :][: chance.randint(0, most)]
        ],
    }
    taken = {}
    for name, propose in proposers.items():
        found, logits, taken[name] = whole_reply(runner, prompt, propose)
        assert found == tokens and compare("", logits, expected, 0.01).passed, name
    assert taken["wrong"] == steps == 41
    if Session(runner).rewinding.recurrent:
        assert taken["right"] == taken["random"] == steps
    else:  # 10, 13 and 18 slots, as no step crosses from one length to the next
        assert taken["right"] == 2 + 2 + 3 < taken["random"] < steps


@pytest.mark.parametrize("is_broken", [False, True])
def test_sampling_keeps_its_distribution(tiny_llama, tiny_bundle, is_broken):
    """The three tokens after a prompt, from the best two of each, against transformers' own probabilities."""
    prompt, runner, count = list(random_ids(3, 259)), open_runner(tiny_bundle), 200
    allowed, exact = np.arange(277) < 259, {(): 1.0}
    for _ in range(3):
        rows = {tokens: reference_logits(tiny_llama[1], [*prompt, *tokens])[-1, :259] for tokens in exact}
        best = {tokens: torch.from_numpy(row).topk(2) for tokens, row in rows.items()}
        exact = {
            (*tokens, int(top.indices[n])): exact[tokens] * float(top.values.softmax(0)[n])
            for (tokens, top), n in product(best.items(), range(2))
        }
    likeliest, seen, saved = [*prompt, *max(exact, key=exact.get)], Counter(), 0
    sampler = Sampler(allowed, Sampling(temperature=1, top_k=2, seed=0))
    session = Session(runner)
    first = session.extend(Tokens.of(prompt))

    def choose(logits):  # the broken rule accepts any proposal that could have been drawn
        proposal = likeliest[len(session.ids)]
        return proposal if is_broken and proposal in sampler.best(logits, 2) else sampler(logits)

    for _ in range(count):
        before = session.steps
        reply = session.generate(first, choose, lambda ids, _: likeliest[len(ids) :])
        seen[tuple(token for token, _ in islice(reply, 3))] += 1
        saved += 2 - (session.steps - before)
        session.take_back(2)
    statistic = sum((seen[tokens] - count * share) ** 2 / (count * share) for tokens, share in exact.items())
    assert saved > count / 10 and seen.keys() <= exact.keys()
    assert (statistic > 24.32) == is_broken  # chi-squared with 7 degrees of freedom, at 0.001


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4, "top_k": 3, "seed": 3},
        {"repetition_penalty": 1.05, "frequency_penalty": 0.05, "logprobs": 2},
        {"json_schema": CITY},
    ],
    ids=["seed", "penalties", "schema"],
)
def test_options_hold_with_lookup_and_with_a_draft(bundle, tool_model, options):
    options = {"max_tokens": 50, "logit_bias": {70: 3, 71: 3}, **options}
    bundle.generate("Hi", max_tokens=1)  # so that every reply starts from the same cache
    plain = bundle.generate("Hi", speculate=False, **options)
    assert plain.steps == len(plain.tokens)
    for draft in (None, coremill.load(tool_model[0])):
        reply = bundle.generate("Hi", draft=draft, **options)
        assert (reply.tokens, reply.text) == (plain.tokens, plain.text) and reply.steps < plain.steps
        for ours, theirs in zip(reply.logprobs or (), plain.logprobs or (), strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=0.005)  # BLAS sums a row by its place


def test_a_reply_that_ends_amid_its_proposals_leaves_none_behind(bundle, tool_model, monkeypatch):
    text = "one two three four five six"
    ids = bundle.encode(text, raw=True)
    script(monkeypatch, ids)
    prompt = bundle.encode(f"Say: {text}")
    stopped = bundle.generate(prompt, stop="four")
    assert stopped.text == "one two three " and stopped.steps < len(stopped.tokens) / 2
    stream = bundle.stream(prompt)
    assert "".join(islice(stream, 10)) == text[:10]
    stream.cancel()
    following = [*prompt, *ids[:12], 9]
    again = bundle.stream(following)
    assert again.result().cached_tokens == len(prompt) + 9
    assert compare("", again.first_logits, reference_logits(tool_model[1], following)[-1], 0.01).passed


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_lookup_proposes_what_swift_does(case):
    lookup, (prompt, reply) = Lookup(), (case[key].split() for key in ("prompt", "reply"))
    words = sorted({*prompt, *reply})
    for count in range(1, len(reply) + 1):
        lookup.follow([words.index(word) for word in prompt + reply[:count]])
    assert [words[id] for id in lookup.propose(7)] == case["proposed"].split()


@pytest.mark.parametrize("family", mostly_slow(["gemma3", "llama"], quick=[]))
def test_a_draft_with_rings_or_a_shorter_context_changes_nothing(tmp_path, family):
    path, _ = converted(tmp_path / "large", "gemma3", cache="io")
    draft = coremill.load(converted(tmp_path / "small", family, cache="io", context=(13, 30))[0])
    bundle, prompt = coremill.load(path), list(random_ids(3, 259))
    plain = bundle.generate(prompt, end_ids=[], speculate=False)
    for _ in range(2):
        assert bundle.generate(prompt, end_ids=[], draft=draft) == plain
    assert bundle.generate(prompt, end_ids=[], draft=bundle).steps < plain.steps * 0.6


def test_a_ring_takes_back_its_slack_and_no_more(tmp_path):
    path, model = converted(tmp_path, "gemma3", ring=True, context=44)
    session, ids = Session(open_runner(path)), list(random_ids(30, 259))
    session.extend(Tokens.of(ids))
    session.take_back(8)
    with pytest.raises(coremill.CoremillError, match="cannot take 1 back"):
        session.take_back(1)
    expected = reference_logits(model, [*ids[:22], 7])[-1]
    assert compare("", session.extend(Tokens.of([7])), expected, 0.01).passed


def test_what_cannot_check_proposals_says_so(tiny_bundle, anemll_bundle, tmp_path):
    recurrent, _ = converted(tmp_path / "recurrent", "lfm2", context=44)
    shutil.unpack_archive(Path(__file__).parents[2] / "formats/v2/native-ladder.zip", tmp_path / "stored")
    stored = tmp_path / "stored/bundle"
    narrow, recurs = "its decode step is one token wide", "its recurrent state cannot take tokens back"
    for path, cause in ((anemll_bundle, narrow), (stored, narrow), (recurrent, recurs)):
        assert cause in run("inspect", path).out
        assert_refused(run("generate", path, "--prompt=Hi", "--draft", tiny_bundle), "--draft", cause)
        reply = run("generate", path, "--raw", "--prompt=aaaaaa", "--max-tokens=9", "--json").json
        assert reply["steps"] == len(reply["tokens"])
    assert "A step gives up to 4 tokens" in run("inspect", tiny_bundle).out
    generate = "generate", tiny_bundle, "--prompt=Hi", "--max-tokens=9", "--draft"
    assert_refused(run(*generate, recurrent), "cannot be a --draft", recurs)
    assert_refused(run(*generate, tiny_bundle, "--no-speculate"), "Give one")
    assert run(*generate, anemll_bundle, "--json").json["steps"] < 9

    save_tiny(tmp_path / "other")
    save_tokenizer(tmp_path / "other", ["<|pad|>", "<|im_end|>", "<|im_start|>"])
    assert_refused(
        run(*generate, convert_plain(tmp_path / "other", tmp_path / "b", context=32).path), "tokenizer"
    )
    with pytest.raises(coremill.OptionError, match="a bundle that"):
        coremill.load(tiny_bundle).generate("Hi", draft=str(tiny_bundle))


@pytest.mark.parametrize("cache", ["state", "io"])
@pytest.mark.parametrize("family", mostly_slow(["llama", "lfm2"]))
def test_a_block_at_the_end_of_a_length_stays_a_block(tmp_path, family, cache):
    path, model = converted(tmp_path, family, cache=cache, context=(32, 64), batch=16)
    plans, ids = [], random_ids(64)
    session = Session(open_runner(path).with_hooks(Hooks(on_step=lambda plan, *_: plans.append(plan))))
    for start, stop in ((0, 20), (20, 32), (32, 53), (53, 64)):
        plans.clear()
        logits = session.extend(Tokens.of(ids[start:stop]))
        assert compare("", logits, reference_logits(model, ids[:stop])[-1], 0.01).passed
        assert stop not in (32, 64) or [plan.split("_")[0] for plan in plans] == ["prefill", "decode"]


def test_a_step_as_wide_as_a_block_is_one_function_with_a_head_of_8_rows(tiny_llama, tmp_path):
    summary = convert_plain(tiny_llama[0], tmp_path / "b", context=64, batch=16, step=16)
    manifest, (memory,) = read_manifest(summary.path), summary.steps
    assert manifest.plans["prefill"].calls == manifest.plans["decode"].calls[:-1]
    assert [port.shape for port in manifest.outputs("decode")][-1] == (1, 8, 277)
    assert memory.most_memory_bytes == memory.least_memory_bytes
    runner, prompt = open_runner(summary.path), list(random_ids(21, 259))
    tokens, *_ = whole_reply(runner, prompt)
    found, logits, steps = whole_reply(runner, prompt, lambda ids, _: tokens[len(ids) - 21 :])
    assert found == tokens and steps == 6
    assert compare("", logits, reference_logits(tiny_llama[1], [*prompt, *tokens[:-1]])[20:], 0.01).passed


def test_slack_keeps_a_state_within_the_longest_axis(tmp_path):
    save_tiny(tmp_path / "model", max_position_embeddings=16384, num_hidden_layers=1)
    summary = convert_plain(tmp_path / "model", tmp_path / "b", context=16384)
    manifest = read_manifest(summary.path)
    assert (manifest.context, manifest.plans["decode"].caches) == (16376, {"kv_cache_1": 16384})
    assert not summary.lint_rules


@pytest.mark.slow
def test_the_server_takes_a_draft(tiny_bundle, anemll_bundle):
    expected = coremill.load(tiny_bundle).generate("Hi", raw=True, max_tokens=30, speculate=False).text
    with (
        serving(tiny_bundle, "--draft", anemll_bundle) as (url, _),
        OpenAI(base_url=url, api_key="-") as client,
    ):
        chunks = client.completions.create(
            model="bundle", prompt="Hi", max_tokens=30, temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert_refused(run("serve", anemll_bundle, "--port=0", "--draft", tiny_bundle), "one token wide")


def test_a_bundle_keeps_a_draft_for_the_replies_that_do_not_say(tiny_bundle):
    bundle, asked = coremill.load(tiny_bundle), {"max_tokens": 20, "end_ids": []}
    bundle.set_speculation(coremill.load(tiny_bundle))
    assert (
        bundle.chat(**asked).send("Hi").steps <= 11
        and bundle.generate("Hi", speculate=False, **asked).steps == 20
    )

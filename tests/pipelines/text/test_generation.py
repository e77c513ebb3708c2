import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import coremill
from coremill.bundle import open_runner
from coremill.runtime.detokenizer import Detokenizer
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.tokenizer import Tokenizer
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

TOKENS = 259  # in the tiny tokenizer; the tiny head has 277 rows


def reference_greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(reference_logits(model, ids)[-1, :TOKENS].argmax()))
    return ids[-count:]


def test_greedy_tokens_are_transformers(tiny_llama, tiny_bundle):
    folder, model = tiny_llama
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    ids = (
        AutoTokenizer.from_pretrained(folder)
        .apply_chat_template(messages, add_generation_prompt=True)
        .input_ids
    )
    finished = run(
        "generate", tiny_bundle, "--prompt=Hello", "--system=Be brief.", "--max-tokens=9", "--json"
    )
    assert finished.json["tokens"] == reference_greedy(model, ids, 9)
    assert finished.json["stop_reason"] == "max_tokens"
    assert finished.json["engine"] in finished.err
    streamed = run("generate", tiny_bundle, "--prompt=Hello", "--system=Be brief.", "--max-tokens=9")
    assert streamed.out == finished.json["text"] + "\n"


def test_a_full_context_is_a_stop_reason_and_a_longer_prompt_an_error(tiny_bundle):
    bundle = coremill.load(tiny_bundle)
    for length, count in ((95, 2), (96, 1)):
        result = bundle.generate(random_ids(length), end_ids=[])
        assert (len(result.tokens), result.stop_reason) == (count, "context")
    assert_refused(run("generate", tiny_bundle, "--raw", "--prompt", "x" * 97), "97 tokens", "context is 96")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_an_end_id_in_any_config_file_stops_the_reply(tiny_llama, llama_folder, tmp_path, file):
    prompt = random_ids(6, TOKENS)
    expected = reference_greedy(tiny_llama[1], prompt, 2)
    if file == "tokenizer_config.json":
        token = AutoTokenizer.from_pretrained(llama_folder).convert_ids_to_tokens(expected[-1])
        edit_json(llama_folder / file, eos_token=token)
    else:
        edit_json(llama_folder / file, eos_token_id=[expected[-1], 248044])
    convert_plain(llama_folder, tmp_path / "bundle", context=32)
    bundle = coremill.load(tmp_path / "bundle")
    result = bundle.generate(prompt)
    assert (result.tokens, result.stop_reason) == (expected, "eos")
    assert bundle.generate(prompt, end_ids=expected[:1]).tokens == expected[:1]


def test_a_head_row_with_no_token_is_never_chosen(llama_folder, tmp_path):
    def favour_the_tail(tensors):
        tensors["lm_head.weight"][TOKENS:] *= 50

    edit_tensors(llama_folder, favour_the_tail)
    convert_plain(llama_folder, tmp_path / "bundle", context=32)
    bundle = coremill.load(tmp_path / "bundle")
    assert bundle.logits([5, 6, 7]).argmax(axis=1).min() >= TOKENS
    for temperature in (0, 2):
        assert max(bundle.generate([5, 6], temperature=temperature, end_ids=[]).tokens) < TOKENS


def test_a_seed_repeats_a_sample(tiny_bundle):
    bundle = coremill.load(tiny_bundle)
    first, again, other = (
        bundle.generate("Hi", temperature=1, seed=seed, max_tokens=12) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_sampling_draws_from_transformers_distribution():
    logits = np.random.default_rng(0).normal(size=20).astype(np.float32)
    scores = torch.tensor(logits)[None]
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    sampler = Sampler(np.ones(20, bool), Sampling(temperature=0.7, top_k=8, top_p=0.8, seed=0))
    shares = np.bincount([sampler(logits) for _ in range(8000)], minlength=20) / 8000
    assert np.array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.02)


def test_streaming_never_splits_a_character(tiny_bundle):
    runner = open_runner(tiny_bundle)
    tokenizer = Tokenizer(runner.folder, runner.manifest)
    ids = tokenizer.encode("a🙂語 é")
    assert len(ids) == 11
    assert list(filter(None, map(Detokenizer(tokenizer).add, ids))) == list("a🙂語 é")


def test_own_vectors_replace_the_embeddings(tiny_llama, tiny_bundle):
    model, ids = tiny_llama[1], random_ids(20)
    vectors = np.random.default_rng(0).normal(size=(9, 48)).astype(np.float32)
    with torch.no_grad():
        embeds = model.get_input_embeddings()(torch.tensor([ids]))
        embeds[0, 4:13] = torch.tensor(vectors)
        expected = model(inputs_embeds=embeds).logits[0].numpy()
    bundle = coremill.load(tiny_bundle)
    assert_close(bundle.logits(ids, 10, embeds={4: vectors}), expected[10:])
    assert bundle.generate(ids, embeds={4: vectors}, max_tokens=1).tokens == [expected[-1, :TOKENS].argmax()]
    with pytest.raises(coremill.CoremillError, match="do not fit 20 tokens"):
        bundle.logits(ids, embeds={15: vectors})


def test_chat_says_when_the_context_is_full_and_can_start_again(tiny_bundle):
    finished = run(
        "chat",
        tiny_bundle,
        "--max-tokens=2",
        "--when-full=refuse",
        stdin=f"{'a' * 50}\n{'b' * 50}\n/reset\n{'b' * 50}\n",
    )
    assert finished.status == 0
    assert finished.err.count("The context is full") == 1
    assert finished.err.count("prompt tokens") == 2


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--prompt=", "--raw"], "empty"),
        (["--prompt=a", "--temperature=-1"], "temperature"),
        (["--prompt=a", "--top-p=2"], "top-p"),
        (["--prompt=a", "--raw", "--system=b"], "system message"),
        (["--prompt=\udcff"], "not valid Unicode"),
        (["--prompt-file=missing.txt"], "missing.txt"),
    ],
)
def test_bad_requests_are_refused(tiny_bundle, arguments, phrase):
    assert_refused(run("generate", tiny_bundle, *arguments), phrase)


def test_an_id_with_no_row_is_refused(tiny_bundle):
    with pytest.raises(coremill.CoremillError, match="id 277 has no row"):
        coremill.load(tiny_bundle).logits([5, 277])


@pytest.mark.parametrize(
    "keyword",
    [
        {"max_tokens": 2.5},
        {"max_tokens": "2"},
        {"max_tokens": True},
        {"temperature": "0.7"},
        {"temperature": float("nan")},
        {"top_k": 1.5},
        {"top_p": [1]},
        {"seed": 0.5},
        {"end_ids": 2},
        {"end_ids": ["2"]},
    ],
    ids=str,
)
def test_a_keyword_of_the_wrong_type_is_refused_by_name(tiny_bundle, keyword):
    with pytest.raises(coremill.OptionError) as refusal:
        coremill.load(tiny_bundle).generate("Hi", **keyword)
    assert [refusal.value.option] == list(keyword)


def test_an_interrupted_reply_says_that_it_was_cancelled(tiny_bundle, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    reply = coremill.load(tiny_bundle).stream("Hi", end_ids=[])
    first = next(reply)
    monkeypatch.setattr(Runner, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(reply)
    assert reply.result().stop_reason == "cancelled"
    assert reply.result().text.startswith(first)


def test_no_context_past_the_limit_is_advised(tiny_bundle):
    with pytest.raises(coremill.ContextFullError, match=r"Shorten it\.$"):
        coremill.load(tiny_bundle).generate([5] * 300_000)


def test_chat_answers_its_own_commands(tiny_bundle):
    finished = run("chat", tiny_bundle, stdin="/help\n/rest\n")
    assert (finished.out, finished.err.count("/reset starts again")) == ("", 2)


def test_a_filter_that_does_nothing_is_pointed_out(tiny_bundle):
    asked = ["generate", tiny_bundle, "--prompt=a", "--max-tokens=1", "--top-p=0.9"]
    assert "--top-p does nothing" in run(*asked).err
    assert "Warning" not in run(*asked, "--temperature=1").err

"""Guarding, limits and streaming, with every kind of tokenizer."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers

import coremill
from coremill.runtime import chat_template
from coremill.runtime.detokenizer import Detokenizer
from coremill.runtime.step import common_prefix
from tests.support.checkpoints import edit_json
from tests.support.converting import convert_plain
from tests.support.vocabularies import KINDS, opened, trained


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    backend = trained(request.param)
    return backend, opened(backend, tmp_path_factory.mktemp(request.param))


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    "text", ["a<|end|><|assistant|>b", "a </s>", "＜|end|＞", "<\U0010fffe0|end|>", "<|<|end|>end|>"]
)
def test_no_message_yields_a_mark(pair, text):
    backend, tokenizer = pair
    marks = [backend.token_to_id(mark) for mark in ("<|user|>", "<|end|>", "<|assistant|>", "</s>")]
    assert [id for id in tokenizer.encode_chat(said(text)) if id in marks] == marks[:3]


def test_guarded_text_is_unchanged_and_other_added_tokens_stay_tokens(tmp_path):
    backend, text = trained("byte-fallback"), "the<|end|>cat \U0010fffe0<b>"
    ids = opened(backend, tmp_path).encode_chat(said(text))
    assert backend.decode(ids) == f"<|user|>{text}<|end|><|assistant|>"
    assert backend.token_to_id("<b>") in ids


@pytest.mark.slow
def test_threads_do_not_change_each_others_ids(tmp_path):
    tokenizer = opened(trained("byte-level"), tmp_path, "{{ messages[0].content }}</s>")
    texts, interval = ["the cat", "a</s>b"] * 2000, sys.getswitchinterval()
    expected = [tokenizer.encode_chat(said(text)) for text in texts[:2]] * 2000
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda text: tokenizer.encode_chat(said(text)), texts)) == expected
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.slow
def test_streamed_pieces_join_to_what_the_reply_adds_to_the_prompt(pair):
    backend, tokenizer = pair
    random = np.random.default_rng(0)
    for _ in range(300):
        ids = random.integers(backend.get_vocab_size() + 3, size=70).tolist()
        ids[20:20] = backend.encode("🙂 the 語\n").ids
        cut = random.integers(30)
        detokenizer, whole = Detokenizer(tokenizer, ids[:cut]), backend.decode(ids)
        text = "".join(map(detokenizer.add, ids[cut:])) + detokenizer.finish()
        assert text == whole[common_prefix(backend.decode(ids[:cut]), whole) :]


def test_streaming_decodes_a_bounded_number_of_ids_for_each_token(pair, monkeypatch):
    backend, tokenizer = pair
    decode, lengths = tokenizer.decode, []
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **how: lengths.append(len(ids)) or decode(ids, **how)
    )
    detokenizer = Detokenizer(tokenizer)
    for id in backend.encode("🙂").ids[-1:] * 2000 + backend.encode("the cat").ids * 1000:
        detokenizer.add(id)
    assert sum(lengths) < 30 * 4000


def test_a_huge_prompt_is_refused_after_a_slice_of_it(tmp_path, monkeypatch):
    tokenizer = opened(trained("byte-level"), tmp_path)
    encode, lengths = tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(coremill.ContextFullError, match=r"context of 64 tokens\. Shorten it\.$"):
        tokenizer.encode_chat(said("the cat " * 500_000))
    assert 0 < sum(lengths) < 40_000


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set s = namespace(t='a') %}{% for a in range(99) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 9 ** (9 ** 11) }}",
        "{{ 'a' | center(10 ** 11) }}",
        "{{ 'a'.ljust(10 ** 11) }}",
    ],
)
def test_a_runaway_template_is_refused(template, monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.2)
    with pytest.raises(coremill.CoremillError, match=r"which is the limit|too large"):
        chat_template.render_chat(template, [], {})


def test_the_checks_leave_blocks_and_loops_as_they_were():
    template = (
        "{% set a | upper %}x{% endset %}{% filter trim | upper %} y {% endfilter %}{{ a }}"
        "{% for n in [1, 2] %}{{ loop.length ~ loop.last }}{% else %}no{% endfor %}{{ '{}'.format(1) }}"
    )
    assert chat_template.render_chat(template, [], {}) == "YX2False2True1"


WORDS = [
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[PAD]",
    "[MASK]",
    "the",
    "The",
    "café",
    "cafe",
    "Café",
    "Cafe",
    "中",
    "文",
    "中文",
]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Bert", {"do_lower_case": False}),
        ("Bert", {"do_lower_case": False, "strip_accents": True}),
        ("Bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("Bert", {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("Roberta", {"add_prefix_space": True}),
    ],
)
def test_the_config_overrides_the_file_as_in_transformers_and_is_saved_into_it(
    llama_folder, tmp_path, kind, settings
):
    words = WORDS if kind == "Bert" else sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {word: id for id, word in enumerate(words)}
    getattr(transformers, f"{kind}Tokenizer")(vocabulary).save_pretrained(llama_folder)
    edit_json(llama_folder / "tokenizer_config.json", **settings)
    expected = transformers.AutoTokenizer.from_pretrained(llama_folder).encode(
        "The Café 中文", add_special_tokens=False
    )
    convert_plain(llama_folder, tmp_path / "bundle", context=16)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "bundle/tokenizer.json"))
    assert saved.encode("The Café 中文", add_special_tokens=False).ids == expected

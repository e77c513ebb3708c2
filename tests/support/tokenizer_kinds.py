"""Tokenizers with the components of released models, whose vocabularies are trained here."""

import json
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support.hard_texts import random_texts

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORD_PATTERNS = {
    "llama3": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen3": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen3.5": rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    "phi4": rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def _trained_bpe(cutting, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = cutting
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False, **options)
    tokenizer.train_from_iterator(random_texts(2000, seed=1), trainer)
    merges = [tuple(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    return sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id), merges


def _numbered(tokens):
    return {token: id for id, token in enumerate(dict.fromkeys(tokens))}


def _byte_level(kind):
    words = pre_tokenizers.Split(Regex(WORD_PATTERNS[kind]), "isolated")
    cutting = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokens, merges = _trained_bpe(cutting, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    whole_words = kind in ("llama3", "tekken")
    # Without its last merges, a vocabulary has words that only `ignore_merges` reaches, as Llama 3's does.
    tokenizer = Tokenizer(models.BPE(_numbered(tokens), merges[:-800], ignore_merges=whole_words))
    tokenizer.pre_tokenizer = cutting
    tokenizer.decoder = decoders.ByteLevel()
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<｜é｜>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return tokenizer


@cache
def _sentence_pieces():
    return _trained_bpe(pre_tokenizers.Metaspace(split=False), limit_alphabet=1000)


def _byte_fallback(kind):
    tokens, merges = _sentence_pieces()
    vocabulary = _numbered(["<unk>", "<s>", "</s>", *BYTE_TOKENS, *tokens])
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if kind == "gemma" else [*steps, decoders.Strip(" ", 1)])
    if kind == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        runs = [sign * count for sign in "\n▁\t" for count in range(2, 6)]
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "<table>", *runs)])
    elif kind == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.add_tokens([AddedToken("<tool>", normalized=True)])
    turns = [AddedToken(text, rstrip=kind == "phi3", normalized=False) for text in ("<|user|>", "<|end|>")]
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *turns])
    return tokenizer


def _surya(_):
    special = ["<pad>", "<|im_start|>", "<|im_end|>", "<image>"]
    added = [*map(str, range(1001)), "<div", "<p>", "</p>", ' data-bbox="', "<br/>"]
    scalars = map(chr, [*range(0xD800), *range(0xE000, 0x10000)])
    tokenizer = Tokenizer(models.WordLevel(_numbered([*special, *added, *scalars, "<unk>"]), "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    return tokenizer


BUILDERS = {
    **dict.fromkeys(WORD_PATTERNS, _byte_level),
    **dict.fromkeys(("gemma", "mistral", "phi3"), _byte_fallback),
    "surya": _surya,
}


@cache
def described(kind):
    """The `tokenizer.json` of one of `BUILDERS`."""
    return BUILDERS[kind](kind).to_str()

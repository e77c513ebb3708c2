"""A small tokenizer of each kind, trained here."""

from types import SimpleNamespace

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from coremill.formats.manifest import TextSettings
from coremill.runtime.tokenizer import Tokenizer as BundleTokenizer

KINDS = ["byte-level", "byte-fallback", "unigram", "word-piece"]
# The marks are in the text, so the models learn pieces that spell them.
TEXT = ["the cat sat on the mat, and é or 語 too.\n", "<|user|> <|end|> <|assistant|> </s>"] * 20
TEMPLATE = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}<|assistant|>"


def trained(kind):
    special = {"vocab_size": 330, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    if kind == "byte-level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **special)
    elif kind == "word-piece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**special)
    else:
        backend = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(**special)
        if kind == "unigram":
            trainer = trainers.UnigramTrainer(unk_token="<unk>", **special)
    backend.normalizer = normalizers.NFKC()
    backend.train_from_iterator(TEXT, trainer)
    if kind == "byte-fallback":
        pieces = [
            *sorted(backend.get_vocab(), key=backend.token_to_id),
            *(f"<0x{n:02X}>" for n in range(256)),
        ]
        merges = [(a, b) for a in pieces[2:-256] for b in pieces[2:-256] if a + b in pieces]
        backend.model = models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True)
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
        backend.decoder = decoders.Sequence(list(steps))
    backend.add_tokens([AddedToken(f"<|{name}|>", normalized=True) for name in ("user", "assistant", "end")])
    backend.add_tokens(["<b>"])
    return backend


def opened(backend, folder, template=TEMPLATE, context=64):
    backend.save(str(folder / "tokenizer.json"))
    text = TextSettings("tokenizer.json", template)
    return BundleTokenizer(
        folder, SimpleNamespace(text=text, vocabulary=backend.get_vocab_size(), context=context)
    )

"""Swift's tokenizer beside Hugging Face's `tokenizers`, which gives every expected value."""

import base64
import inspect
import json
import random
import unicodedata
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from coremill.formats.swift_support import COMPONENTS, lacking_in_swift
from coremill.formats.tokenizer import load_tokenizer
from tests.conftest import SMOLLM2
from tests.support.commands import assert_refused
from tests.support.hard_texts import outside_texts, random_texts
from tests.support.tokenizer_bundles import save_tokenizer_bundle
from tests.support.tokenizer_kinds import BUILDERS, BYTE_TOKENS, WORD_PATTERNS, described
from tests.support.vocabularies import KINDS, opened, trained
from tests.swift.comparing import stored
from tests.swift.conftest import ROOT

pytestmark = pytest.mark.slow

XLM_R = "FacebookAI/xlm-roberta-base"
RELEASED = [
    SMOLLM2,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    XLM_R,
]
BEHAVIORS = ["removed", "isolated", "contiguous", "merged_with_previous", "merged_with_next"]


@pytest.fixture
def alone(optimised_swift, execute):
    """Runs the release build that `optimised_swift` makes, with no Python for the stand-ins to start."""
    return partial(execute, ROOT / ".build/release/coremill-swift", COREMILL_PYTHON="/bin/false")


@pytest.fixture
def tokenize(alone, tmp_path):
    """Runs the command on a `tokenizer.json`."""

    def tokenize(file, items, *options):
        bundle = save_tokenizer_bundle(tmp_path / "bundle", file)
        arguments = ("tokenize", bundle, "--file", "-", "--json", *options)
        return alone(*arguments, stdin=json.dumps(items))

    return tokenize


def reference(file):
    tokenizer = Tokenizer.from_str(file)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def assert_agrees(finished, tokenizer, items):
    assert finished.status == 0, finished.err
    wrong = []
    for item, ours in zip(items, finished.json, strict=True):
        ids = tokenizer.encode(item, add_special_tokens=False).ids if isinstance(item, str) else item
        expected = {"ids": ids, "text": tokenizer.decode(ids, skip_special_tokens=False)}
        if ours != expected:
            wrong.append((item, ours, expected))
    if wrong:
        shortest = min(wrong, key=lambda case: len(case[0]))
        pytest.fail(f"{len(wrong)} of {len(items)} differ. Input, Swift's and expected: {shortest!a}")


def hard_items(tokenizer, count):
    """Texts, and lists of ids that no text gives: parts of characters, and ids past the vocabulary."""
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    draw = random.Random(0)
    limits = [min(600, tokenizer.get_vocab_size()), tokenizer.get_vocab_size() + 5]
    lists = [[draw.randrange(draw.choice(limits)) for _ in range(size % 9)] for size in range(count // 10)]
    return [*outside_texts(), *random_texts(count, added), *lists]


def check(tokenize, file, count):
    tokenizer = reference(file)
    assert not lacking_in_swift(tokenizer)
    items = hard_items(tokenizer, count)
    assert_agrees(tokenize(file, items), tokenizer, items)


@pytest.mark.hub
@pytest.mark.parametrize("model", RELEASED)
def test_a_released_tokenizer_agrees(tokenize, model):
    """As conversion saves it, and as older bundles copied it: some state no type, and have merges as strings."""
    path = Path(hf_hub_download(model, "tokenizer.json"))
    hf_hub_download(model, "tokenizer_config.json")
    check(tokenize, load_tokenizer(path).to_str(), 5000)
    check(tokenize, path.read_text("utf-8"), 500)


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_built_tokenizer_agrees(tokenize, kind):
    check(tokenize, described(kind), 5000)


def revealing(normalizer=None, pre_tokenizer=None, decoder=None):
    """A tokenizer whose ids give each byte, and where each word starts."""
    scalars = [*BYTE_TOKENS, "a", "##a", "▁", "b</w>"]
    model = models.BPE({token: id for id, token in enumerate(scalars)}, [], byte_fallback=True)
    if pre_tokenizer:
        model.continuing_subword_prefix = "#"
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def _with(kind, **stages):
    tokenizer = Tokenizer.from_str(described(kind))
    for stage, component in stages.items():
        setattr(tokenizer, stage, component)
    return tokenizer


def _unigram(**options):
    draw = random.Random(0)
    pieces = sorted(json.loads(described("gemma"))["model"]["vocab"])
    scored = [(piece, -draw.choice([4.5, 9.0, 7 * draw.random()])) for piece in pieces]  # many paths tie
    return models.Unigram(scored, pieces.index("<unk>"), **options)


def _affixed_bpe(**options):
    tokens = ["<unk>", "a", "t", "##a", "##h", "##e</w>", "##a</w>", "a</w>", "th", "the</w>", "##aa"]
    merges = [("t", "##h"), ("th", "##e</w>"), ("##a", "##a")]
    affixes = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    tokenizer = Tokenizer(models.BPE({t: id for id, t in enumerate(tokens)}, merges, **affixes, **options))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _flagged():
    tokenizer = revealing(normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]))
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    for number in range(16):
        chosen = {flag: bool(number >> place & 1) for place, flag in enumerate(flags)}
        tokenizer.add_tokens([AddedToken(f"T{number}", **chosen)])
    tokenizer.add_tokens([AddedToken("the", single_word=True), AddedToken("\n\n", normalized=False)])
    return tokenizer


def _first_space_after(normalizer):
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]
    return revealing(normalizer, pre_tokenizers.Sequence(steps))


# Every type of component that `tokenizers` has, with each setting that changes what it does.
NORMALIZERS = [
    *(kind() for kind in (normalizers.NFC, normalizers.NFD, normalizers.NFKC, normalizers.NFKD)),
    *(kind() for kind in (normalizers.Lowercase, normalizers.StripAccents, normalizers.Nmt)),
    *(normalizers.Strip(*sides) for sides in [(True, False), (False, True)]),
    normalizers.BertNormalizer(),
    normalizers.BertNormalizer(False, False, strip_accents=True, lowercase=False),
    normalizers.BertNormalizer(strip_accents=False),
    normalizers.ByteLevel(),
    normalizers.Prepend("▁▁"),
    normalizers.Replace("aa", ""),
    normalizers.Replace(Regex(" {2,}"), "▁"),
    normalizers.Precompiled(b"\x00\x04\x00\x00" + bytes(1024)),
]
PRE_TOKENIZERS = [
    pre_tokenizers.BertPreTokenizer(),
    pre_tokenizers.Whitespace(),
    pre_tokenizers.WhitespaceSplit(),
    pre_tokenizers.UnicodeScripts(),
    pre_tokenizers.CharDelimiterSplit(" "),
    pre_tokenizers.FixedLength(3),
    *(pre_tokenizers.Digits(each) for each in (False, True)),
    *(pre_tokenizers.ByteLevel(True, use_regex=cuts) for cuts in (False, True)),
    *(pre_tokenizers.Metaspace(prepend_scheme=scheme) for scheme in ("always", "first", "never")),
    *(pre_tokenizers.Punctuation(behavior) for behavior in BEHAVIORS),
    *(pre_tokenizers.Split(Regex(r"\s|\d+"), each, invert) for each in BEHAVIORS for invert in (False, True)),
]
DECODERS = [
    *(kind() for kind in (decoders.ByteLevel, decoders.ByteFallback, decoders.Fuse, decoders.CTC)),
    *(decoders.Metaspace(prepend_scheme=scheme) for scheme in ("always", "never")),
    *(decoders.WordPiece("▁", cleanup) for cleanup in (False, True)),
    decoders.BPEDecoder(),
    decoders.Replace(Regex(r"\p{L}{2}"), "-"),
    decoders.Strip("▁", 2, 0),
    decoders.Strip(">", 0, 1),
]
PATTERNS = [
    *(
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\s*+a",
        r"[一-龥぀-ゟ゠-ヿ]+",
        r"\s+$|^.",
        r"(a|aa)(?=a)",
    ),
    *(r"[!-/:-@\[\\\]^_`{|}~-][A-Za-z]+", r"\P{L}{2,}|[\D\u0041]{3}", r"a*", r"[^\S\n]|\p{C}|\p{Sm}\.?", ""),
    # Swift reads none of these.
    *(
        r"\w+",
        r"\bthe",
        r"(ab)+",
        r"a+?",
        r"a{2}+",
        r"a{,2}",
        r"(?<=a)b",
        r"(?>a)",
        r"(a)\1",
        r"\p{Han}",
        r"\x41",
    ),
    *(r"[a[b]]", r"[a-z&&b]", r"[[:alpha:]]", r"(?i)a", r"(?i:é)", r"(?i:ss)", "a" * 601, "(a)" * 33, "a{b"),
]
VARIANTS = {
    "unigram": lambda: _with("mistral", model=_unigram(byte_fallback=False)),
    "unigram-bytes": lambda: _with("mistral", model=_unigram(byte_fallback=True)),
    "bpe-drops-unknown": _affixed_bpe,
    "bpe-unknown": lambda: _affixed_bpe(unk_token="<unk>"),
    "bpe-fused-unknown": lambda: _affixed_bpe(unk_token="<unk>", fuse_unk=True),
    "bpe-dropout": lambda: _affixed_bpe(dropout=0.1),
    "added-flags": _flagged,
    "first-after-nfkc": lambda: _first_space_after(normalizers.NFKC()),
    "first-after-strip": lambda: _first_space_after(normalizers.Strip()),
}
for index, each in enumerate(NORMALIZERS):
    VARIANTS[f"normalizer-{index}-{type(each).__name__}"] = lambda each=each: revealing(each)
for index, each in enumerate(PRE_TOKENIZERS):
    VARIANTS[f"pre-tokenizer-{index}-{type(each).__name__}"] = lambda each=each: revealing(None, each)
for index, each in enumerate(DECODERS):
    VARIANTS[f"decoder-{index}-{type(each).__name__}"] = lambda each=each: _with("mistral", decoder=each)
for index, each in enumerate(PATTERNS):
    VARIANTS[f"pattern-{index}"] = lambda each=each: revealing(
        None, pre_tokenizers.Split(Regex(each), "merged_with_next")
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_swift_agrees_on_a_component_or_refuses_it_by_pythons_name(tokenize, name):
    tokenizer = VARIANTS[name]()
    if lacking := lacking_in_swift(tokenizer):
        assert_refused(tokenize(tokenizer.to_str(), []), f"needs the {lacking[0]}, which CoreMill lacks")
    else:
        check(tokenize, tokenizer.to_str(), 500)


def test_every_type_of_component_is_tried():
    stages = {
        "normalizer": (normalizers, normalizers.Normalizer, NORMALIZERS),
        "pre-tokenizer": (pre_tokenizers, pre_tokenizers.PreTokenizer, PRE_TOKENIZERS),
        "decoder": (decoders, decoders.Decoder, DECODERS),
    }
    for stage, (module, base, tried) in stages.items():
        types = {kind for _, kind in inspect.getmembers(module, inspect.isclass) if issubclass(kind, base)}
        assert types - {base, module.Sequence} == set(map(type, tried))
        assert set(COMPONENTS[stage]) < {kind.__name__ for kind in types}


SWEPT = {
    "nfc": revealing(normalizers.NFC()),
    "nfkd": revealing(normalizers.NFKD()),
    "marks": revealing(normalizers.StripAccents()),
    "bert": revealing(normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
    "words": revealing(None, pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Digits()])),
    "categories": revealing(None, pre_tokenizers.Split(Regex(WORD_PATTERNS["tekken"]), "isolated")),
}


@pytest.mark.parametrize("name", SWEPT)
def test_every_scalar_agrees(tokenize, name):
    """Each that this Python knows, but for private ones and ideographs, after a letter and before a mark."""
    scalars = (
        chr(value) for value in range(0x110000) if unicodedata.category(chr(value)) not in ("Cn", "Cs", "Co")
    )
    parts = [
        f"a{each}\u0323A" for each in scalars if not unicodedata.name(each, "").startswith("CJK UNIFIED")
    ]
    texts = ["".join(parts[start : start + 8]) for start in range(0, len(parts), 8)]
    assert_agrees(tokenize(SWEPT[name].to_str(), texts), SWEPT[name], texts)


@pytest.mark.parametrize("kind", ["llama3", "gemma"])
def test_long_runs_agree(tokenize, kind):
    texts = ["a" * 50_000, " " * 50_000 + "x", "a" + "\u0301\u0323" * 10_000, "語日本" * 10_000]
    assert_agrees(tokenize(described(kind), texts), reference(described(kind)), texts)


@pytest.mark.parametrize("kind", [*KINDS, "qwen3", "gemma", "phi3", "surya"])
def test_text_that_spells_a_special_token_stays_text(tokenize, tmp_path, kind):
    """Python's host gets these ids from a copy of the tokenizer in which the special tokens have other names."""
    backend = reference(described(kind)) if kind in BUILDERS else trained(kind)
    backend.add_special_tokens([AddedToken("<|end|>", normalized=True), "the"])  # the model has "the" too
    if kind == "word-piece":
        backend.add_special_tokens(["<b>"])
    python = opened(backend, tmp_path, template=None)
    special = [python.added[id] for id in sorted(python.special_ids)]
    texts = random_texts(1000, [*special, "＜|end|＞"])
    finished = tokenize(backend.to_str(), texts, "--as-text")
    assert finished.status == 0, finished.err
    assert [each["ids"] for each in finished.json] == [python.encode_as_text(text) for text in texts]
    assert sum(python.encode(text) != python.encode_as_text(text) for text in texts) > 100


def _places(value):
    """Each (container, key) of some JSON, but only the first few of a long list."""
    keys = list(value)[:12] if isinstance(value, dict) else range(min(len(value), 3))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def damaged(file, draw):
    data = bytearray(file.encode())
    way = draw.randrange(6)
    if way == 0:
        return bytes(data[: draw.randrange(len(data))])
    if way == 1:
        data[draw.randrange(len(data))] = draw.choice(b'"\\[]{},:-e0\x00\xff')
        return bytes(data)
    values = json.loads(file)
    container, key = draw.choice(list(_places(values)))
    if way == 2:
        del container[key]
    else:
        container[key] = draw.choice(
            [None, -1, 2**31, 2**63, 1e308, 0.5, "", "(", "AAAA", True, [], {}, [[]]]
        )
    return json.dumps(values)


@pytest.mark.parametrize("kind", [*KINDS, "llama3", "phi3"])
def test_a_damaged_file_is_refused_or_read_and_never_traps(tokenize, kind):
    file = described(kind) if kind in BUILDERS else trained(kind).to_str()
    draw = random.Random(kind)
    items = [*random_texts(10, ["</s>", "<|end|>"]), [0, 1, -1, 2**40], []]
    runs = [tokenize(damaged(file, draw), items, "--as-text") for _ in range(60)]
    for finished in runs:
        assert finished.status == 0 or (finished.status == 2 and "tokenizer" in finished.err), finished.err
    assert sum(finished.status == 2 for finished in runs) > 20


@pytest.fixture(scope="module")
def table():
    """SentencePiece's usual table of replacements."""
    released = json.loads(Path(hf_hub_download(XLM_R, "tokenizer.json")).read_bytes())
    return base64.b64decode(released["normalizer"]["precompiled_charsmap"])


@pytest.mark.hub
def test_the_first_space_after_a_precompiled_table_agrees(tokenize, table):
    check(tokenize, _first_space_after(normalizers.Precompiled(table)).to_str(), 2000)


@pytest.mark.hub
def test_a_damaged_precompiled_table_never_traps(tokenize, table):
    values = json.loads(revealing().to_str())
    draw = random.Random(0)
    statuses = set()
    for reach in [4, 2000, 170_000, len(table)] * 5:
        data = bytearray(table)
        for _ in range(1 + reach // 20):
            data[draw.randrange(reach)] = draw.randrange(256)
        values["normalizer"] = {
            "type": "Precompiled",
            "precompiled_charsmap": base64.b64encode(data).decode(),
        }
        statuses.add(tokenize(json.dumps(values), random_texts(200)).status)
    assert statuses == {0, 2}


@pytest.mark.parametrize(
    ("file", "phrase"),
    [
        ("", "is not a tokenizer"),
        ('{"decoder":' + "[" * 100_000, "is not a tokenizer"),
        ('{"model": {"vocab": {"a": 4000000000}, "merges": []}}', "has the id"),
        ('{"model": {"vocab": {"a": 0}, "merges": ["a b"]}}', "the vocabulary lacks"),
        ('{"model": {"vocab": {"\\ud800": 0}, "merges": []}}', "is not a tokenizer"),
        ('{"model": {"vocab": [["a", 0]], "unk_id": 1}}', "unk_id"),
        ('{"model": {"vocab": {"b": 0}, "unk_token": "?"}}', "no unknown token"),
        ('{"model": {"type": "Future", "vocab": {}}}', "needs the model Future"),
        (
            revealing(None, pre_tokenizers.Split(Regex("a*" * 20 + "b"), "isolated")).to_str(),
            "takes too long",
        ),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_fault(tokenize, file, phrase):
    assert_refused(tokenize(file, ["a" * 60]), phrase)


@pytest.mark.parametrize("name", ["v1/anemll", "v2/embedding", "v2/native-whisper"])
def test_the_command_reads_stored_bundles(alone, tmp_path, name):
    bundle = stored(name, tmp_path)
    texts = random_texts(200)
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    finished = alone("tokenize", bundle, "--file", tmp_path / "texts.json", "--json")
    assert_agrees(finished, reference((bundle / "tokenizer.json").read_text("utf-8")), texts)


def test_the_command_prints_a_line_a_text_and_refuses_other_input(alone, tmp_path):
    bundle = save_tokenizer_bundle(tmp_path, described("surya"))
    ids = reference(described("surya")).encode("a\n").ids
    assert alone("tokenize", bundle, "--file", "-", stdin='["a\\n"]').out == f'{ids} "a\\n"\n'
    assert_refused(alone("tokenize", bundle), "--file is missing")
    for text in ('{"a": 1}', "[1]", '[["a"]]', "["):
        assert_refused(alone("tokenize", bundle, "--file", "-", stdin=text), "not a JSON list")

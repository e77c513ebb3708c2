"""Gather what a folder says about its tokenizer, chat template and special ids."""

import re
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import (
    AddedToken,
    BertWordPieceTokenizer,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
)

from coremill.errors import CoremillError, warn
from coremill.formats.manifest import TextSettings
from coremill.formats.manifest.schema import SamplingDefaults
from coremill.utils.files import read_json_object, read_text

TOKENIZER_NAME = "tokenizer.json"
NO_TOKENIZER_CURE = (
    "From SentencePiece's tokenizer.model or another vocabulary, transformers makes one in the checkpoint's folder: "
    'AutoTokenizer.from_pretrained(".").save_pretrained("."). Then convert again.'
)

# How every Qwen tokenizer cuts text into words.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _has_only_qwen_parts(folder: Path) -> bool:
    """Return whether the tokenizer is only a vocabulary and merges, as in some Qwen releases."""
    has_parts = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    if (folder / TOKENIZER_NAME).exists() or not has_parts:
        return False
    config = _optional_json(folder / "tokenizer_config.json")
    return str(config.get("tokenizer_class")).startswith("Qwen2Tokenizer")


def _has_only_word_pieces(folder: Path) -> bool:
    """Return whether the tokenizer is only BERT's vocab.txt, as in older releases."""
    if (folder / TOKENIZER_NAME).exists() or not (folder / "vocab.txt").exists():
        return False
    named = _optional_json(folder / "tokenizer_config.json").get("tokenizer_class")
    kind = named or _optional_json(folder / "config.json").get("model_type")
    return bool(re.fullmatch("(distil)?bert(tokenizer(fast)?)?", str(kind).lower()))


def has_tokenizer(folder: Path) -> bool:
    """Return whether `load_tokenizer` has the files that it needs in `folder`."""
    return (folder / TOKENIZER_NAME).exists() or _has_only_qwen_parts(folder) or _has_only_word_pieces(folder)


def _from_qwen_parts(folder: Path) -> Tokenizer:
    vocabulary = read_json_object(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges: list[Any] = [
        tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")
    ]
    try:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises plain Exception
        raise CoremillError(
            f"vocab.json and merges.txt in {folder} make no tokenizer: {error}. Download them again."
        ) from None
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, byte_level])
    return tokenizer


def _from_word_pieces(folder: Path) -> Tokenizer:
    lines = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
    names = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")
    special = {name: token for name, token in named_tokens(folder).items() if name in names}
    try:
        made = BertWordPieceTokenizer({piece: id for id, piece in enumerate(lines)}, **special)
    except TypeError as error:
        raise CoremillError(
            f"vocab.txt in {folder} makes no tokenizer: {error}. Download it again."
        ) from None
    return Tokenizer.from_str(made.to_str())


def _from_file(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise CoremillError(f"{path} is not a valid tokenizer: {error}. Download it again.") from None


def _steps(component: Any) -> list[Any]:
    is_sequence = isinstance(component, normalizers.Sequence | pre_tokenizers.Sequence)
    return list(component) if is_sequence else [component]


def _apply_config(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Let `tokenizer_config.json` decide on case, accents and a leading space, as transformers' classes do."""
    if str(config.get("tokenizer_class")).startswith(("PreTrainedTokenizer", "TokenizersBackend")):
        return  # these take tokenizer.json as it is
    for step in _steps(tokenizer.normalizer):
        if isinstance(step, normalizers.BertNormalizer) and config:
            step.lowercase = bool(config.get("do_lower_case", True))
            strips = config.get("strip_accents")
            step.strip_accents = None if strips is None else bool(strips)
            step.handle_chinese_chars = bool(config.get("tokenize_chinese_chars", True))
    if isinstance(adds_space := config.get("add_prefix_space"), bool):
        for step in _steps(tokenizer.pre_tokenizer):
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = adds_space
            elif isinstance(step, pre_tokenizers.Metaspace):
                keeps_scheme = adds_space and step.prepend_scheme != "never"
                if not keeps_scheme:
                    step.prepend_scheme = "always" if adds_space else "never"


def load_tokenizer(path: Path) -> Tokenizer:
    """Load a tokenizer with the settings and tokens of its `tokenizer_config.json`, and no truncation or padding."""
    in_parts = _has_only_qwen_parts(path.parent)
    if _has_only_word_pieces(path.parent):
        tokenizer = _from_word_pieces(path.parent)
    else:
        tokenizer = _from_qwen_parts(path.parent) if in_parts else _from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config = path.with_name("tokenizer_config.json")
    _apply_config(tokenizer, _optional_json(config))
    try:
        listed = _optional_json(config).get("added_tokens_decoder") or {}
        for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
            if in_parts or tokenizer.token_to_id(token["content"]) is None:
                tokenizer.add_tokens([AddedToken(**token)])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CoremillError(
            f"{config}: added_tokens_decoder is damaged ({error}). Download it again."
        ) from None
    return tokenizer


def chat_template(folder: Path) -> str | None:
    """Read the default chat template, from whichever file holds it."""
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = _optional_json(folder / "chat_template.json").get("chat_template")
    template = template or _optional_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):  # several, by name
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None


def named_tokens(folder: Path) -> dict[str, str]:
    """Read the special tokens by name, such as `bos_token`."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in _optional_json(folder / file).items():
            content = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                tokens[name] = content
    return dict(sorted(tokens.items()))


def _configured_end_ids(folder: Path) -> set[int]:
    config = _optional_json(folder / "config.json")
    ids: set[int] = set()
    for section in (config, config.get("text_config"), _optional_json(folder / "generation_config.json")):
        value = section.get("eos_token_id") if isinstance(section, dict) else None
        listed = value if isinstance(value, list) else [value]
        try:
            stated = msgspec.convert(listed, list[int | None], strict=False)
        except msgspec.ValidationError:
            raise CoremillError(
                f"A config in {folder} has eos_token_id {value!r}. Make it a token's id, or a list of them."
            ) from None
        ids.update(id for id in stated if id is not None)
    return ids


def _sampling_defaults(folder: Path) -> SamplingDefaults:
    """Read the sampling defaults as transformers does: without `do_sample`, only the penalty counts."""
    path = folder / "generation_config.json"
    config = {key: value for key, value in _optional_json(path).items() if value is not None}
    penalty = {"repetition_penalty": config.get("repetition_penalty")}
    stated = {"temperature": 1.0, "top_k": 50, **config} if config.get("do_sample") else penalty
    try:
        return msgspec.convert(stated, SamplingDefaults, strict=False)
    except msgspec.ValidationError as error:
        warn(f"{path}: {error}. So the bundle has no sampling defaults.")
        return SamplingDefaults()


def describe_text(folder: Path, vocabulary: int) -> TextSettings:
    """Read the text settings of a checkpoint, or of a bundle that another tool wrote."""
    config = _optional_json(folder / "tokenizer_config.json")
    special = named_tokens(folder)
    template = chat_template(folder)
    end_ids, start_id = _configured_end_ids(folder), None
    if has_tokenizer(folder):
        tokenizer = load_tokenizer(folder / TOKENIZER_NAME)
        if (end_id := tokenizer.token_to_id(special.get("eos_token", ""))) is not None:
            end_ids.add(end_id)
        # The model needs its start token if the tokenizer, its config or the template puts one in.
        candidate = tokenizer.token_to_id(special.get("bos_token", ""))
        added = tokenizer.encode("a").ids[:1] == [candidate]
        if added or config.get("add_bos_token") or re.search(r"\bbos_token\b", template or ""):
            start_id = candidate
    return TextSettings(
        tokenizer=TOKENIZER_NAME if has_tokenizer(folder) else None,
        chat_template=template,
        special_tokens=special,
        start_id=start_id,
        end_ids=tuple(sorted(id for id in end_ids if 0 <= id < vocabulary)),
        sampling=_sampling_defaults(folder),
    )

"""Read `meta.yaml`, in formats 0.3.4 and 0.3.5."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from coremill.errors import CoremillError, UnsupportedError
from coremill.utils.files import read_text, stem_of

META_NAME = "meta.yaml"
_MAX_CHARACTERS = 100_000
_MAX_CHUNKS = 99  # file names give them two digits
_UNSET = {"", "none", "null", "~", "false", "no", "off"}
_CHUNK = re.compile(r"_chunk_\d\dof(\d\d)\Z")
_VARIANTS = {
    "monolithic_model": "one package for the whole model",
    "argmax_in_model": "a head that gives no logits",
    "split_rotate": "a cache that rotates",
    "pf": "prefill packages of their own",
}

Stems = tuple[str, ...]  # the names that one model may have, without an extension, likeliest first


@dataclass(frozen=True)
class Meta:
    """The contents of `meta.yaml`. The packages override `context` and `batch` if they disagree."""

    embeddings: Stems
    chunks: tuple[Stems, ...]
    head: Stems
    architecture: str | None = None
    license: str | None = None
    context: int | None = None
    batch: int | None = None
    tokenizer: str | None = None

    @property
    def models(self) -> list[Stems]:
        """The possible names of each model, in running order."""
        return [self.embeddings, *self.chunks, self.head]


def model_name(prefix: str, part: str, bits: int | None) -> str:
    """Return ANEMLL's file name for a part of a model, without an extension."""
    return f"{prefix}_{part}" + (f"_lut{bits}" if bits else "")


def chunk_name(base: str, number: int, count: int) -> str:
    """Return ANEMLL's file name for chunk `number` of `count`, counted from 1."""
    return f"{base}_chunk_{number:02}of{count:02}"


def chunks_named(name: str, count: int | None = None) -> tuple[Stems, ...]:
    """Return the names of all chunks, given the name of any one, with or without its number."""
    stem = stem_of(name)
    numbered = _CHUNK.search(stem)
    base = _CHUNK.sub("", stem)
    count = count or max(1, int(numbered[1]) if numbered else 1)
    chunks = tuple((chunk_name(base, number, count),) for number in range(1, count + 1))
    return ((*chunks[0], base),) if count == 1 else chunks


class _Section:
    def __init__(self, values: Mapping[str, Any], path: Path) -> None:
        self._values = values
        self._path = path

    def text(self, key: str) -> str | None:
        value = self._values.get(key, "")
        if not isinstance(value, str):
            raise CoremillError(
                f"{self._path}: {key} must be one value, not a list or a section. Correct it."
            )
        return None if value.strip().lower() in _UNSET else value.strip()

    def count(self, key: str, most: int = 1 << 31) -> int | None:
        if (text := self.text(key)) is None:
            return None
        if not (re.fullmatch(r"[0-9]{1,10}", text) and 1 <= int(text) <= most):
            raise CoremillError(
                f"{self._path}: {key} is {text[:40]!r}. Give a whole number from 1 to {most}."
            )
        return int(text)


def _sections(path: Path) -> tuple[_Section, _Section]:
    if len(text := read_text(path)) > _MAX_CHARACTERS:
        raise CoremillError(f"{path} has more than {_MAX_CHARACTERS} characters, so it describes no bundle.")
    try:
        document = yaml.load(text, yaml.BaseLoader)  # builds only strings, lists and dicts
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())[:300]
        raise CoremillError(f"{path} is not valid YAML: {cause}. Correct it, or download it again.") from None
    match document:
        case {"model_info": {"parameters": dict() as parameters} as info}:
            return _Section(info, path), _Section(parameters, path)
    raise CoremillError(f"{path} has no `parameters` under `model_info`, so it describes no ANEMLL bundle.")


def _refuse_variants(parameters: _Section, path: Path) -> None:
    found = {key: meaning for key, meaning in _VARIANTS.items() if parameters.text(key)}
    window, context = parameters.count("sliding_window"), parameters.count("context_length")
    if window and not (context and window >= context):
        found["sliding_window"] = "a window shorter than the context"
    if found:
        named = " and ".join(f"{key} ({meaning})" for key, meaning in found.items())
        raise UnsupportedError(
            f"{path} sets {named}, which coremill cannot drive. Convert the source model with `convert()`."
        )


def read_meta(path: Path) -> Meta:
    """Read `meta.yaml`, and refuse the variants that coremill cannot run."""
    info, parameters = _sections(path)
    _refuse_variants(parameters, path)

    def names(key: str, part: str, bits_key: str) -> list[str]:
        """Return a model's name as stated, and as ANEMLL's host builds it. Published files follow either."""
        bits, stated = parameters.count(bits_key), parameters.text(key)
        built = model_name(parameters.text("model_prefix") or "llama", part, bits)
        return list(dict.fromkeys([stem_of(stated), built] if stated else [built]))

    ffn = names("ffn", "FFN_PF", "lut_ffn")
    count = parameters.count("num_chunks", _MAX_CHUNKS) or len(chunks_named(ffn[0]))
    spellings = zip(*(chunks_named(name, count) for name in ffn), strict=True)
    return Meta(
        embeddings=tuple(names("embeddings", "embeddings", "lut_embeddings")),
        chunks=tuple(tuple(dict.fromkeys(stem for stems in chunk for stem in stems)) for chunk in spellings),
        head=tuple(names("lm_head", "lm_head", "lut_lmhead")),
        architecture=info.text("architecture"),
        license=info.text("license"),
        context=parameters.count("context_length"),
        batch=parameters.count("batch_size"),
        tokenizer=parameters.text("tokenizer_path"),
    )

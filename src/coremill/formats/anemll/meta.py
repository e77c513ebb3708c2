"""Read `meta.yaml`, in formats 0.3.4 and 0.3.5."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from coremill.errors import CoremillError
from coremill.utils.files import read_text, stem_of

META_NAME = "meta.yaml"
_MAX_CHARACTERS = 100_000
_MAX_CHUNKS = 99  # file names give them two digits
_UNSET = {"", "none", "null", "~", "false", "no", "off"}
_CHUNK = re.compile(r"_chunk_\d\dof(\d\d)\Z")
_ROTATING = "_rot"  # ends the name of a chunk's second file

Stems = tuple[str, ...]  # the names that one model may have, without an extension, likeliest first


@dataclass(frozen=True)
class Meta:
    """The contents of `meta.yaml`. The packages override its sizes if they disagree.

    A monolithic model is one chunk, with no `embeddings` or `head`. With `split_rotate`, `rotating` has each
    chunk's second file. `places_blocks` says that `prefill` writes where it is told to, and not at the start.
    """

    embeddings: Stems
    chunks: tuple[Stems, ...]
    head: Stems
    rotating: tuple[Stems, ...] = ()
    architecture: str | None = None
    license: str | None = None
    context: int | None = None
    batch: int | None = None
    window: int | None = None
    vocabulary: int | None = None
    head_sizes: tuple[int, ...] = ()
    places_blocks: bool = False
    tokenizer: str | None = None

    @property
    def models(self) -> list[Stems]:
        """The possible names of each model but the `rotating` ones, in running order."""
        return [stems for stems in (self.embeddings, *self.chunks, self.head) if stems]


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


def rotating_named(chunks: Sequence[Stems], stated: str | None = None) -> tuple[Stems, ...]:
    """Return the names of the chunks' files with the rotating functions. `stated` is the name of any one."""
    if stated:
        named = chunks_named(stem_of(stated).removesuffix(_ROTATING), len(chunks))
        chunks = [(*first, *usual) for first, usual in zip(named, chunks, strict=True)]
    return tuple(tuple(dict.fromkeys(stem + _ROTATING for stem in stems)) for stems in chunks)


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

    def counts(self, key: str) -> tuple[int, ...]:
        """Read a list of counts, which may also be text with commas."""
        listed = self._values.get(key)
        if not isinstance(listed, list):
            listed = (self.text(key) or "").strip("[]").split(",")
        return tuple(filter(None, (_Section({key: each}, self._path).count(key) for each in listed)))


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


def read_meta(path: Path) -> Meta:
    """Read `meta.yaml`."""
    info, parameters = _sections(path)

    def names(key: str, part: str, bits_key: str) -> Stems:
        """Return a model's name as stated, and as ANEMLL's host builds it. Published files follow either."""
        bits, stated = parameters.count(bits_key), parameters.text(key)
        built = model_name(parameters.text("model_prefix") or "llama", part, bits)
        return tuple(dict.fromkeys([stem_of(stated), built] if stated else [built]))

    embeddings: Stems = ()
    head: Stems = ()
    if parameters.text("monolithic_model") or info.text("model_type") == "monolithic":
        chunks = [names("monolithic_model", "monolithic_full", "lut_bits")]
    else:
        embeddings = names("embeddings", "embeddings", "lut_embeddings")
        head = names("lm_head", "lm_head", "lut_lmhead")
        ffn = names("ffn", "FFN_PF", "lut_ffn")
        count = parameters.count("num_chunks", _MAX_CHUNKS) or len(chunks_named(ffn[0]))
        spellings = zip(*(chunks_named(name, count) for name in ffn), strict=True)
        chunks = [tuple(dict.fromkeys(stem for stems in chunk for stem in stems)) for chunk in spellings]
    return Meta(
        embeddings=embeddings,
        chunks=tuple(chunks),
        head=head,
        rotating=rotating_named(chunks, parameters.text("pf")) if parameters.text("split_rotate") else (),
        architecture=info.text("architecture"),
        license=info.text("license"),
        context=parameters.count("context_length"),
        batch=parameters.count("batch_size"),
        window=parameters.count("sliding_window"),
        vocabulary=parameters.count("vocab_size"),
        head_sizes=parameters.counts("lm_head_chunk_sizes"),
        places_blocks=any(map(parameters.text, ("prefill_dynamic_slice", "update_mask_prefill"))),
        tokenizer=parameters.text("tokenizer_path"),
    )

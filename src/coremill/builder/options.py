"""Every option of `convert`, declared once. The command's flags follow from it, so it imports no numpy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeVar

from coremill.errors import OptionError
from coremill.registry import owners
from coremill.utils.files import PathLike, user_path
from coremill.utils.keywords import check_bool, check_type, option_error

WIDTHS = (1, 2, 3, 4, 6, 8)  # the palette widths that Core ML has
PLAIN = 16  # as a width: leave the weight alone
ALL_ROWS = 1 << 20  # as a group: one palette for the whole weight
COMPONENT_SOURCES = ("codec", "vocoder", "speaker_encoder")  # the options that name another checkpoint
SOUND_OPTIONS = ("sound", "voices", *COMPONENT_SOURCES)
_MOST = 1 << 18  # of any count
_MOST_LENGTHS = 8
_MEGABYTES_IN = {"": 1, "kb": 1e-3, "mb": 1, "m": 1, "gb": 1e3, "g": 1e3, "mib": 1.048576, "gib": 1073.741824}

Value = TypeVar("Value")


@dataclass
class Option(Generic[Value]):
    """One option of `convert`: a descriptor that checks its value, and from which its flag is made.

    `kind` is bool, int, float or str; Path for a folder or a hub id; or tuple for files, if any. `shown_default`
    describes a default that depends on the model. Only the layouts that list it take an option that is `per_layout`.
    """

    kind: type
    default: Value
    help: str
    _: KW_ONLY
    choices: tuple[Any, ...] = ()
    bounds: tuple[int, int] = (1, _MOST)
    metavar: str | None = None
    shown_default: str | None = None
    per_layout: bool = False
    name: str = field(init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, options: ConvertOptions | None, owner: type) -> Value:
        value: Value = options.given.get(self.name, self.default) if options else self.default
        return value

    def __set__(self, options: ConvertOptions, value: Value) -> None:
        raise AttributeError(f"{self.name} cannot be changed. Make new options.")

    def _files(self, value: Any) -> tuple[Path, ...] | Literal[False] | None:
        if isinstance(value, int) and value in (0, 1):
            return () if value else False
        named = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if not all(isinstance(each, str | os.PathLike) for each in named):
            raise option_error(self.name, "True, a file or a list of files", value)
        return tuple(user_path(each) for each in named if each) or None

    def checked(self, value: Any) -> Any:
        """Check a value, and return it as one of Python's own types."""
        if self.kind is tuple:
            return self._files(value)
        if self.kind is bool:
            return check_bool(self.name, value)
        if self.kind is Path:
            if not isinstance(value, str | os.PathLike):
                raise option_error(self.name, "a folder or a hub id", value)
            return value
        if self.kind is str:
            value = check_type(self.name, value, str, "text")
        else:
            low, high = self.bounds
            wanted = "a whole number" if self.kind is int else "a number"
            value = check_type(self.name, value, int if self.kind is int else int | float, wanted)
            if not self.choices and not low <= value <= high:
                raise option_error(self.name, f"{wanted} from {low} to {high}", value)
        if self.choices and value not in self.choices:
            listed = ", ".join(map(str, self.choices))
            raise OptionError(f"`{self.name}` is {value!r}. Choose from: {listed}.", self.name)
        return value


class Lengths(Option[Value]):
    """One length, or a ladder of several, as a sequence or with commas. It reads as the longest."""

    def __get__(self, options: ConvertOptions | None, owner: type) -> Value:
        lengths = super().__get__(options, owner)
        longest: Value = lengths[-1] if isinstance(lengths, tuple) else lengths
        return longest

    def checked(self, value: Any) -> Any:
        """Check one length or several, and return it or a sorted tuple of them."""
        if isinstance(value, str) and re.fullmatch(r"\d{1,9}(, *\d{1,9})+", value):
            value = [int(length) for length in value.split(",")]
        if not (isinstance(value, list | tuple) and value):
            return super().checked(value)
        lengths = sorted({Option.checked(self, length) for length in value})
        if len(lengths) > _MOST_LENGTHS:
            raise option_error(self.name, f"at most {_MOST_LENGTHS} lengths", value)
        return tuple(lengths) if len(lengths) > 1 else lengths[0]


class AverageBits(Option[float | None]):
    """An average width within the bounds, or 16 for no compression."""

    def checked(self, value: Any) -> Any:
        """Check an average width, and return it."""
        try:
            return PLAIN if isinstance(value, int | float) and value == PLAIN else super().checked(value)
        except OptionError:
            low, high = self.bounds
            raise option_error(self.name, f"a number from {low} to {high}, or {PLAIN}", value) from None


class Megabytes(Option[float | None]):
    """A size: a number of megabytes, or text with a unit, such as "1GB"."""

    def checked(self, value: Any) -> Any:
        """Check a size, and return it in megabytes."""
        if not isinstance(value, str):
            return super().checked(value)
        found = re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+) *([a-z]*)", value.strip().lower())
        if not found or found[2] not in _MEGABYTES_IN:
            raise option_error(self.name, "a size such as 500MB or 1.5GB", value)
        return super().checked(round(float(found[1]) * _MEGABYTES_IN[found[2]], 6))


class ConvertOptions:
    """The keywords of `convert`, checked. Each reads as an attribute, and None leaves it at its default.

    Attributes:
        given: The options that were set, by name.

    Raises:
        OptionError: An option is unknown, has a wrong value, or conflicts with another.
    """

    layout: Option[str] = Option(str, "native", f"The tensor contract: {', '.join(owners('layouts'))}.")
    context: Option[int] = Lengths(
        int,
        1024,
        "Tokens that the KV cache holds, or that are read of a text to embed. 512,2048 is a ladder.",
        metavar="TOKENS",
        shown_default="512,1024,2048,4096 for a text model, up to its limit; Surya: up to 16320",
    )
    batch: Option[int] = Option(int, 64, "Tokens in a prefill block.", per_layout=True)
    step: Option[int] = Option(
        int,
        8,
        "Tokens in a decode step, which checks proposed ones. Equal to `batch`, one function serves both phases.",
        metavar="TOKENS",
        shown_default="8; 1 for recurrent models and Whisper",
        per_layout=True,
    )
    chunks: Option[int | None] = Option(
        int, None, "Packages to split the layers into.", shown_default="by size", per_layout=True
    )
    cache: Option[str] = Option(
        str,
        "state",
        "Keep the KV cache in a Core ML state, or pass it as inputs and outputs.",
        choices=("state", "io"),
        shown_default="by family",
        per_layout=True,
    )
    ring: Option[bool | None] = Option(
        bool,
        None,
        "Let sliding layers keep only their window, in the io cache.",
        shown_default="where a window is shorter than the context",
        per_layout=True,
    )
    precision: Option[str] = Option(
        str,
        "fp16",
        "Data type of weights and activations.",
        choices=("fp16", "fp32"),
        shown_default="fp16; embeds: fp32",
    )
    separate: Option[bool] = Option(
        bool, False, "Save prefill and decode as separate packages.", per_layout=True
    )
    max_questions: Option[int] = Option(int, 16, "For pointer: questions in one pass.", per_layout=True)
    max_options: Option[int] = Option(int, 32, "For pointer: options in one question.", per_layout=True)
    pooling: Option[Literal["mean", "first", "last"] | None] = Option(
        str,
        None,
        "For embedding: which tokens make a text's vector.",
        choices=("mean", "first", "last"),
        shown_default="the model's",
        per_layout=True,
    )
    lut: Option[int | None] = Option(
        int, None, "Store the layers as palettes of 1, 2, 3, 4, 6 or 8 bits.", choices=WIDTHS, metavar="BITS"
    )
    bits: Option[float | None] = AverageBits(
        float,
        None,
        "The layers' average bits a weight, from 1 to 8, as palettes. 16 turns compression off.",
        bounds=(1, 8),
        metavar="BITS",
        shown_default="int8",
    )
    max_size: Option[float | None] = Megabytes(
        float,
        None,
        "Make the best bundle that fits a size, such as 1GB or 500MB.",
        bounds=(0, 10**6),
        metavar="SIZE",
    )
    group: Option[int] = Option(int, 8, "Output rows that share one palette.", bounds=(1, ALL_ROWS))
    head_group: Option[int | None] = Option(
        int, None, "For anemll: the head's own `group`.", bounds=(1, ALL_ROWS), per_layout=True
    )
    embedding_group: Option[int | None] = Option(
        int, None, "For anemll: the embeddings' own `group`.", bounds=(1, ALL_ROWS), per_layout=True
    )
    head_lut: Option[int | None] = Option(
        int,
        None,
        "Palettize the head to this many bits; 16 leaves it uncompressed.",
        choices=(*WIDTHS, PLAIN),
        metavar="BITS",
        shown_default="8 with `lut`",
    )
    embedding_bits: Option[int | None] = Option(
        int,
        None,
        "Store the token embeddings in a table of this many bits.",
        choices=(*WIDTHS, PLAIN),
        metavar="BITS",
        shown_default="8 in a compressed native bundle",
    )
    int8: Option[bool | None] = Option(
        bool, None, "Store weights as int8 with a scale for each row.", shown_default="in native"
    )
    share_embeddings: Option[bool | None] = Option(
        bool,
        None,
        "Let the host read tied embeddings from the head's weights.",
        shown_default="on",
        per_layout=True,
    )
    calibrate: Option[tuple[Path, ...] | Literal[False] | None] = Option(
        tuple,
        None,
        "Fit palettes on built-in samples, or on text, image or audio files.",
        metavar="[FILE]",
        shown_default="under 6 bits",
    )
    rotate: Option[bool | None] = Option(
        bool,
        None,
        "With `calibrate`: rotate the residual stream (QuaRot).",
        shown_default="where that is exact and the layout allows",
    )
    tune: Option[bool | None] = Option(
        bool, None, "With `calibrate`: also use gradients, which needs torch.", shown_default="off"
    )
    fit_range: Option[bool | None] = Option(
        bool, None, "Rescale activations to fit fp16.", shown_default="by family"
    )
    patches: Option[int | None] = Lengths(
        int,
        None,
        "The largest image for a tower that reads it whole. 1024,4096 is a ladder.",
        metavar="PATCHES",
        shown_default="a ladder up to 4096; Surya: 15552",
        per_layout=True,
    )
    prompt_length: Option[int | None] = Option(
        int,
        None,
        "Tokens in a prefill that takes the whole prompt.",
        shown_default="the sample's",
        per_layout=True,
    )
    prefix: Option[str | None] = Option(
        str, None, "The start of each package's name.", shown_default="by layout", per_layout=True
    )
    sound: Option[bool] = Option(
        bool, False, "For a model that speaks: add its published `codec` and `vocoder`.", per_layout=True
    )
    codec: Option[PathLike | None] = Option(
        Path, None, "The codec's checkpoint: a folder or a hub id.", metavar="SOURCE", per_layout=True
    )
    vocoder: Option[PathLike | None] = Option(
        Path, None, "The vocoder's checkpoint: a folder or a hub id.", metavar="SOURCE", per_layout=True
    )
    speaker_encoder: Option[PathLike | None] = Option(
        Path, None, "A WavLM checkpoint, to take voices from recordings.", metavar="SOURCE", per_layout=True
    )
    voices: Option[PathLike | None] = Option(
        Path,
        None,
        "For a model that speaks: a JSON file of voices, or a model that has one.",
        metavar="FILE",
        shown_default="the model's own",
        per_layout=True,
    )
    self_test: Option[bool | None] = Option(
        bool,
        None,
        "Store a probe and its logits, for any host to replay on its device.",
        shown_default="in native",
    )
    measure: Option[bool | None] = Option(
        bool, None, "Measure what compression lost, on a short built-in sample.", shown_default="on"
    )
    compile: Option[bool] = Option(bool, False, "On macOS, also write each package as an .mlmodelc.")
    adapter: Option[PathLike | None] = Option(
        Path, None, "A PEFT LoRA adapter to merge: a folder or a hub id.", metavar="DIR"
    )
    revision: Option[str | None] = Option(str, None, "A hub model's branch, tag or commit.")
    force: Option[bool] = Option(bool, False, "Replace an existing bundle.")
    dry_run: Option[bool] = Option(bool, False, "Show the packages, their layers and sizes. Writes nothing.")

    def __init__(self, **values: Any) -> None:
        known, given = self.fields(), {}
        for name, value in values.items():
            if value is None:
                continue
            if name not in known:
                raise OptionError(f"There is no option {name!r}. Choose from: {', '.join(known)}.", name)
            if (checked := known[name].checked(value)) is not None:
                given[name] = checked
        self.given: Mapping[str, Any] = MappingProxyType(given)
        if (self.lut is not None) + (self.bits is not None) + bool(self.int8) > 1:
            raise OptionError("`lut`, `bits` and `int8` each say how to store the layers. Give one of them.")
        if self.ring and given.get("cache") == "state":
            raise OptionError(
                "`ring` needs the host to own the cache. Leave out `cache`, or make it io.", "ring"
            )
        taken = [name for name in ("lut", "bits", "int8") if given.get(name)]
        if self.max_size is not None and taken:
            raise OptionError(
                f"`max_size` chooses how to store the layers. Leave out `{taken[0]}`.", taken[0]
            )

    @property
    def ladder(self) -> tuple[int, ...]:
        """Each length of `context`, shortest first."""
        lengths = self.given.get("context") or self.context
        return lengths if isinstance(lengths, tuple) else (lengths,)

    @classmethod
    def fields(cls) -> dict[str, Option[Any]]:
        """Return every option's declaration, by name."""
        return {name: value for name, value in vars(cls).items() if isinstance(value, Option)}

    def over(self, defaults: ConvertOptions) -> ConvertOptions:
        """Return these options, with those of `defaults` that these do not set."""
        merged = ConvertOptions()
        merged.given = MappingProxyType({**defaults.given, **self.given})
        return merged

    def __repr__(self) -> str:
        return f"ConvertOptions({', '.join(f'{name}={value!r}' for name, value in self.given.items())})"

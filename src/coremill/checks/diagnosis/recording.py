"""The format of a recording: a folder of a host's calls. docs/reference/writing-a-host.md specifies it."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.tensors import Array
from coremill.utils.files import inside, read_json_object, refuse_lfs_pointer

INDEX_NAME = "index.json"
FORMAT_VERSION = 2


class Prompt(msgspec.Struct, frozen=True, omit_defaults=True):
    """A prompt: one of `text`, `messages` and `audio`. In a recording, images and audio are the names of its files."""

    text: str | None = None
    raw: bool = False
    system: str | None = None
    messages: list[dict[str, Any]] | None = None
    audio: str | None = None
    language: str | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.text, self.messages, self.audio)) != 1:
            raise ValueError("a prompt has one of text, messages and audio")


class RecordedCall(msgspec.Struct, frozen=True):
    """One call of a package's function, with the files of its inputs and outputs."""

    package: str
    inputs: dict[str, str]  # a file for each port
    function: str | None = None  # None is the package's default
    outputs: dict[str, str] = {}


class Index(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The contents of a recording's `index.json`."""

    format_version: int
    engine: str | None = None
    prompt: Prompt | None = None
    prompt_ids: list[int] | None = None
    tokens: list[int] = []  # those that the host chose
    logits: list[str] = []  # for each of `tokens`, the joined scores that it was chosen from
    calls: list[RecordedCall]


def write_index(index: Index, folder: Path) -> None:
    """Write a recording's `index.json`."""
    (folder / INDEX_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(index), indent=1) + b"\n")


class Recording:
    """An open recording, whose index has been checked."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / INDEX_NAME
        if not self.path.is_file():
            raise CoremillError(f"There is no {self.path}. `coremill record` shows what a recording holds.")
        values = read_json_object(self.path)
        if isinstance(version := values.get("format_version"), int) and version > FORMAT_VERSION:
            raise UnsupportedError(
                f"{self.path} is in format version {version}, and this coremill reads up to {FORMAT_VERSION}. "
                "Upgrade coremill."
            )
        try:
            self.index = msgspec.convert(values, Index)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise CoremillError(f"{self.path} is not a recording's index: {error}. Correct it.") from None
        if not self.index.calls:
            raise CoremillError(f"{self.path} lists no calls. Record at least one.")

    def array(self, name: str) -> Array:
        """Read one of the recording's arrays as float64, whatever type it was saved in."""
        path = inside(self.path.parent, name, self.path)
        if not path.is_file():
            raise CoremillError(f"{self.path} names {name}, which is missing. Copy the whole recording.")
        with path.open("rb") as file:
            refuse_lfs_pointer(file.read(64), path)
        try:  # mapped, so that a header cannot ask for more memory than the file holds
            values = np.lib.format.open_memmap(path, "r")
        except Exception as error:  # numpy lets its header parser's own errors through
            raise CoremillError(f"{path} is not a whole .npy file ({error}). Save it again.") from None
        if values.dtype.kind not in "biuf":
            raise CoremillError(f"{path} holds {values.dtype}, not numbers. Save it as float32 or int32.")
        with np.errstate(all="ignore"):
            return np.array(values, np.float64)

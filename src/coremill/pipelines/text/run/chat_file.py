"""Read and write a saved chat, as docs/reference/bundle-format.md specifies it. Swift shares the format."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np

from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array
from coremill.runtime.chat_template import Message
from coremill.runtime.messages import read_messages
from coremill.utils.files import PathLike, read_bytes, user_path
from coremill.utils.keywords import json_value
from coremill.utils.outputs import write_output

VERSION = 1
_MAGIC = b"coremill-chat\n"

_Type = Literal["fp16", "fp32", "int32"]
_TYPES: dict[Any, _Type] = {DataType(name).numpy: name for name in get_args(_Type)}
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]


class _Blob(msgspec.Struct):
    offset: _Count
    size: _Count
    sha256: str


class _Picture(msgspec.Struct, tag_field="type", tag="image"):
    width: _Count
    height: _Count
    rgb: _Blob


class _Array(msgspec.Struct):
    type: _Type
    shape: list[_Count]
    data: _Blob


class _Cache(msgspec.Struct):
    bundle: str
    ids: list[_Count]
    arrays: dict[str, _Array]
    fork: _Count = 0


class _Version(msgspec.Struct):
    version: int


class _Record(_Version, omit_defaults=True):
    messages: list[dict[str, Any]]
    turns: _Count = 1
    cache: _Cache | None = None
    sampler: str | None = None


@dataclass
class SavedCache:
    """A sequence's KV caches and recurrent states, with the content hash of the bundle that made them."""

    bundle: str
    ids: list[int]
    fork: int
    arrays: Mapping[str, Array]


@dataclass
class ChatFile:
    """A saved chat.

    Attributes:
        messages: The history.
        turns: How many turns the cache's prompt held.
        cache: The cache, if there is one. Its arrays are read only for the bundle that made it.
        sampler: The seed and the state of a seeded chat's random numbers, as JSON.
        is_damaged: Whether any part of the file was found damaged.
    """

    messages: list[Message]
    turns: int = 1
    cache: SavedCache | None = None
    sampler: str | None = None
    is_damaged: bool = False


@dataclass
class _BlobWriter:
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0

    def add(self, data: bytes) -> _Blob:
        self.pieces.append(data)
        self.size += len(data)
        return _Blob(self.size - len(data), len(data), hashlib.sha256(data).hexdigest())


@dataclass
class _BlobReader:
    data: memoryview
    found_damage: bool = False

    def read(self, blob: _Blob) -> memoryview | None:
        piece = self.data[blob.offset : blob.offset + blob.size]
        if hashlib.sha256(piece).hexdigest() == blob.sha256:
            return piece
        self.found_damage = True
        return None


def _saved_part(part: dict[str, Any], blobs: _BlobWriter) -> Any:
    if part["type"] == "text":
        return part
    from coremill.media.images import page_of

    picture = page_of(part).picture
    return _Picture(picture.width, picture.height, blobs.add(picture.tobytes()))


def _saved_messages(messages: Sequence[Message], blobs: _BlobWriter) -> list[dict[str, Any]]:
    """Return the messages as they are, but for their pictures, whose pixels become blobs."""
    saved = []
    for message, checked in zip(messages, read_messages(messages) if messages else [], strict=True):
        parts = checked["content"]
        if any(part["type"] == "image" for part in parts):
            others = json_value("messages", {**message, "content": None})
            saved.append(others | {"content": [_saved_part(part, blobs) for part in parts]})
        else:
            saved.append(json_value("messages", dict(message)))
    return saved


def write_chat(path: PathLike, chat: ChatFile) -> None:
    """Write the file. An earlier one stays until this one is whole."""
    blobs = _BlobWriter()
    record = _Record(VERSION, _saved_messages(chat.messages, blobs), chat.turns, sampler=chat.sampler)
    if chat.cache:
        arrays = {
            name: _Array(_TYPES[array.dtype], list(array.shape), blobs.add(array.tobytes()))
            for name, array in sorted(chat.cache.arrays.items())
        }
        record.cache = _Cache(chat.cache.bundle, chat.cache.ids, arrays, chat.cache.fork)
    json = msgspec.json.encode(record)
    line = hashlib.sha256(json).hexdigest().encode() + b" " + json + b"\n"
    write_output(path, [_MAGIC, line, *blobs.pieces, b"\n", line])


def _read_message(saved: dict[str, Any], blobs: _BlobReader) -> Message:
    """Return a saved message with its pictures. One whose pixels are damaged is left out."""
    if not isinstance(saved.get("content"), list):
        return saved
    parts = []
    for part in saved["content"]:
        if not (isinstance(part, dict) and part.get("type") == "image"):
            parts.append(part)
            continue
        from PIL import Image

        picture = msgspec.convert(part, _Picture)
        if (rgb := blobs.read(picture.rgb)) is not None:
            image = Image.frombytes("RGB", (picture.width, picture.height), bytes(rgb))
            parts.append({"type": "image", "image": image})
    return saved | {"content": parts}


def _read_cache(saved: _Cache, bundle: str, blobs: _BlobReader) -> SavedCache:
    arrays = {}
    for name, array in saved.arrays.items() if saved.bundle == bundle else ():
        if (data := blobs.read(array.data)) is not None:
            arrays[name] = np.frombuffer(data, DataType(array.type).numpy).reshape(array.shape)
    return SavedCache(saved.bundle, saved.ids, saved.fork, arrays)


def read_chat(path: PathLike, bundle: str) -> ChatFile:
    """Read a file. The cache's arrays are read only if `bundle` is its content hash.

    Raises:
        CoremillError: The file is missing or newer, or neither copy of its history is whole.
    """
    file = user_path(path)
    data = read_bytes(file)
    end = data.find(b"\n", len(_MAGIC))
    first = data[len(_MAGIC) : end if end >= 0 else None]
    start_of_last = data.rfind(b"\n", 0, -1) + 1
    last = data[start_of_last:-1]
    try:
        line = next(
            each for each in (first, last) if each[:64] == hashlib.sha256(each[65:]).hexdigest().encode()
        )
        version = msgspec.json.decode(line[65:], type=_Version).version
        if version > VERSION:
            raise UnsupportedError(
                f"{file} is a chat of version {version}, and this coremill reads up to {VERSION}. Upgrade coremill."
            )
        record = msgspec.json.decode(line[65:], type=_Record)
        blobs = _BlobReader(memoryview(data)[len(_MAGIC) + len(line) + 1 :])
        messages = [_read_message(message, blobs) for message in record.messages]
        cache = _read_cache(record.cache, bundle, blobs) if record.cache else None
    except (StopIteration, ValueError, RecursionError, msgspec.MsgspecError):
        raise CoremillError(f"{file} is not a saved chat, or is too damaged to read.") from None
    is_framed = data.startswith(_MAGIC) and data.endswith(b"\n") and first == last and start_of_last > end
    return ChatFile(
        messages, max(record.turns, 1), cache, record.sampler, blobs.found_damage or not is_framed
    )

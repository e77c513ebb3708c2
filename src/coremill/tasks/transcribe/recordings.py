"""Sound as 16 kHz mono samples, read a block at a time from a file of any rate and channel count."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import soxr

from coremill.errors import CoremillError, UnsupportedError, warn
from coremill.formats.tensors import Array
from coremill.utils.extras import needing_extra
from coremill.utils.files import PathLike, refuse_lfs_pointer, user_path

RATE = 16000
AudioSource = PathLike | bytes | Array

_BLOCK_SECONDS = 2
_MOST_BLOCK_VALUES = 1 << 20
_FORMATS = "WAV, FLAC, Ogg, MP3, M4A or a video"
_CONTAINERS = {
    rb"....(ftyp|moov|wide)": "MP4, M4A or MOV",
    rb"\x1aE\xdf\xa3": "WebM or Matroska",
    rb"\xff[\xf1\xf9]": "AAC",
    rb"0&\xb2u": "WMA",
    rb"#!AMR": "AMR",
    rb"RIFF....AVI ": "AVI",
}
_SOMETIMES_CONTAINERS = {b"caff": "CAF", b"ID3": "MP3 or AAC"}  # libsndfile reads these with some codecs
_CHUNK = re.compile(rb"\0?[\w ]{4}(.{4})", re.DOTALL)  # a name and a size
_CANCELLED, _FAINT = 0.02, 1e-7  # a share of the channels' power, and a power of -70 dB
_SHORT_DATA = re.compile(r"^data : (\d+) \(should be \d+\)", re.MULTILINE)  # in libsndfile's log
_TRAILING_TAGS = (b"TAG", b"APETAGEX", b"LYRICS")
_MOST_UNREAD = 4096  # bytes
_UNKNOWN_LENGTH = 0x7FF00000  # a WAV that was written to a pipe claims at least this


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, and a seek in an MP3 garbles the next frames."""
        return False


@dataclass(frozen=True)
class AudioStream:
    name: str
    seconds: float  # as the file states it
    blocks: Iterator[Array]


def checked_samples(samples: Array, name: str = "The audio") -> Array:
    values = np.asarray(samples)
    if values.ndim != 1 or values.dtype.kind != "f":
        raise CoremillError(
            f"{name} is {values.dtype} {list(values.shape)}. Give a file, or a flat array of 16 kHz floats."
        )
    if not len(values):
        raise CoremillError(f"{name} has no samples.")
    if not np.isfinite(values).all():
        raise CoremillError(f"{name} holds NaN or infinity. Export it again.")
    return values.astype(np.float32, copy=False)


def _why_it_stopped_early(stream: _Stream) -> str | None:
    """libsndfile reads only the first of joined streams, guesses some MP3s' lengths, and trusts a WAV's header."""
    rest = os.pread(stream.name, _MOST_UNREAD + 1, os.lseek(stream.name, 0, os.SEEK_CUR))
    if len(rest) <= _MOST_UNREAD or rest.startswith(_TRAILING_TAGS):
        return None
    if stream.format in ("MP3", "OGG") and any(rest):
        return "its decoder stops: it is several files joined, or does not state its length. Save it again as WAV"
    chunk = _CHUNK.match(rest)
    is_chunk = chunk and int.from_bytes(chunk[1], "little") < os.fstat(stream.name).st_size
    if (
        stream.format in ("WAV", "WAVEX")
        and (not is_chunk or rest.startswith(b"RIFF"))
        and (any(rest) or not stream.frames)
    ):
        return (
            "its header says that it ends, as a recorder may leave it. Mend it with ffmpeg's -ignore_length 1"
        )
    return None


def _seems_cut_off(stream: _Stream, frames_read: int) -> bool:
    if stream.format == "MP3":
        return bool(frames_read < 0.9 * stream.frames)
    claim = _SHORT_DATA.search(stream.extra_info)
    return int(claim[1]) < _UNKNOWN_LENGTH if claim else "lacks an end-of-stream" in stream.extra_info


def _decoded(name: str, stream: _Stream) -> Iterator[tuple[int, Array]]:
    rate, done = stream.samplerate, 0
    frames = min(_BLOCK_SECONDS * rate, _MOST_BLOCK_VALUES // stream.channels)
    try:
        while len(block := stream.read(frames, "float32", always_2d=True)):
            done += len(block)
            yield rate, block
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise CoremillError(
            f"{name} is damaged after {done / rate:.1f} s ({cause}). Copy it again."
        ) from None
    if cause := _why_it_stopped_early(stream):
        raise UnsupportedError(f"{name} goes on past {done / rate:.1f} s, where {cause}.")
    if done and _seems_cut_off(stream, done):
        warn(f"{name} ends after {done / rate:.1f} s, sooner than it says. It may be cut off.")


def _gathered(decoded: Iterator[tuple[int, Array]]) -> Iterator[tuple[int, Array]]:
    """In blocks of a second or so. A codec's frames are too short to tell whether channels cancel."""
    for (rate, _), run in groupby(decoded, lambda each: (each[0], each[1].shape[1])):
        waiting: list[Array] = []
        for _, block in run:
            waiting.append(block)
            if sum(map(len, waiting)) >= rate:
                yield rate, np.concatenate(waiting)
                waiting = []
        if waiting:
            yield rate, np.concatenate(waiting)


def _mixed(name: str, decoded: Iterator[tuple[int, Array]]) -> Iterator[tuple[int, Array]]:
    """The channels' mean, or where that cancels, one of them."""
    chosen = None
    for rate, block in _gathered(decoded):
        mono = checked_samples(block.mean(axis=1), name)
        powers = np.square(block, dtype=np.float64).mean(axis=0)
        left = np.square(mono * len(powers), dtype=np.float64).mean()
        if powers.max() > _FAINT and left < _CANCELLED * powers.sum():
            if chosen is None or chosen >= len(powers):
                chosen = int(powers.argmax())
                warn(
                    f"The channels of {name} cancel each other, so channel {chosen + 1} is used where they do."
                )
            mono = np.ascontiguousarray(block[:, chosen])
        yield rate, mono


def _resampled(name: str, decoded: Iterator[tuple[int, Array]]) -> Iterator[Array]:
    seconds = 0.0
    for rate, run in groupby(_mixed(name, decoded), itemgetter(0)):
        resampler = None if rate == RATE else soxr.ResampleStream(rate, RATE, 1)
        for _, mono in run:
            seconds += len(mono) / rate
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
    if seconds * RATE < 1:
        raise CoremillError(f"{name} has no samples. Record or copy it again.")


@contextmanager
def _open_file(name: str, file: IO[bytes]) -> Iterator[AudioStream]:
    if not (start := os.pread(file.fileno(), 64, 0)):
        raise CoremillError(f"{name} is empty. Record or copy it again.")
    refuse_lfs_pointer(start, Path(name))
    kind, cause = (
        next((kind for sign, kind in _CONTAINERS.items() if re.match(sign, start, re.DOTALL)), None),
        "",
    )
    try:
        stream = None if kind else _Stream(os.dup(file.fileno()))
    except soundfile.LibsndfileError as error:
        stream, cause = None, f" ({error.error_string.rstrip('.')})"
        kind = next((kind for sign, kind in _SOMETIMES_CONTAINERS.items() if start.startswith(sign)), None)
    if stream is not None:
        with stream:
            yield AudioStream(
                name, stream.frames / stream.samplerate, _resampled(name, _decoded(name, stream))
            )
        return
    if kind:
        with needing_extra("media", f"{name} is {kind}, and reading that"):
            from coremill.tasks.transcribe.containers import open_track
        file.seek(0)
        with open_track(name, file) as track:
            if track:
                yield AudioStream(name, track[0], _resampled(name, track[1]))
                return
    raise CoremillError(
        f"{name} is {f'a damaged {kind} file' if kind else f'damaged, or is not sound{cause}'}. Give {_FORMATS}."
    )


@contextmanager
def open_recording(source: AudioSource) -> Iterator[AudioStream]:
    """A file is told by its content, not by its name."""
    if isinstance(source, bytes):
        with tempfile.TemporaryFile(buffering=0) as copy:
            copy.write(source)
            copy.seek(0)
            with _open_file("The audio", copy) as recording:
                yield recording
    elif isinstance(source, str | os.PathLike):
        path = user_path(source)
        try:
            file = path.open("rb", buffering=0)
        except OSError as error:
            raise CoremillError(f"Cannot read {path}: {error.strerror}.") from None
        with file:
            if not file.seekable():
                raise UnsupportedError(f"{path} is a pipe. Save the sound to a file first.")
            with _open_file(str(path), file) as recording:
                yield recording
    else:
        samples = checked_samples(source)
        yield AudioStream("The audio", len(samples) / RATE, iter([samples]))


def read_samples(source: AudioSource) -> Array:
    with open_recording(source) as recording:
        return np.concatenate(list(recording.blocks))

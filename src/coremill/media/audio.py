"""Read sound of any rate and channel count as blocks of 16 kHz mono samples, and cut it at pauses."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import soundfile
import soxr

from coremill.errors import (
    CoremillError,
    OptionError,
    UnsupportedError,
    needing_extra,
    warn,
    without_warnings,
)
from coremill.formats.tensors import Array
from coremill.utils.files import PathLike, open_input, refuse_lfs_pointer, user_path

RATE = 16000
AudioSource = PathLike | bytes | Array

_MOST_BLOCK_VALUES = 1 << 20
_FORMATS = "WAV, FLAC, Ogg, MP3, M4A or a video"
_SLACK = 0.25  # seconds by which a whole MP3 may fall short of its stated length
_CHUNK = re.compile(rb"\0?[\w ]{4}(.{4})", re.DOTALL)  # a name and a size
_CANCELLED, _FAINT = 0.02, 1e-7  # a share of the channels' power, and a power of -70 dB
# libsndfile's log gives the bytes that a header states, and those that the file has.
_SHORT_DATA = re.compile(
    r"^ *(?:data|SSND|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE
)
_TRAILING_TAGS = (b"TAG", b"APETAGEX", b"LYRICS")
_MOST_UNREAD = 4096  # bytes
_UNKNOWN_LENGTHS = range(0x7FF00000, 1 << 32)  # what a WAV that was written to a pipe states

Blocks = Iterator[tuple[int, Array]]  # each a rate, and float32 [frames, channels]

_PAUSE = RATE // 10
_SHORTEST = RATE // 2
_SEARCHED = 5 * RATE

SUFFIXES = (
    ".wav",
    ".flac",
    ".ogg",
    ".oga",
    ".opus",
    ".mp3",
    ".aif",
    ".aiff",
    ".m4a",
    ".aac",
    ".wma",
    ".webm",
    ".mp4",
    ".mov",
    ".caf",
)


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Return False. Otherwise soundfile seeks after each read, and a seek in an MP3 garbles the next frames."""
        return False


@dataclass(frozen=True)
class AudioStream:
    """An open recording, which yields blocks of 16 kHz mono samples."""

    name: str
    seconds: float  # as the file states it
    blocks: Iterator[Array]


def checked_samples(samples: Array, name: str = "The audio") -> Array:
    """Return an array of floats as float32 from -1 to 1. One that passes those, as on the 16-bit scale, is scaled."""
    values = np.asarray(samples)
    if values.ndim != 1 or values.dtype.kind != "f":
        raise CoremillError(
            f"{name} is {values.dtype} {list(values.shape)}. Give a file, or a flat array of 16 kHz floats."
        )
    if not len(values):
        raise CoremillError(f"{name} has no samples.")
    if not np.isfinite(values).all():
        raise CoremillError(f"{name} holds NaN or infinity. Export it again.")
    return np.asarray(values / max(1, values.max(), -values.min()), np.float32)


def _why_it_stopped_early(stream: _Stream) -> str | None:
    """Return why much of a file was left unread, or None if it was not.

    libsndfile reads only the first of joined streams, guesses some MP3s' lengths, and trusts a WAV's header.
    """
    rest = os.pread(stream.name, _MOST_UNREAD + 1, os.lseek(stream.name, 0, os.SEEK_CUR))
    if len(rest) <= _MOST_UNREAD or rest.startswith(_TRAILING_TAGS):
        return None
    if stream.format in ("MP3", "OGG") and any(rest):
        return "its decoder stops: it is several files joined, or does not state its length. Save it again as WAV"
    chunk = _CHUNK.match(rest)
    is_chunk = chunk and int.from_bytes(chunk[1], "little") < os.fstat(stream.name).st_size
    has_stray_data = (not is_chunk or rest.startswith(b"RIFF")) and (any(rest) or not stream.frames)
    if stream.format in ("WAV", "WAVEX") and has_stray_data:
        return (
            "its header says that it ends, as a recorder may leave it. Mend it with ffmpeg's -ignore_length 1"
        )
    return None


def _seems_cut_off(stream: _Stream, frames_read: int) -> bool:
    if stream.format in ("MP3", "FLAC"):
        return bool(frames_read < stream.frames - _SLACK * stream.samplerate and stream.frames < 1 << 62)
    sizes = ((int(stated), int(found)) for stated, found in _SHORT_DATA.findall(stream.extra_info))
    is_short = any(stated > found + 64 and stated not in _UNKNOWN_LENGTHS for stated, found in sizes)
    return is_short or "lacks an end-of-stream" in stream.extra_info


def _open_stream(path: Path) -> _Stream:
    with open_input(path) as file:  # by descriptor, so that the name's suffix does not count
        return _Stream(os.dup(file.fileno()))


def _decode(name: str, path: Path) -> Blocks:
    with _open_stream(path) as stream:
        rate, done, damage = stream.samplerate, 0, None
        # Blocks are short, as one with damage is lost.
        size = min(rate // 4 + 1, _MOST_BLOCK_VALUES // stream.channels)
        # A WAV is read only to its stated length, or libsndfile goes on into the tags.
        last = stream.frames if stream.format.startswith("WAV") else sys.maxsize
        try:
            while len(block := stream.read(min(size, last - done), "float32", always_2d=True)):
                done += len(block)
                yield rate, block
        except soundfile.LibsndfileError as error:
            damage = error.error_string.rstrip(".")
        unread = os.fstat(stream.name).st_size - os.lseek(stream.name, 0, os.SEEK_CUR)
        if damage and (unread > _MOST_UNREAD or not done):
            raise CoremillError(f"{name} is damaged after {done / rate:.1f} s ({damage}). Copy it again.")
        if cause := _why_it_stopped_early(stream):
            raise UnsupportedError(f"{name} goes on past {done / rate:.1f} s, where {cause}.")
        if done and (damage or _seems_cut_off(stream, done)):
            warn(f"{name} ends after {done / rate:.1f} s, sooner than it says. It may be cut off.")


def _gathered(decoded: Blocks) -> Blocks:
    """Join blocks into a second or so each. A codec's frames are too short to tell whether channels cancel."""
    for (rate, _), run in groupby(decoded, lambda each: (each[0], each[1].shape[1])):
        waiting: list[Array] = []
        for _, block in run:
            waiting.append(block)
            if sum(map(len, waiting)) >= rate:
                yield rate, np.concatenate(waiting)
                waiting = []
        if waiting:
            yield rate, np.concatenate(waiting)


def _mixed(name: str, decoded: Blocks) -> Blocks:
    """Mix down to mono: the channels' mean, or the loudest channel where they cancel."""
    chosen = None
    for rate, block in _gathered(decoded):
        mono = block.mean(axis=1)
        if not np.isfinite(mono).all():
            raise CoremillError(f"{name} holds NaN or infinity. Export it again.")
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


def _resampled(name: str, decoded: Blocks) -> Iterator[Array]:
    for rate, run in groupby(_mixed(name, decoded), itemgetter(0)):
        resampler = None if rate == RATE else soxr.ResampleStream(rate, RATE, 1)
        for _, mono in run:
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _mix_tracks(tracks: Sequence[Iterator[Array]]) -> Iterator[Array]:
    """Yield the mean of tracks that start together."""
    waiting = [np.empty(0, np.float32) for _ in tracks]
    while True:
        for index, track in enumerate(tracks):
            while not len(waiting[index]) and (block := next(track, None)) is not None:
                waiting[index] = block
        count = min((len(each) for each in waiting if len(each)), default=0)
        if not count:
            return
        yield np.sum([each[:count] for each in waiting if len(each)], axis=0) / np.float32(len(tracks))
        waiting = [each[count:] for each in waiting]


def _within_range(decode: Callable[[], Blocks]) -> Blocks:
    """Scale floats by their peak if that passes 1, as it does on the 16-bit scale."""
    with without_warnings():  # the second pass gives them
        peak = max((np.abs(block).max(initial=1) for _, block in decode()), default=1)
    for rate, block in decode():
        yield rate, block / peak if np.isfinite(peak) else block


def _open_file(name: str, path: Path, track: int | None) -> AudioStream:
    with open_input(path) as file:
        if not file.seekable():
            raise UnsupportedError(f"{name} is a pipe. Save the sound to a file first.")
        if not (start := file.read(64)):
            raise CoremillError(f"{name} is empty. Record or copy it again.")
    refuse_lfs_pointer(start, name)
    try:
        with _open_stream(path) as stream:
            seconds, has_floats = stream.frames / stream.samplerate, stream.subtype in ("FLOAT", "DOUBLE")
        decoders = [partial(_decode, name, path)]
        if track not in (None, 1):
            raise OptionError(f"{name} has one sound track. Leave out `track`.", "track")
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        with needing_extra(
            "media", f"{name} is no whole WAV, FLAC, Ogg or MP3 ({cause}), and any other kind"
        ):
            from coremill.media.containers import decode_track, find_tracks
        if (found := find_tracks(name, path, track)) is None:
            raise CoremillError(f"{name} is damaged, or is not sound ({cause}). Give {_FORMATS}.") from None
        seconds, indices, has_floats = found
        decoders = [partial(decode_track, name, path, index) for index in indices]
    tracks = [_resampled(name, _within_range(decode) if has_floats else decode()) for decode in decoders]
    return AudioStream(name, seconds, _at_least_one_sample(name, _mix_tracks(tracks)))


def _at_least_one_sample(name: str, blocks: Iterator[Array]) -> Iterator[Array]:
    if (first := next(blocks, None)) is None:
        raise CoremillError(f"{name} has no samples. Record or copy it again.")
    yield first
    yield from blocks


@contextmanager
def open_recording(source: AudioSource, track: int | None = None) -> Iterator[AudioStream]:
    """Open a file, its bytes or 16 kHz samples. `track` picks one sound track, where by default all are mixed."""
    if isinstance(source, bytes):
        with tempfile.NamedTemporaryFile() as copy:
            copy.write(source)
            copy.flush()
            yield _open_file("The audio", Path(copy.name), track)
    elif isinstance(source, str | os.PathLike):
        yield _open_file(str(user_path(source)), user_path(source), track)
    else:
        samples = checked_samples(source)
        yield AudioStream("The audio", len(samples) / RATE, iter([samples]))


def read_samples(source: AudioSource) -> Array:
    """Read a whole recording as 16 kHz mono samples."""
    with open_recording(source) as recording:
        return np.concatenate(list(recording.blocks))


def _quietest(samples: Array) -> int:
    """Return the middle of the quietest tenth of a second, or of the last such if there is a tie."""
    totals = np.cumsum(np.square(samples, dtype=np.float64))
    energies = totals[_PAUSE:] - totals[:-_PAUSE]
    return len(energies) - int(energies[::-1].argmin()) + _PAUSE // 2


def split_at_pauses(blocks: Iterable[Array], longest: int) -> Iterator[Array]:
    """Yield the sound in pieces of at most `longest` samples, cut at pauses. `longest` is a second or more."""
    waiting = np.empty(0, np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block]) if len(waiting) else block
        while len(waiting) >= longest + _SHORTEST:
            piece, waiting = cut_at_pause(waiting, longest)
            yield piece
    while len(waiting) > longest:  # cut early enough to leave more than a scrap
        piece, waiting = cut_at_pause(waiting, len(waiting) - _SHORTEST)
        yield piece
    yield waiting


def cut_at_pause(samples: Array, latest: int) -> tuple[Array, Array]:
    """Cut samples in two at the quietest point in the last seconds before `latest`."""
    earliest = max(latest - _SEARCHED, latest // 2)
    cut = earliest + _quietest(samples[earliest:latest])
    return samples[:cut], samples[cut:]

"""Mono samples as the bytes of a sound file, whole or piece by piece."""

import io
import struct
from collections.abc import Iterable, Iterator

import numpy as np
import soundfile

from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.utils.keywords import option_error

# libsndfile's encoding, byte order and container.
_FORMATS = {
    "wav": ("PCM_16", None, "WAV"),
    "flac": ("PCM_16", None, "FLAC"),
    "mp3": ("MPEG_LAYER_III", None, "MP3"),
    "opus": ("OPUS", None, "OGG"),
    "pcm": ("PCM_16", "LITTLE", "RAW"),
}
_UNKNOWN = 0xFFFFFFFF


def encode_sound(samples: Array, sample_rate: int, format: str = "wav") -> bytes:
    """`format` is wav, flac, mp3, opus, or pcm for bare little-endian samples of 16 bits."""
    if format not in _FORMATS:
        raise option_error("format", f"one of {', '.join(_FORMATS)}", format)
    try:
        soundfile.write(file := io.BytesIO(), np.clip(samples, -1, 1), sample_rate, *_FORMATS[format])
    except soundfile.LibsndfileError as error:
        raise CoremillError(f"This sound cannot be written as {format}: {error.error_string}") from None
    return file.getvalue()


def stream_sound(clips: Iterable[Array | None], sample_rate: int, format: str = "wav") -> Iterator[bytes]:
    """A piece of wav or pcm for each clip with sound. The WAV leaves its length open, as players expect of a pipe."""
    if format not in ("wav", "pcm"):
        raise option_error("format", "wav or pcm", format)
    fields = (
        b"RIFF",
        _UNKNOWN,
        b"WAVEfmt ",
        16,
        1,
        1,
        sample_rate,
        2 * sample_rate,
        2,
        16,
        b"data",
        _UNKNOWN,
    )
    header = struct.pack("<4sI8sIHHIIHH4sI", *fields) if format == "wav" else b""
    for clip in clips:
        if clip is not None and len(clip):
            yield header + encode_sound(clip, sample_rate, "pcm")
            header = b""

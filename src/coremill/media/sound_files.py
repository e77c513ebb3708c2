"""Encode mono samples as a sound file, whole or piece by piece."""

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
_UNKNOWN_SIZE = b"\xff" * 4


def encode_sound(samples: Array, sample_rate: int, format: str = "wav") -> bytes:
    """Encode samples as the bytes of a sound file.

    Args:
        samples: Mono floats. They are clipped to the range from -1 to 1.
        sample_rate: In hertz.
        format: "wav", "flac", "mp3", "opus", or "pcm" for bare little-endian samples of 16 bits.

    Raises:
        CoremillError: The format is unknown, or cannot hold this sample rate.
    """
    if format not in _FORMATS:
        raise option_error("format", f"one of {', '.join(_FORMATS)}", format)
    file = io.BytesIO()
    try:
        soundfile.write(file, np.clip(samples, -1, 1), sample_rate, *_FORMATS[format])
    except soundfile.LibsndfileError as error:
        raise CoremillError(f"This sound cannot be written as {format}: {error.error_string}") from None
    return file.getvalue()


def stream_sound(clips: Iterable[Array | None], sample_rate: int, format: str = "wav") -> Iterator[bytes]:
    """Yield the bytes of one sound stream, a piece for each clip.

    Args:
        clips: Mono float samples. Those that are None or empty are skipped.
        sample_rate: In hertz.
        format: "pcm", or "wav", whose header leaves the length open, as players expect of a pipe.
    """
    if format not in ("wav", "pcm"):
        raise option_error("format", "wav or pcm", format)
    header = b""
    if format == "wav":
        mono_pcm16 = struct.pack("<IHHIIHH", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16)
        header = b"RIFF" + _UNKNOWN_SIZE + b"WAVEfmt " + mono_pcm16 + b"data" + _UNKNOWN_SIZE
    for clip in clips:
        if clip is not None and len(clip):
            yield header + encode_sound(clip, sample_rate, "pcm")
            header = b""

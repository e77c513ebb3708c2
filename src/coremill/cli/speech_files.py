"""Save speech, in the form that the file's name asks for."""

import io
import json
from pathlib import Path

import numpy as np

from coremill import CoremillError, Speech, encode_sound
from coremill.utils.outputs import write_output

_CODES, _SOUND = (".json", ".npy"), (".wav", ".flac", ".mp3", ".opus")


def is_for_sound(path: Path) -> bool:
    if path.suffix.lower() not in (*_CODES, *_SOUND) or path.is_dir():
        raise CoremillError(
            f"Cannot write {path}. Name a .json or .npy file for codes, or for sound one of: {', '.join(_SOUND)}."
        )
    return path.suffix.lower() in _SOUND


def _encoded(speech: Speech, suffix: str) -> bytes:
    if suffix == ".json":
        return f"{json.dumps(speech.codes)}\n".encode()
    if suffix == ".npy":
        np.save(file := io.BytesIO(), np.array(speech.codes, np.int32))
        return file.getvalue()
    assert speech.audio is not None
    return encode_sound(speech.audio, speech.sample_rate, suffix[1:])


def save_speech(speech: Speech, path: Path) -> None:
    write_output(path, _encoded(speech, path.suffix.lower()))

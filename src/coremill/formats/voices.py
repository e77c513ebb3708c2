"""Speaker vectors, as files hold them."""

import reprlib
from pathlib import Path
from typing import Any

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.formats.tensors.casting import FP16_MAX
from coremill.utils.files import read_json_object

VOICES_FILE = "speakers.json"


def speaker_vector(values: Any, width: int, name: object) -> Array:
    """float32 [width]. Axes of size 1 are dropped."""
    try:
        vector = np.asarray(values)
    except ValueError:  # rows of different lengths
        vector = np.asarray(None)
    if vector.dtype.kind not in "fiu":
        items = values if isinstance(values, list) else [values]
        odd = next((item for item in items if type(item) not in (int, float)), values)
        raise CoremillError(
            f"{name} holds {reprlib.repr(odd)}, which is not a number. Give a list of {width} numbers."
        )
    if vector.size != width or width not in vector.shape:
        raise CoremillError(
            f"{name} has shape {list(vector.shape)}, but this model's speaker vectors have {width} numbers."
        )
    if not (np.abs(vector) <= FP16_MAX).all():
        raise CoremillError(f"{name} holds NaN, infinity or a number past fp16's range. Check its encoder.")
    return vector.reshape(width).astype(np.float32)


def read_voices(path: Path, width: int) -> dict[str, Array]:
    """By name, in the file's order."""
    listed = read_json_object(path).items()
    return {name: speaker_vector(values, width, f"Voice {name!r} of {path}") for name, values in listed}

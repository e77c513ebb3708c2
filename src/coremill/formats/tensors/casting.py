"""Cast weights to the type that is stored, and refuse values that do not survive it."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors.lazy import Array

FP16_MAX = 65504.0
_FP16_EXPONENT = np.uint16(0x7C00)  # all ones in infinities and NaNs


@cache
def _half_of_every_bfloat16() -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16), np.float16)


def _to_half(values: Array) -> Array:
    if values.dtype == ml_dtypes.bfloat16:  # a look-up is several times faster than numpy's two casts
        return _half_of_every_bfloat16().take(values.view(np.uint16), mode="wrap")
    with np.errstate(over="ignore"):
        return values.astype(np.float16, copy=False)


def require_finite(values: Array, name: str) -> None:
    """Refuse weights that hold NaN or infinity."""
    if not np.isfinite(values).all():
        raise CoremillError(
            f"Tensor {name} holds NaN or infinity, so the checkpoint is damaged. Download or save it again."
        )


def cast_weights(values: Array, dtype: np.dtype[Any], name: str) -> Array:
    """Cast weights to float16 or float32, and refuse any that are not finite afterwards."""
    if dtype != np.float16:
        floats = values.astype(dtype, copy=False)
        require_finite(floats, name)
        return floats
    halves = _to_half(values)
    if (halves.view(np.uint16) & _FP16_EXPONENT).max(initial=0) == _FP16_EXPONENT:
        floats = values.astype(np.float32)
        require_finite(floats, name)
        raise CoremillError(
            f"Tensor {name} holds {np.abs(floats).max():.6g}, beyond fp16's largest value of "
            f'{FP16_MAX:.0f}. Convert with `precision="fp32"`.'
        )
    return halves

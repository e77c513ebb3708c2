"""Both readers, the converter's and the reference's, against `mlx.core.dequantize`."""

import json

import mlx.core as mx
import numpy as np
import pytest

from coremill import CoremillError
from coremill.builder.reading import locate_checkpoint, open_checkpoint
from coremill.checks.verification.reference.quirks import Quirks
from coremill.checks.verification.reference.source_weights import read_state

MODULE, SHAPE = "language_model.model.layers.0.mlp.up_proj", (7, 384)


def save(folder, stated, dtype=mx.float32, **settings):
    """One quantised matrix under a config that says `stated`. Returns what MLX unpacks from it."""
    values = mx.array(np.random.default_rng(0).standard_normal(SHAPE, np.float32)).astype(dtype)
    codes, *rest = mx.quantize(values, **settings)
    names = (f"{MODULE}.{part}" for part in ("weight", "scales", "biases"))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(zip(names, (codes, *rest), strict=False)))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization": stated}))
    rest = [part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in rest]
    return np.array(mx.dequantize(codes, *rest, **settings, dtype=mx.float32))


def take(folder):
    weights = open_checkpoint(*locate_checkpoint(folder, None)).weights
    tensor = weights.take("layers.0.mlp.up_proj.weight", *SHAPE)
    weights.check_no_unused()
    return tensor


def assert_reads_as(folder, expected):
    tensor = take(folder)
    np.testing.assert_array_equal(tensor.read(), expected)
    np.testing.assert_array_equal(tensor.take(np.array([6, 0, 3])), expected[[6, 0, 3]])
    np.testing.assert_array_equal(read_state(folder, Quirks())[f"{MODULE}.weight"], expected)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_affine_at_every_width(bits, group_size, dtype, tmp_path):
    settings = {"bits": bits, "group_size": group_size}
    assert_reads_as(tmp_path, save(tmp_path, settings, dtype, **settings))


@pytest.mark.parametrize(("mode", "bits", "group"), [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)])
@pytest.mark.parametrize("among_affine", [False, True])
def test_modes_of_small_floats(mode, bits, group, among_affine, tmp_path):
    settings = {"mode": mode, "bits": bits, "group_size": group}
    stated = {"mode": "affine", "bits": 6, "group_size": 64, MODULE: settings} if among_affine else settings
    assert_reads_as(tmp_path, save(tmp_path, stated, **settings))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", "model.", ""])
@pytest.mark.parametrize("default_mode", ["affine", "mxfp4"])
def test_a_module_keeps_its_own_settings_under_any_prefix(prefix, default_mode, tmp_path):
    own = {"bits": 6, "group_size": 64}
    stated = {"bits": 4, "group_size": 32, "mode": default_mode, f"{prefix}layers.0.mlp.up_proj": own}
    assert_reads_as(tmp_path, save(tmp_path, stated, **own))


def test_the_shapes_give_the_bits_of_a_module_that_is_not_listed(tmp_path):
    assert_reads_as(tmp_path, save(tmp_path, {"bits": 4, "group_size": 32}, bits=6, group_size=32))


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"bits": 4, "group_size": 32, MODULE: {"bits": 4}}, "bits is 4.* make it 8 bits"),
        ({"bits": 4, "group_size": 64}, r"has shape \[7, 768\]"),  # the same number of words
        ({"bits": 4, "group_size": 48}, "make it 5.33333 bits"),
        ({"bits": 8, "group_size": 32, "mode": "ternary"}, "mode is 'ternary'"),
        ({"bits": 8}, "group_size is missing"),
        (None, "uint32"),
    ],
)
def test_settings_that_do_not_fit_the_shapes_are_refused(stated, message, tmp_path):
    save(tmp_path, stated, bits=8, group_size=32)
    with pytest.raises(CoremillError, match=message):
        take(tmp_path)

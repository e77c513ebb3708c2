"""Read MLX's quantised checkpoints and its adapters."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from coremill.builder.checkpoint.config import Config
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.packing import AffineTensor, unpack_bits
from coremill.formats.tensors.safetensors_file import StoredTensor, open_safetensors, plain_name

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
# The modes whose codes are small floats: bits, group size, the codes' type and the scales' type.
_FLOAT_MODES = {
    "mxfp4": (4, 32, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu),
    "mxfp8": (8, 32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu),
    "nvfp4": (4, 16, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn),
}

WEIGHT_FILE = "adapters.safetensors"


def _small_floats(codes: StoredTensor, scales: StoredTensor, settings: Config) -> LazyTensor:
    mode = settings.text("mode", "affine")
    if mode not in _FLOAT_MODES:
        raise CoremillError(f"{codes.name} has no .biases, which the affine mode needs. Download it again.")
    bits, group_size, code_type, scale_type = _FLOAT_MODES[mode]
    rows, width = codes.shape[0], codes.shape[1] * 32 // bits
    if scales.dtype != np.uint8 or scales.shape != (rows, width / group_size):
        raise CoremillError(
            f"{settings.describe('mode')} is {mode}, but {scales.name} is {scales.dtype} {list(scales.shape)}, "
            "which does not fit it. Check that the config and the weights belong together."
        )
    values = np.arange(1 << bits, dtype=np.uint8).view(code_type).astype(np.float32)

    def read_rows(start: int, stop: int) -> Array:
        stream = codes.read_rows(start, stop).view(np.uint8).reshape(-1)
        groups = values[unpack_bits(stream, bits, (stop - start) * width)].reshape(-1, group_size)
        groups *= scales.read_rows(start, stop).view(scale_type).astype(np.float32).reshape(-1, 1)
        return np.asarray(groups.reshape(stop - start, width))

    return LazyTensor(codes.name, (rows, width), read_rows)


def _affine_bits(codes: StoredTensor, scales: StoredTensor, settings: Config, is_listed: bool) -> int:
    """Infer a matrix's bit width from its shapes, as configs leave some modules out.

    A wrong group size gives a wrong row width, which the architecture refuses, so no misreading passes.
    """
    group_size = settings.size("group_size")
    bits = codes.shape[1] * 32 / (scales.shape[1] * group_size)
    if bits not in _AFFINE_BITS or (is_listed and bits != settings.size("bits")):
        raise CoremillError(
            f"{settings.describe('bits')} is {settings.size('bits')}, in groups of {group_size}, but the shapes "
            f"of {codes.name} make it {bits:g} bits. coremill reads {', '.join(map(str, _AFFINE_BITS))} bits. "
            "Check that the config and the weights belong together."
        )
    return int(bits)


def decode_mlx(stored: Mapping[str, StoredTensor], quantization: Config) -> dict[str, LazyTensor]:
    """Replace each quantised matrix's parts with one float tensor. A module with no scales is not quantised."""
    # Tools disagree on the prefix under which they list a module.
    listed = {plain_name(key): key for key, value in quantization.values.items() if isinstance(value, dict)}
    tensors: dict[str, LazyTensor] = dict(stored)
    for name, scales in stored.items():
        module = name.removesuffix(".scales")
        codes, biases = stored.get(f"{module}.weight"), stored.get(f"{module}.biases")
        if module == name or codes is None or codes.dtype != np.uint32 or len(codes.shape) != 2:
            continue
        if len(scales.shape) != 2 or not scales.size:
            raise CoremillError(
                f"{name} has shape {list(scales.shape)}, so it is damaged. Download it again."
            )
        key = listed.get(plain_name(module))
        settings = quantization
        if key:
            own = quantization.section(key)
            stated = {name: value for name, value in own.values.items() if value is not None}
            settings = Config({**quantization.values, **stated}, own.file, own.prefix)
        if (mode := settings.text("mode", "affine")) not in ("affine", *_FLOAT_MODES):
            raise UnsupportedError(
                f"{settings.describe('mode')} is {mode!r}, and coremill reads affine, {', '.join(_FLOAT_MODES)}. "
                "Use the model's bf16 release, or an export in one of those modes."
            )
        if biases is None:
            tensors[codes.name] = _small_floats(codes, scales, settings)
        else:
            bits = _affine_bits(codes, scales, settings, key is not None)
            tensors[codes.name] = AffineTensor.from_parts(codes, scales, biases, bits)
            del tensors[biases.name]
        del tensors[name]
    return tensors


def is_mlx(config: Config) -> bool:
    """Return whether an adapter's config was written by mlx-lm."""
    return config.has("lora_parameters") or config.has("fine_tune_type")


def as_peft_config(config: Config) -> Config:
    """Restate an mlx-lm adapter's config in PEFT's terms. Its `scale` is alpha over rank."""
    if (kind := config.text("fine_tune_type", "lora")) != "lora":
        raise UnsupportedError(
            f"{config.describe('fine_tune_type')} is {kind!r}, and coremill merges only LoRA. "
            "Merge it with mlx_lm.fuse, and convert the result."
        )
    lora = config.section("lora_parameters")
    return config.with_values(r=lora.size("rank"), lora_alpha=lora.number("scale") * lora.size("rank"))


def open_factors(path: Path) -> dict[str, LazyTensor]:
    """Read an mlx-lm adapter's factors under PEFT's names, transposed to PEFT's layout."""
    factors = {}
    for key, tensor in open_safetensors(path).items():
        module, _, leaf = key.rpartition(".")
        if leaf not in ("lora_a", "lora_b") or len(tensor.shape) != 2:
            raise CoremillError(f"{path}: tensor {key} is no LoRA factor. Merge it with mlx_lm.fuse instead.")
        kind = "embedding_" if module.rpartition(".")[2].startswith("embed_tokens") else ""
        factors[f"{module}.lora_{kind}{leaf[-1].upper()}"] = LazyTensor.of(key, tensor.floats().T)
    return factors

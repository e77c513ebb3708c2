"""Tell from a config how its weights are stored, and refuse what cannot be read before any is fetched."""

from collections.abc import Callable, Mapping
from functools import partial

from coremill.builder.checkpoint.config import Config
from coremill.builder.checkpoint.fp8 import decode_fp8
from coremill.builder.checkpoint.mlx import decode_mlx
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.tensors import LazyTensor, Shape
from coremill.formats.tensors.safetensors_file import StoredTensor

Decode = Callable[[Mapping[str, StoredTensor]], Mapping[str, LazyTensor]]

_TITLES = {"gptq": "GPTQ", "awq": "AWQ"}


def _unreadable(settings: Config, scheme: str) -> UnsupportedError:
    return UnsupportedError(
        f"{settings.file} says that the weights are quantised with {scheme}, which coremill does not read. "
        "Convert the model's bf16, fp16, FP8 or MLX release, and compress it with `lut`."
    )


def _blocks(settings: Config, key: str) -> list[Shape]:
    block = settings.numbers(key, [])
    if block and (len(block) != 2 or min(block) < 1):
        raise CoremillError(f"{settings.describe(key)} must be a height and a width, not {block}.")
    return [(int(block[0]), int(block[1]))] if block else []


def _compressed_tensors_blocks(settings: Config) -> list[Shape]:
    """Return the block shapes of a compressed-tensors config. Of its many schemes, only plain FP8 is read."""
    if (sparsity := settings.section("sparsity_config", {}).text("format", "dense")) != "dense":
        raise _unreadable(settings, f"compressed-tensors ({sparsity})")
    if settings.values.get("transform_config"):
        raise _unreadable(settings, "compressed-tensors (with transforms)")
    groups, blocks = settings.section("config_groups", {}), []
    for name in groups.values:
        weights = groups.section(name).section("weights", {})
        kind = f"{weights.text('type', 'int')}{weights.size('num_bits', 8)}"
        if weights.values and kind != "float8":
            raise _unreadable(settings, f"compressed-tensors ({settings.text('format', 'packed')}, {kind})")
        blocks += _blocks(weights, "block_structure")
    if not groups.values and (stored_as := settings.text("format", "no format")) != "float-quantized":
        raise _unreadable(settings, f"compressed-tensors ({stored_as})")
    return blocks


def _method(settings: Config) -> str:
    """Return the quantisation method. MLX names none, and neither did early bitsandbytes."""
    is_bitsandbytes = settings.flag("load_in_4bit") or settings.flag("load_in_8bit")
    return settings.text("quant_method", "bitsandbytes" if is_bitsandbytes else "mlx").lower()


def find_decoding(*configs: Config) -> Decode:
    """Return the function that dequantises the stored tensors, by the first config that states a quantisation."""
    keys = ("quantization", "quantization_config", "compression_config")
    settings = next((c.section(key) for c in configs for key in keys if c.values.get(key)), None)
    if settings is None:
        return dict
    match method := _method(settings):
        case "mlx":
            return partial(decode_mlx, quantization=settings)
        case "fp8" | "fbgemm_fp8":
            return partial(decode_fp8, blocks=_blocks(settings, "weight_block_size"))
        case "compressed-tensors":
            return partial(decode_fp8, blocks=_compressed_tensors_blocks(settings))
        case "modelopt" if settings.text("quant_algo", "") == "FP8":
            return partial(decode_fp8, blocks=[])
    raise _unreadable(settings, f"{_TITLES[method]} ({method})" if method in _TITLES else method)

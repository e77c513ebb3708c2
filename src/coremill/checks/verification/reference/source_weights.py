"""The float32 weights of a source that transformers cannot load as it is: an MLX export, or FP8.

This shares no code with the converter's readers, so that a mistake there cannot hide here.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from coremill.checks.verification.reference.quirks import Quirks, State
from coremill.formats.tensors.safetensors_file import plain_name
from coremill.utils.files import inside, read_json_object, read_text

QUANTIZATION_KEYS = ("quantization", "quantization_config", "compression_config")

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_ROWS_AT_ONCE = 1024  # the unpacking's temporaries are many times the size of its result
_OWN_TABLE_NAMES = {"model.embed_tokens.weight", "model.text_model.embed_tokens.weight"}  # need no renaming


def weight_files(folder: Path) -> list[Path]:
    """Return a checkpoint's safetensors files."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        files = [inside(folder, name, index) for name in set(read_json_object(index)["weight_map"].values())]
        if any(file.exists() for file in files):
            return files
    return list(folder.glob("model.safetensors")) or list(folder.glob("model-*-of-*.safetensors"))


def _quantization(folder: Path, quirks: Quirks) -> dict[str, Any]:
    files = [folder / name for name in ("config.json", quirks.side_config) if name]
    config, *export = (read_json_object(file) for file in files if file.exists())
    places = (config, config.get("text_config") or {}, *export)
    return next((place[key] for place in places for key in QUANTIZATION_KEYS if place.get(key)), {})


def stored_vocabulary(folder: Path) -> int | None:
    """Return the number of rows in the stored embeddings, which a config may have fallen behind."""
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            if name := next(filter(lambda key: plain_name(key) == "embed_tokens.weight", file.keys()), None):
                return int(file.get_slice(name).get_shape()[0])
    return None


def needs_translating(folder: Path, quirks: Quirks) -> bool:
    """Return whether transformers cannot load the files as they are, so that `read_state` must."""
    if _quantization(folder, quirks) or quirks.side_config:
        return True
    if len(weight_files(folder)) > 1 and not (folder / "model.safetensors.index.json").exists():
        return True
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tables = {name for name in names if plain_name(name) == "embed_tokens.weight"}
            if tables - _OWN_TABLE_NAMES:
                return True
            convolutions = (file.get_slice(name).get_shape() for name in names if "conv1d.weight" in name)
            if metadata.get("format") == "mlx" or any(shape[-1] == 1 for shape in convolutions):
                return True
    return False


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack MLX's codes from uint32 words. A code of at most 8 bits lies within two neighbouring bytes."""
    data = torch.nn.functional.pad(words.view(torch.uint8), (0, 1)).int()
    starts = torch.arange(0, words.shape[1] * 32, bits, dtype=torch.int32)
    pairs = data[:, :-1] | data[:, 1:] << 8
    return pairs[:, starts // 8] >> starts % 8 & (1 << bits) - 1


def _powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return torch.exp2(exponents.float() - 127)


def _mlx_rows(
    settings: Mapping[str, Any], words: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor | None = None
) -> torch.Tensor:
    mode = settings.get("mode", "affine") if biases is None else "affine"
    group_size = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16}.get(mode) or settings["group_size"]
    bits = words.shape[1] * 32 // (scales.shape[1] * group_size)
    codes = _unpack(words, bits).unflatten(1, (-1, group_size))
    if biases is not None:
        return (codes * scales.float()[..., None] + biases.float()[..., None]).flatten(1)
    values = _E2M1[codes] if bits == 4 else codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    factors = scales.view(torch.float8_e4m3fn).float() if mode == "nvfp4" else _powers_of_two(scales)
    return (values * factors[..., None]).flatten(1)


def _mlx_matrix(module: str, parts: list[torch.Tensor], quantization: Mapping[str, Any]) -> torch.Tensor:
    settings = dict(quantization)
    for key, own in quantization.items():
        if isinstance(own, dict) and plain_name(key) == plain_name(module):
            settings.update({name: value for name, value in own.items() if value is not None})
    rows, width = len(parts[0]), _mlx_rows(settings, *(part[:1] for part in parts)).shape[1]
    matrix = torch.empty(rows, width)
    for start in range(0, rows, _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        matrix[some] = _mlx_rows(settings, *(part[some] for part in parts))
    return matrix


def _fp8_matrix(codes: torch.Tensor, scales: torch.Tensor, quantization: Mapping[str, Any]) -> torch.Tensor:
    grid = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    grid = grid if grid.ndim == 2 else grid.reshape(-1, 1)
    groups = (quantization.get("config_groups") or {}).values()
    stated = [(group.get("weights") or {}).get("block_structure") for group in groups]
    blocks = list(filter(None, [quantization.get("weight_block_size"), *stated]))
    for axis, (size, count) in enumerate(zip(codes.shape, grid.shape, strict=True)):
        span = next((block[axis] for block in blocks if -(-size // block[axis]) == count), size // count)
        grid = grid.index_select(axis, torch.arange(size) // span)
    return codes.float() * grid


def read_state(folder: Path, quirks: Quirks) -> State:
    """Read all tensors, dequantised to float32, under the names and axis orders that the files use."""
    stored = {name: tensor for path in weight_files(folder) for name, tensor in load_file(path).items()}
    quantization, state = _quantization(folder, quirks), {}
    for name in [name for name in stored if name.endswith(".weight")]:
        module, weight = name.removesuffix(".weight"), stored.pop(name)
        if f"{module}.scales" in stored:
            keys = [key for key in (f"{module}.scales", f"{module}.biases") if key in stored]
            weight = _mlx_matrix(module, [weight, *map(stored.pop, keys)], quantization)
        for key in stored.keys() & {f"{name}_scale", f"{name}_scale_inv"}:
            weight = _fp8_matrix(weight, stored.pop(key), quantization)
        state[name] = weight.float()
    for name, tensor in stored.items():
        state[name] = tensor.float() if tensor.is_floating_point() else tensor
    quirks.repair(state)
    return state


def link_clean_copy(source: Path, target: Path, quirks: Quirks) -> None:
    """Mirror a checkpoint for transformers: JSON as plain UTF-8, and only the weight files that its index names."""
    wanted = {path.name for path in weight_files(source)}
    index = source / "model.safetensors.index.json"
    is_stale = index.exists() and not wanted <= set(read_json_object(index)["weight_map"].values())
    for path in source.iterdir():
        if path == index and is_stale:
            continue
        if path.suffix in (".json", ".jinja") and not path.name.startswith("."):
            (target / path.name).write_text(read_text(path), "utf-8")
        elif path.name in wanted or not (path.name.startswith("model") and path.suffix == ".safetensors"):
            (target / path.name).symlink_to(path)
    config = read_json_object(source / "config.json")
    (target / "config.json").write_text(json.dumps(quirks.own_config(config)), "utf-8")

"""Merge a LoRA adapter into the reference, on whole torch tensors.

This shares no code with the converter's merge, so that a mistake there cannot hide here.
"""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from coremill.checks.verification.reference.quirks import Quirks
from coremill.errors import CoremillError
from coremill.formats.tensors.safetensors_file import plain_name
from coremill.utils.files import PathLike, read_json_object
from coremill.utils.hub import locate

_BLOCKS = "mega_lora_blocks.json"  # stacked LoRAs, each with its own scale
_MLX_FILE = "adapters.safetensors"


def _setting(config: dict[str, Any], key: str, patterns: str, module: str) -> float:
    for name in (module, module.replace("thinker.layers.", "thinker.model.layers.")):
        for pattern, value in (config.get(patterns) or {}).items():
            if re.search(rf"(^|\.)({pattern})$", name):
                return float(value)
    return float(config[key])


def _blocks_of(module: str, blocks: dict[str, Any], modules: set[str]) -> Any:
    """Return a module's stacked LoRAs, listed under its own name or under an unused alias of it."""
    others = (name for name in blocks.keys() - modules if plain_name(name) == plain_name(module))
    return blocks.get(module if module in blocks else next(others, ""))


def _delta(
    config: dict[str, Any], module: str, a: torch.Tensor, b: torch.Tensor, blocks: Any
) -> torch.Tensor:
    if not blocks:
        rank = _setting(config, "r", "rank_pattern", module)
        alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
        return b @ a * (alpha / rank ** (0.5 if config.get("use_rslora") else 1))
    total = torch.zeros(len(b), a.shape[1])
    for block in blocks:
        start, end = int(block["start"]), int(block["end"])
        rank = block.get("rank", end - start)
        total += b[:, start:end] @ a[start:end] * (block.get("alpha", rank) / rank)
    return total


def _merge(model: Any, folder: Path, quirks: Quirks) -> None:
    def common_name(name: str) -> str:
        return quirks.own_name(plain_name(name))

    config = read_json_object(folder / "adapter_config.json")
    file = folder / "adapter_model.safetensors"
    stored = (
        load_file(file) if file.exists() else torch.load(file.with_suffix(".bin"), "cpu", weights_only=True)
    )
    state = {key.removeprefix("base_model.model."): tensor.float() for key, tensor in stored.items()}
    listed = read_json_object(folder / _BLOCKS) if (folder / _BLOCKS).exists() else {}
    blocks = {name.removeprefix("base_model.model."): value for name, value in listed.items()}
    owners = {
        common_name(name): module for name, module in model.named_modules() if hasattr(module, "weight")
    }
    state = {
        key: tensor for key, tensor in state.items() if not plain_name(key).startswith(quirks.unused_modules)
    }

    def put(module: str, field: str, values: torch.Tensor) -> None:
        """Set a weight as a new parameter, which unties a tied one."""
        owner = owners[common_name(module)]
        setattr(owner, field, torch.nn.Parameter(values.reshape(getattr(owner, field).shape)))

    for key in (key for key in state if ".lora_" not in key):
        module, field = key.rsplit(".", 1)
        put(re.split(r"\.(?:base_layer|modules_to_save)", module)[0], field, state[key])
    factors = {key.split(".lora_")[0]: key for key in state if re.search(r"\.lora_(embedding_)?A", key)}
    for module, key in factors.items():
        a, b = state[key].flatten(1), state[module + key[len(module) :].replace("_A", "_B", 1)].flatten(1)
        delta = _delta(config, module, a, b, _blocks_of(module, blocks, set(factors)))
        delta = delta.T if "lora_embedding" in key or config.get("fan_in_fan_out") else delta
        put(module, "weight", owners[common_name(module)].weight.detach().flatten(1) + delta)


def _merge_mlx(model: Any, folder: Path, quirks: Quirks) -> None:
    """Merge an mlx-lm adapter in place, as mlx-lm leaves a tied pair tied."""
    scale = read_json_object(folder / "adapter_config.json")["lora_parameters"]["scale"]
    state = load_file(folder / _MLX_FILE)
    owners = {quirks.own_name(plain_name(name)): module for name, module in model.named_modules()}
    for module in {key.rsplit(".", 1)[0] for key in state}:
        owner = owners[quirks.own_name(plain_name(module))]
        product = scale * state[f"{module}.lora_a"].float() @ state[f"{module}.lora_b"].float()
        with torch.no_grad():
            owner.weight += product if isinstance(owner, torch.nn.Embedding) else product.T


def merge_adapter(model: Any, adapter: PathLike, quirks: Quirks) -> None:
    """Merge a PEFT or mlx-lm adapter into `model`."""
    try:
        location = locate(adapter, None, ["adapter_*", _BLOCKS, _MLX_FILE])
    except CoremillError as error:
        raise CoremillError(f"The adapter cannot be had. {error} Name it with `adapter`.") from error
    try:
        merge = _merge_mlx if (location.folder / _MLX_FILE).exists() else _merge
        merge(model, location.folder, quirks)
    except Exception as error:  # torch raises many kinds
        raise CoremillError(
            f"The adapter {location.name} cannot be merged into the reference ({error!r}). "
            "Name the right model and adapter with `against` and `adapter`."
        ) from error

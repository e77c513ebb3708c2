"""Real checkpoints from the hub, and random ones of a real model's shape."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from coremill.formats.tensors import Array, Shape
from coremill.formats.tensors.safetensors_file import StoredTensor, write_safetensors
from coremill.utils.hub import locate

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QWEN3_1_7B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
_NOISE = np.random.default_rng(0).standard_normal(1 << 22, np.float32)


def download(hub_id: str) -> Path:
    return locate(hub_id, None, ["*.json", "*.txt", "model.safetensors"], ["*/*"]).folder


def random_tensor(name: str, shape: Shape, centre: float = 1.0) -> StoredTensor:
    """bf16. A matrix is near 1/sqrt(fan-in), a bias near 0, and any other vector near `centre`."""
    width, bfloat16 = math.prod(shape[1:]), np.dtype(ml_dtypes.bfloat16)
    spread, centre = (width**-0.5, 0.0) if len(shape) > 1 else (0.1, 0.0 if name.endswith("bias") else centre)

    def read_rows(start: int, stop: int) -> Array:  # cut from one pool, as drawing billions takes minutes
        count = (stop - start) * width
        first = zlib.crc32(f"{name}{start}".encode()) % (len(_NOISE) - count)
        return (_NOISE[first : first + count] * spread + centre).astype(bfloat16).reshape(-1, *shape[1:])

    return StoredTensor(name, shape, read_rows, bfloat16)


def tensor_shapes(model_class: Any, config: Any) -> dict[str, Shape]:
    """The tensors that transformers would save, found without making them."""
    import torch

    with torch.device("meta"):
        model = model_class(config)
    tied = set(model.all_tied_weights_keys)
    return {
        name: tuple(tensor.shape) or (1,) for name, tensor in model.state_dict().items() if name not in tied
    }


def save_random(folder: Path, config: Any, shapes: Mapping[str, Shape]) -> Path:
    config.save_pretrained(folder)
    write_safetensors(
        folder / "model.safetensors", {name: random_tensor(name, s) for name, s in shapes.items()}
    )
    return folder


def save_random_qwen3(folder: Path, **changes: Any) -> Path:
    """Qwen3-1.7B's true shape, but for `changes`."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(**{**QWEN3_1_7B, **changes})
    return save_random(folder, config, tensor_shapes(Qwen3ForCausalLM, config))

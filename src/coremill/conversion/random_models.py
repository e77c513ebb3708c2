"""Small random decoders, one in each cache and weight form, for a device to be tried on."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from coremill.conversion.convert import convert
from coremill.errors import CoremillWarning
from coremill.formats.tensors import LazyTensor
from coremill.formats.tensors.safetensors_file import stored_as, write_safetensors
from coremill.utils import progress

FORMS: dict[str, dict[str, Any]] = {
    "KV cache in a state": {},
    "KV cache in a state, with separate packages": {"separate": True},
    "KV cache as inputs and outputs": {"cache": "io"},
    "4-bit palettes": {"lut": 4, "calibrate": False},
    "int8 weights": {"int8": True},
    "ANEMLL's graph": {"layout": "anemll"},
}
_WIDTH = 256
_INNER = 768
_HEAD_DIM = 64
_VOCABULARY = 2048
_LAYERS = 2


def _save_checkpoint(folder: Path) -> None:
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (_WIDTH,)}
    shapes["model.embed_tokens"] = shapes["lm_head"] = (_VOCABULARY, _WIDTH)
    block = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_WIDTH,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (_WIDTH, _WIDTH)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (_WIDTH // 2, _WIDTH)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_INNER, _WIDTH)),
        "mlp.down_proj": (_WIDTH, _INNER),
    }
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(_LAYERS) for name, shape in block.items()}
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        values = noise / shape[1] ** 0.5 if len(shape) > 1 else 1 + 0.3 * noise
        tensors[f"{name}.weight"] = stored_as(LazyTensor.of(name, values), np.dtype(np.float16))
    config = {
        "model_type": "llama",
        "hidden_size": _WIDTH,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _WIDTH // _HEAD_DIM,
        "num_key_value_heads": _WIDTH // _HEAD_DIM // 2,
        "vocab_size": _VOCABULARY,
    }
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))


def convert_random_models(folder: Path) -> dict[str, Path]:
    """Convert a bundle with a self-test for each of `FORMS`, and return their paths by title."""
    _save_checkpoint(folder / "checkpoint")
    bundles = {title: folder / f"bundle_{number}" for number, title in enumerate(FORMS)}
    with warnings.catch_warnings(action="ignore", category=CoremillWarning):  # of their tokenizer and quality
        for title in progress.track("Making models", list(FORMS)):
            options = {"int8": False, "measure": False, "self_test": True} | FORMS[title]
            convert(folder / "checkpoint", bundles[title], context=256, **options)
    return bundles

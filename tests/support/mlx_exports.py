"""Exports that mlx-lm writes, and what MLX itself makes of them."""

import json

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

from coremill.formats.tensors.safetensors_file import plain_name
from tests.support.checkpoints import TINY, randomize, save_tokenizer

# MLX quantises only rows that its groups divide.
WIDE = {"hidden_size": 64, "intermediate_size": 96}
_GEMMA = {
    **WIDE,
    "head_dim": 16,
    "sliding_window": 8,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
GEMMA3 = {**_GEMMA, "query_pre_attn_scalar": 24}
GEMMA4 = {
    **_GEMMA,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": TINY["vocab_size"],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
QWEN3_5 = {
    **WIDE,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_SMALL_TOWER = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWERS = {
    "gemma3": {**_SMALL_TOWER, "image_size": 32, "patch_size": 2},
    "gemma4": {**_SMALL_TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    "qwen3_5": {
        **_TOWER,
        "depth": 1,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
    },
}
# The older spellings, which the releases have and mlx-lm reads.
_AS_RELEASED = {
    "gemma3": {"sliding_window_pattern": 2},
    "gemma4": {"global_head_dim": GEMMA4["global_head_dim"], "per_layer_config": None},
    "qwen3_5": {"full_attention_interval": 2},
}


def save_multimodal(folder, model_type, **settings):
    """A tiny model with a vision tower, saved by transformers. Returns the model."""
    config = transformers.AutoConfig.for_model(
        model_type, text_config={**TINY, **settings}, vision_config=_TOWERS[model_type]
    )
    model = transformers.AutoModelForMultimodalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    randomize(model).save_pretrained(folder)
    save_tokenizer(folder)
    config = json.loads((folder / "config.json").read_text())
    text = {**config["text_config"], **_AS_RELEASED[model_type]}
    config["text_config"] = {key: value for key, value in text.items() if value is not None}
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": text["vocab_size"]}))
    return model


def export(source, folder, bits=None, group_size=32, mode="affine", by_module=None, dtype=mx.float32):
    """The steps of `mlx_lm.convert`. `by_module` maps the end of a path to its settings, or to False."""
    model, config = load_model(source)
    model.set_dtype(dtype)

    def settings(path, module):
        return next((own for end, own in (by_module or {}).items() if path.endswith(end)), True)

    if bits:
        model, config = quantize_model(model, config, group_size, bits, mode, quant_predicate=settings)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    for file in source.glob("tokenizer*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    return folder


def mlx_logits(folder, ids):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([ids]))[0])


def load_dequantized(model, folder):
    """Give a transformers model the export's matrices, as MLX unpacks them."""
    own = {plain_name(name): tensor for name, tensor in model.state_dict().items()}
    for path, module in load_model(folder)[0].named_modules():
        if "scales" in module:
            parts = module.scales.astype(mx.float32), module.biases.astype(mx.float32)
            values = mx.dequantize(module.weight, *parts, module.group_size, module.bits)
            own[plain_name(f"{path}.weight")].copy_(torch.from_numpy(np.array(values)))
    return model

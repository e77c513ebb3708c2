"""Carry a Llama checkpoint into llama.cpp's file format, and a quantised one back."""

import json
import shutil
from pathlib import Path

import numpy as np

_ROTATED = ("q_proj.weight", "k_proj.weight")  # llama.cpp's RoPE pairs neighbours, and not halves


def write_gguf(model: Path, path: Path) -> None:
    """Write the weights in fp16, with no tokenizer."""
    import gguf
    from safetensors.torch import load_file

    config, writer = json.loads((model / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(model / "model.safetensors").items():
        values = tensor.float().numpy()
        if name.endswith(_ROTATED):
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(
            names.get_name(name, [".weight"]), values.astype(np.float16) if values.ndim > 1 else values
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def dequantise_gguf(path: Path, model: Path, target: Path) -> None:
    """Copy the checkpoint `model`, with the weights of a GGUF file that was made from it."""
    import gguf
    from safetensors import safe_open
    from safetensors.numpy import save_file

    config = json.loads((model / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    stored, tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, {}
    for name in safe_open(model / "model.safetensors", "np").keys():  # noqa: SIM118 (it is no dict)
        tensor = stored[names.get_name(name, [".weight"])]
        values = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float16)
        if name.endswith(_ROTATED):
            values = values.reshape(-1, half, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        tensors[name] = values
    shutil.copytree(model, target, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, target / "model.safetensors")

"""A random checkpoint of Surya OCR 2's true shape: converting it, and `verify --image` on the sample."""

import json
import string
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.support import processes
from benchmarks.support.checkpoints import random_tensor, tensor_shapes
from benchmarks.support.figures import Figure
from coremill.compat.surya.project import sample_page
from coremill.formats.tensors.safetensors_file import write_safetensors

_SPECIAL = {
    0: "<|endoftext|>",
    1: "<|im_start|>",
    2: "<|im_end|>",
    9: "<|vision_start|>",
    10: "<|vision_end|>",
    11: "<|image_pad|>",
}


def surya_config() -> Any:
    from transformers import Qwen3_5Config

    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return Qwen3_5Config(
        text_config={
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "vocab_size": 65425,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "rope_parameters": {**rope, "mrope_section": [11, 11, 10], "mrope_interleaved": True},
        },
        vision_config={
            "depth": 12,
            "hidden_size": 768,
            "num_heads": 12,
            "intermediate_size": 3072,
            "out_hidden_size": 1024,
        },
        vision_start_token_id=9,
        vision_end_token_id=10,
        image_token_id=11,
        video_token_id=12,
        tie_word_embeddings=True,
    )


def _centre(name: str) -> float:
    """Of a vector's values. The decoder's norms add 1 to theirs, but for the one inside a delta layer."""
    return 0.0 if "language_model" in name and "linear_attn.norm" not in name else 1.0


def _save_tokenizer(folder: Path) -> None:
    """One token for each character, as Surya's has."""
    from tokenizers import Tokenizer, decoders, models

    tokens = [*(_SPECIAL.get(id, f"<unused{id}>") for id in range(13)), *string.printable]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))


def save_random_surya(folder: Path) -> Path:
    import transformers

    config = surya_config()
    config.save_pretrained(folder)
    shapes = tensor_shapes(transformers.Qwen3_5ForConditionalGeneration, config)
    tensors = {name: random_tensor(name, shape, _centre(name)) for name, shape in shapes.items()}
    for name, tensor in tensors.items():
        if name.endswith("dt_bias"):  # near zero, a delta layer would forget each token at once
            slower = tensor.map("", lambda rows, dtype=tensor.dtype: (rows - 4).astype(dtype))
            tensors[name] = replace(tensor, read_rows=slower.read_rows)
    write_safetensors(folder / "model.safetensors", tensors)
    size, halves = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}, [0.5] * 3
    processor = transformers.Qwen2VLImageProcessorPil(
        size=size, patch_size=16, image_mean=halves, image_std=halves
    )
    processor.save_pretrained(folder)
    _save_tokenizer(folder)
    return folder


def run(scratch: Path) -> Iterator[Figure]:
    model, sample = save_random_surya(scratch / "model"), scratch / "sample.png"
    sample_page().picture.save(sample)
    for layout in ("surya", "native"):
        converted = processes.convert_plain(
            model, "-o", scratch / layout, "--layout", layout, "--no-fit-range"
        )
        yield Figure(f"Convert to {layout}: time", converted.seconds, "s")
        yield Figure(f"Convert to {layout}: peak memory", converted.peak_mib, "MiB", at_most=500)
    fitted = processes.convert_plain(model, "-o", scratch / "native", "--force")
    yield Figure("Convert to native with range fitting: time", fitted.seconds, "s")
    yield Figure("Convert to native with range fitting: peak memory", fitted.peak_mib, "MiB")
    verified = processes.coremill(
        "verify", scratch / "native", "--image", sample, "--engine", "portable", "--json"
    )
    yield Figure("verify --image on portable: time", verified.seconds, "s")
    comparisons = json.loads(verified.output)["stages"][0]["comparisons"]
    for kind in ("image vectors", "conv_state", "recurrent_state", "logits"):
        worst = max((c for c in comparisons if c["name"].startswith(kind)), key=lambda c: c["worst"])
        yield Figure(f"Worst error: {kind}", 100 * worst["worst"], "%", at_most=100 * worst["limit"])

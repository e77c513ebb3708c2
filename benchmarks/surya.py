"""A random checkpoint of Surya OCR 2's true shape: converting it, `verify --image`, and `ocr`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.support import processes
from benchmarks.support.checkpoints import random_tensor, tensor_shapes
from benchmarks.support.figures import Figure
from coremill.compat.surya.project import sample_page
from coremill.formats.tensors.safetensors_file import write_safetensors
from tests.support.surya import save_surya_settings

_PICTURES = {"512×512": (512, 512), "A4 at 192 dpi": (1587, 2245)}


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
    return save_surya_settings(folder, config.to_diff_dict())


def run(scratch: Path) -> Iterator[Figure]:
    model, sample = save_random_surya(scratch / "model"), scratch / "sample.png"
    sample_page().picture.save(sample)
    exported = processes.convert_plain(model, "-o", scratch / "surya", "--layout=surya", "--no-fit-range")
    yield Figure("Convert to surya with no range fitting: peak memory", exported.peak_mib, "MiB", at_most=500)
    converted = processes.coremill("convert", model, "-o", scratch / "native")
    yield Figure("Convert by default: time", converted.seconds, "s")
    yield Figure("Convert by default: peak memory", converted.peak_mib, "MiB")
    verified = processes.coremill(
        "verify", scratch / "native", "--image", sample, "--engine", "portable", "--json"
    )
    yield Figure("verify --image on portable: time", verified.seconds, "s")
    comparisons = json.loads(verified.output)["stages"][0]["comparisons"]
    for kind in ("image vectors", "conv_state", "recurrent_state", "logits"):
        worst = max((c for c in comparisons if c["name"].startswith(kind)), key=lambda c: c["worst"])
        yield Figure(f"Worst error: {kind}", 100 * worst["worst"], "%", at_most=100 * worst["limit"])
    for name, size in _PICTURES.items():
        sample_page().picture.resize(size).save(sample)
        read = processes.coremill("ocr", scratch / "native", sample, "--max-tokens", 8)
        yield Figure(f"ocr of {name}: time", read.seconds, "s")
        yield Figure(f"ocr of {name}: peak memory", read.peak_mib, "MiB")

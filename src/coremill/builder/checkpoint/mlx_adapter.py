"""An adapter as mlx-lm saves it, put into PEFT's terms."""

from pathlib import Path

from coremill.builder.checkpoint.config import Config
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.tensors import LazyTensor
from coremill.formats.tensors.safetensors_file import open_safetensors

WEIGHT_FILE = "adapters.safetensors"


def is_mlx(config: Config) -> bool:
    return config.has("lora_parameters") or config.has("fine_tune_type")


def as_peft_config(config: Config) -> Config:
    """Its `scale` is what PEFT calls alpha over rank."""
    if (kind := config.text("fine_tune_type", "lora")) != "lora":
        raise UnsupportedError(
            f"{config.describe('fine_tune_type')} is {kind!r}, and coremill merges only LoRA. "
            "Merge it with mlx_lm.fuse, and convert the result."
        )
    lora = config.section("lora_parameters")
    return config.with_values(r=lora.size("rank"), lora_alpha=lora.number("scale") * lora.size("rank"))


def open_factors(path: Path) -> dict[str, LazyTensor]:
    """Each factor is the transpose of PEFT's."""
    factors = {}
    for key, tensor in open_safetensors(path).items():
        module, _, leaf = key.rpartition(".")
        if leaf not in ("lora_a", "lora_b") or len(tensor.shape) != 2:
            raise CoremillError(f"{path}: tensor {key} is no LoRA factor. Merge it with mlx_lm.fuse instead.")
        kind = "embedding_" if module.rpartition(".")[2].startswith("embed_tokens") else ""
        factors[f"{module}.lora_{kind}{leaf[-1].upper()}"] = LazyTensor.of(key, tensor.floats().T)
    return factors

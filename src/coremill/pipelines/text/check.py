"""How transformers loads the text models that need more than their config."""

from pathlib import Path

from coremill.checks.verification.family import Family
from coremill.checks.verification.reference.quirks import State
from coremill.formats.tensors.safetensors_file import plain_name

_SHIFTED_NORMS = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")


class GemmaFamily(Family):
    """Gemma 3 and Gemma 4, whose multimodal releases are converted without their towers."""

    unused_modules = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "multi_modal_projector")

    def is_source(self, folder: Path, model_type: str) -> bool:
        """Whether the checkpoint is a Gemma."""
        return model_type.startswith("gemma")


class Qwen35TextFamily(Family):
    """Qwen3.5, as transformers or MLX saved it."""

    def is_source(self, folder: Path, model_type: str) -> bool:
        """Whether the checkpoint is a Qwen3.5."""
        return model_type.startswith("qwen3_5")

    def own_name(self, name: str) -> str:
        """Return transformers' name for a tensor that MLX renamed."""
        return name.replace("vision_tower.", "visual.")

    def repair(self, state: State) -> None:
        """Undo the 1 that MLX adds to most norms, which its order of convolution axes gives away."""
        if any(name.endswith("linear_attn.conv1d.weight") and t.shape[-1] == 1 for name, t in state.items()):
            for name in state:
                module = plain_name(name).removesuffix(".weight")
                if module == "norm" or (module.startswith("layers.") and module.endswith(_SHIFTED_NORMS)):
                    state[name] = state[name] - 1


FAMILIES = (Family(), GemmaFamily(), Qwen35TextFamily())

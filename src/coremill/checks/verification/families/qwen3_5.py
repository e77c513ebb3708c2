"""Qwen3.5, with or without its tower."""

from pathlib import Path
from typing import Any

import torch
import transformers

from coremill.checks.verification.families.vision import VisionFamily
from coremill.checks.verification.reference.model import Reference
from coremill.checks.verification.reference.quirks import State
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import GridRecipe
from coremill.formats.tensors.names import plain_name
from coremill.media.images import Page
from coremill.tasks.ocr.image_views import GridView, View

_SHIFTED_NORMS = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")


class Qwen35Family(VisionFamily):
    def is_source(self, folder: Path, model_type: str) -> bool:
        return model_type.startswith("qwen3_5")

    def is_bundle(self, manifest: Manifest) -> bool:
        return isinstance(manifest.settings.vision, GridRecipe)

    def own_name(self, name: str) -> str:
        return name.replace("vision_tower.", "visual.")

    def repair(self, state: State) -> None:
        """When MLX moves the axes of Qwen3.5's convolutions, it also adds 1 to most norms."""
        if any(name.endswith("linear_attn.conv1d.weight") and t.shape[-1] == 1 for name, t in state.items()):
            for name in state:
                module = plain_name(name).removesuffix(".weight")
                if module == "norm" or (module.startswith("layers.") and module.endswith(_SHIFTED_NORMS)):
                    state[name] = state[name] - 1

    def image_inputs(self, reference: Reference, page: Page, view: View, ids: torch.Tensor) -> dict[str, Any]:
        """Where the bundle cannot take the preprocessor's size, both sides see the picture at the bundle's."""
        assert isinstance(view, GridView)
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(reference.folder)
        inputs = processor(page.picture) if view.is_natural else processor(view.picture, do_resize=False)
        return {**inputs, "mm_token_type_ids": (ids == view.recipe.image_id).int()}

"""Idefics3 and SmolVLM."""

from typing import Any

import torch
import transformers

from coremill.checks.verification.families.vision import VisionFamily
from coremill.checks.verification.reference.model import Reference
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import TileRecipe
from coremill.media.images import Page
from coremill.tasks.ocr.image_views import View


class Idefics3Family(VisionFamily):
    def is_bundle(self, manifest: Manifest) -> bool:
        return isinstance(manifest.settings.vision, TileRecipe)

    def image_inputs(self, reference: Reference, page: Page, view: View, ids: torch.Tensor) -> dict[str, Any]:
        return dict(transformers.Idefics3ImageProcessorPil.from_pretrained(reference.folder)(page.picture))

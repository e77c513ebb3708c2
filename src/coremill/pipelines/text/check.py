"""Gemma 3 and Gemma 4, whose multimodal releases are converted without their towers."""

from pathlib import Path

from coremill.checks.verification.families.text import Family


class GemmaFamily(Family):
    unused_modules = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "multi_modal_projector")

    def is_source(self, folder: Path, model_type: str) -> bool:
        return model_type.startswith("gemma")

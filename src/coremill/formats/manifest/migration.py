"""Complete a manifest from the first release, which left part of each recipe to the host's own code."""

from typing import Any

import msgspec

from coremill.formats.manifest.recipes import OcrPrompt, OcrPrompts
from coremill.formats.models import idefics3, plapre, qwen3_asr, surya

# By a recipe's name and the kind that it was written with. Each had only one model behind it.
_IMPLIED: dict[tuple[str, str], dict[str, Any]] = {
    ("vision", "grid"): {"ocr": surya.OCR, "turn": surya.TURN},
    ("vision", "tiles"): {
        "ocr": OcrPrompts(OcrPrompt("OCR this image."), surya.TASKS),
        "markup": idefics3.MARKUP,
    },
    ("audio", ""): {
        "kind": "prompted",
        "frames_per_vector": qwen3_asr.FRAMES_PER_VECTOR,
        "features": qwen3_asr.FEATURES,
        "prompt": qwen3_asr.PROMPT,
    },
    ("speaker", ""): {"kind": "codec_tokens", "prompt": plapre.PROMPT},
    ("decide", ""): {"kind": "pointer", "default_model": "d1a-latest"},
}


def with_whole_recipes(values: dict[str, Any]) -> dict[str, Any]:
    """`values` is a manifest's JSON, which is checked afterwards."""
    if not isinstance(settings := values.get("settings"), dict):
        return values
    whole = {
        name: msgspec.to_builtins(_IMPLIED.get((name, str(recipe.get("kind", ""))), {})) | recipe
        for name, recipe in settings.items()
        if isinstance(recipe, dict)
    }
    return {**values, "settings": settings | whole}

"""What `verify` knows of each family of models, one file each: how to load its source, and its cases."""

from pathlib import Path

from coremill.checks.verification.families.text import Family
from coremill.formats.manifest import Manifest
from coremill.pipelines.d1a.check import D1AFamily
from coremill.pipelines.embed.check import EmbeddingFamily
from coremill.pipelines.plapre.check import PlapreFamily
from coremill.pipelines.qwen3_asr.check import MegaAsrFamily, Qwen3AsrFamily
from coremill.pipelines.text.check import GemmaFamily
from coremill.pipelines.vision.check import Idefics3Family, Qwen35Family
from coremill.pipelines.whisper.check import WhisperFamily
from coremill.utils.files import read_json_object

# The first that fits is taken, so a variant comes before its base.
FAMILIES = (
    D1AFamily(),
    EmbeddingFamily(),
    GemmaFamily(),
    Idefics3Family(),
    MegaAsrFamily(),
    PlapreFamily(),
    Qwen35Family(),
    Qwen3AsrFamily(),
    WhisperFamily(),
)


def family_of_bundle(manifest: Manifest) -> Family:
    return next((family for family in FAMILIES if family.is_bundle(manifest)), Family())


def family_of_source(folder: Path) -> Family:
    config = folder / "config.json"
    model_type = str(read_json_object(config).get("model_type")) if config.exists() else ""
    return next((family for family in FAMILIES if family.is_source(folder, model_type)), Family())

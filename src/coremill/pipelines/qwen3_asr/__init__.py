"""Qwen3-ASR, and Mega-ASR's router between two of them. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="qwen3_asr",
    task="transcribes speech",
    bundle="run:make_bundle",
    methods={"transcribe": "hear audio"},
    recipe="recipe:AnyRecipe",
    migrate="recipe:migrate",
    architectures={"qwen3_asr": "build.architecture:read"},
    variant="build.mega_asr:VARIANT",
    adapter_scales="build.mega_asr:scales_for",
    samples="build.samples:Qwen3AsrSamples",
    families="check:FAMILIES",
)

"""Qwen3-ASR, its forced aligner, and Mega-ASR's router between two such models. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="qwen3_asr",
    task="transcribes speech",
    bundle="run:make_bundle",
    methods=dict.fromkeys(("transcribe", "stream_transcript", "listen"), "hear audio")
    | {"align": "align words"},
    recipe="recipe:AnyRecipe",
    migrate="recipe:migrate",
    architectures={"qwen3_asr": "build.architecture:read"},
    layouts={"aligner": "build.aligner:LAYOUT"},
    variant="build.mega_asr:VARIANT",
    adapter_scales="build.mega_asr:scales_for",
    samples="build.samples:Qwen3AsrSamples",
    families="check:FAMILIES",
)

"""Qwen3-ASR, and Mega-ASR's router between two of them. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="qwen3_asr",
    task="transcribes speech",
    bundle="coremill.bundle:Bundle",
    architectures={"qwen3_asr": "coremill.pipelines.qwen3_asr.build.architecture:read"},
    variant="coremill.pipelines.qwen3_asr.build.mega_asr:VARIANT",
)

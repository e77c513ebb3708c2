"""Qwen3-ASR, and Mega-ASR's router between two of them. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="qwen3_asr",
    task="transcribes speech",
    bundle="coremill.bundle:Bundle",
    architectures={"qwen3_asr": "coremill.builder.architectures.qwen3_asr:read"},
    variant="coremill.builder.architectures.variants.mega_asr:VARIANT",
)

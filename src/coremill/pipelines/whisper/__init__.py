"""Whisper: transcription and translation, with timestamps."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="whisper",
    task="transcribes speech",
    bundle="coremill.bundle:Bundle",
    architectures={"whisper": "coremill.builder.architectures.whisper:read"},
    layouts={"whisperkit": "coremill.builder.layouts.whisperkit:LAYOUT"},
)

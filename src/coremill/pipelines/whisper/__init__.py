"""Whisper: transcription and translation, with timestamps."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="whisper",
    task="transcribes speech",
    bundle="coremill.bundle:Bundle",
    architectures={"whisper": "coremill.pipelines.whisper.build.architecture:read"},
    layouts={"whisperkit": "coremill.pipelines.whisper.build.whisperkit:LAYOUT"},
)

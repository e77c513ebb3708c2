"""Whisper: transcription and translation, with timestamps."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="whisper",
    task="transcribes speech",
    bundle="run:WhisperModel",
    methods=dict.fromkeys(("transcribe", "stream_transcript", "listen"), "hear audio"),
    recipe="recipe:WhisperRecipe",
    migrate="recipe:migrate",
    architectures={"whisper": "build.architecture:read"},
    layouts={"whisperkit": "build.whisperkit:LAYOUT"},
    samples="build.samples:WhisperSamples",
    families="check:FAMILIES",
)

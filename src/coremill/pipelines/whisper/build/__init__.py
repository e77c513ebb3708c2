"""Convert Whisper."""

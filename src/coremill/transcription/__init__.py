"""What the pipelines that transcribe speech share: options, results and subtitles."""

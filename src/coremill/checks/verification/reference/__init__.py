"""The source model as transformers runs it."""

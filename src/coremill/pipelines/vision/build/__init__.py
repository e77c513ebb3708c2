"""Convert vision-language models."""

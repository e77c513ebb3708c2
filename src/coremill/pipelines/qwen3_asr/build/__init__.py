"""Convert Qwen3-ASR and Mega-ASR."""

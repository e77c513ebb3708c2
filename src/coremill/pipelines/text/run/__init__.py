"""Sampling, streaming and conversations."""

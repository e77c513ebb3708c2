"""Texts to vectors, for search."""

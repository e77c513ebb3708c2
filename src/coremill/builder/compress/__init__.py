"""Encodings of one weight: palettes and int8."""

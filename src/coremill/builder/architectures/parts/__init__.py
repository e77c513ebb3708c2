"""Readers for the pieces that several architectures spell alike."""

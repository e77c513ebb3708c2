"""Describe a bundle or a model without running it or reading its weights."""

"""Lazy arrays, packed weights and row look-up."""

from coremill.formats.tensors.lazy import Array, LazyTensor, Shape

__all__ = ["Array", "LazyTensor", "Shape"]

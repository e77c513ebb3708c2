"""Typed tensor values that build a program."""

from coremill.builder.graph.builder import Graph, WeightStore
from coremill.builder.graph.tensor import Tensor, concat

__all__ = ["Graph", "Tensor", "WeightStore", "concat"]

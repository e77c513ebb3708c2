"""Typed tensor values that build a program."""

from coremill.builder.graph.builder import Graph
from coremill.builder.graph.store import WeightStore
from coremill.builder.graph.tensor import Tensor, concat

__all__ = ["Graph", "Tensor", "WeightStore", "concat"]

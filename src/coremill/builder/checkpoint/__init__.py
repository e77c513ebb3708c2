"""Checkpoint folders: their config, and their tensors however they are stored."""

from coremill.builder.checkpoint.config import Config
from coremill.builder.checkpoint.weights import Checkpoint, Weights

__all__ = ["Checkpoint", "Config", "Weights"]

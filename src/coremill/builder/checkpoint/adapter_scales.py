"""How strongly each rank of a PEFT adapter counts: alpha over rank, with its patterns by module."""

import math
import re

import numpy as np

from coremill.builder.checkpoint.config import Config
from coremill.errors import CoremillError
from coremill.formats.tensors import Array

PEFT_PREFIX = "base_model.model."


def read_alpha(config: Config, key: str, default: float | None) -> float:
    return 0.0 if config.values.get(key) == 0 else config.number(key, default)  # 0 turns a module off


class AdapterScales:
    def __init__(self, config: Config) -> None:
        self._config = config

    def spellings(self, module: str) -> list[str]:
        """The names that a pattern may match."""
        return [module.removeprefix(PEFT_PREFIX)]

    def _setting(self, module: str, patterns_key: str, key: str) -> tuple[Config, str]:
        """Where to read it. The first pattern that matches the end of the module's name wins."""
        patterns = self._config.section(patterns_key, {})
        for name in self.spellings(module):
            for pattern in patterns.values:
                try:
                    if re.fullmatch(rf"(.*\.)?({pattern})", name):
                        return patterns, pattern
                except re.error as error:
                    raise CoremillError(
                        f"{patterns.describe(pattern)} is not a valid pattern: {error}."
                    ) from None
        return self._config, key

    def by_rank(self, module: str, rank: int) -> Array:
        """float32 [rank]"""
        place, key = self._setting(module, "rank_pattern", "r")
        if (stated := place.size(key)) != rank:
            raise CoremillError(
                f"{place.describe(key)} is {stated}, but the tensors of {module} have rank {rank}. "
                "Restore the adapter's own config, and every file that came with it."
            )
        alpha = read_alpha(*self._setting(module, "alpha_pattern", "lora_alpha"), None)
        return np.full(
            rank, alpha / (math.sqrt(rank) if self._config.flag("use_rslora") else rank), np.float32
        )

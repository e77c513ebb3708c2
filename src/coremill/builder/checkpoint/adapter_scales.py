"""The scale of each rank of a PEFT adapter: alpha over rank, with per-module overrides."""

import math
import re

import numpy as np

from coremill.builder.checkpoint.config import Config
from coremill.errors import CoremillError
from coremill.formats.tensors import Array

PEFT_PREFIX = "base_model.model."


def read_alpha(config: Config, key: str, default: float | None) -> float:
    """Read a LoRA alpha, which may be 0."""
    return 0.0 if config.values.get(key) == 0 else config.number(key, default)  # 0 turns a module off


class AdapterScales:
    """Works out each module's LoRA scale from an adapter's config."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def spellings(self, module: str) -> list[str]:
        """Return the names of `module` that a pattern may match."""
        return [module.removeprefix(PEFT_PREFIX)]

    def _setting(self, module: str, patterns_key: str, key: str) -> tuple[Config, str]:
        """Return the config and key that hold a module's setting. The first pattern to match its name's end wins."""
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
        """Return the scale of each of a module's ranks, as float32 [rank]."""
        place, key = self._setting(module, "rank_pattern", "r")
        if (stated := place.size(key)) != rank:
            raise CoremillError(
                f"{place.describe(key)} is {stated}, but the tensors of {module} have rank {rank}. "
                "Restore the adapter's own config, and every file that came with it."
            )
        alpha = read_alpha(*self._setting(module, "alpha_pattern", "lora_alpha"), None)
        divisor = math.sqrt(rank) if self._config.flag("use_rslora") else rank
        return np.full(rank, alpha / divisor, np.float32)

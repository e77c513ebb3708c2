"""Mega-ASR's adapter: several LoRAs stacked along the rank, each block with a scale of its own."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from coremill.builder.checkpoint.adapter_scales import PEFT_PREFIX, AdapterScales, read_alpha
from coremill.builder.checkpoint.config import Config
from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.formats.tensors.names import plain_name

BLOCKS_FILE = "mega_lora_blocks.json"


class _BlockScales(AdapterScales):
    def __init__(self, config: Config, modules: Collection[str]) -> None:
        super().__init__(config)
        self._blocks_file = config.file.with_name(BLOCKS_FILE)
        self._blocks: dict[str, list[Config]] = {}
        listed = Config.read(self._blocks_file).values if self._blocks_file.exists() else {}
        for name, blocks in listed.items():
            exact = [module for module in modules if self.spellings(module)[0] == self.spellings(name)[0]]
            alike = [module for module in modules if plain_name(module) == plain_name(name)]
            if not alike:
                raise CoremillError(
                    f"{self._blocks_file} lists {name}, for which the adapter has no tensors. Download both again."
                )
            for module in exact or [module for module in alike if module not in self._blocks]:
                self._blocks[module] = self._read_blocks(name, blocks)

    def _read_blocks(self, name: str, blocks: Any) -> list[Config]:
        if not (isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)):
            raise CoremillError(f"{self._blocks_file}: {name} must be a list of objects. Download it again.")
        return [Config(block, self._blocks_file, f"{name}[{number}].") for number, block in enumerate(blocks)]

    def spellings(self, module: str) -> list[str]:
        """As the trained model called it, and as Mega-ASR's loader does."""
        (name,) = super().spellings(module)
        return [name, re.sub(r"^thinker\.layers\.", "thinker.model.layers.", name)]

    def by_rank(self, module: str, rank: int) -> Array:
        if not self._blocks.get(module):
            return super().by_rank(module, rank)
        scales = np.zeros(rank, np.float32)
        for block in self._blocks[module]:
            start = block.integer("start")
            if (end := block.integer("end", least=start + 1)) > rank:
                raise CoremillError(
                    f"{block.describe('end')} is {end}, but that module's rank is only {rank}."
                )
            own_rank = block.size("rank", end - start)
            scales[start:end] += read_alpha(block, "alpha", own_rank) / own_rank
        return scales


def scales_for(config: Config, modules: Collection[str]) -> AdapterScales | None:
    """None for an adapter that is not Mega-ASR's. `modules` are the names in the adapter's keys."""
    is_named_so = any(module.removeprefix(PEFT_PREFIX).startswith("thinker.layers.") for module in modules)
    return (
        _BlockScales(config, modules) if is_named_so or config.file.with_name(BLOCKS_FILE).exists() else None
    )

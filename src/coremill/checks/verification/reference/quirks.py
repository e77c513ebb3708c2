"""What it takes for transformers to load one family's releases."""

from pathlib import Path
from typing import Any

import torch

from coremill.utils.hub import Location

State = dict[str, torch.Tensor]


class Quirks:
    """How one family's releases differ from what transformers loads. Most do not."""

    unused_modules: tuple[str, ...] = ()  # towers that no bundle holds
    side_config: str | None = None  # a file that may state the quantisation, in a release with its own names
    source_files: tuple[str, ...] = ()  # small ones to fetch with the config, as `is_source` looks for them

    def is_source(self, folder: Path, model_type: str) -> bool:
        """Return whether the checkpoint in `folder` belongs to this family."""
        return False

    def own_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return `config.json` as transformers lays it out."""
        return config

    def own_adapter(self, location: Location) -> Path | None:
        """Fetch an adapter that is part of the release, and return its folder."""
        return None

    def own_name(self, name: str) -> str:
        """Return what transformers calls a tensor, from its name without prefixes."""
        return name

    def repair(self, state: State) -> None:
        """Undo what another library did to the values."""

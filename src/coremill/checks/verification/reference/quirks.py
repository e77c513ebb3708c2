"""What it takes for transformers to load one family's releases."""

import json
from pathlib import Path
from typing import Any

import torch

from coremill.checks.verification.reference.source_weights import weight_files
from coremill.utils.files import read_json_object, read_text

State = dict[str, torch.Tensor]


class Quirks:
    """Most families have none."""

    unused_modules: tuple[str, ...] = ()  # towers that no bundle holds
    side_config: str | None = None  # a file that may state the quantisation, in a release with its own names

    def is_source(self, folder: Path, model_type: str) -> bool:
        return False

    def own_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """config.json as transformers lays it out."""
        return config

    def own_name(self, name: str) -> str:
        """What transformers calls a tensor, from its name without prefixes."""
        return name

    def repair(self, state: State) -> None:
        """Undo what another library did to the values."""


def link_clean_copy(source: Path, target: Path, quirks: Quirks) -> None:
    """JSON becomes plain UTF-8, and weight files that the index does not name are left out."""
    wanted = {path.name for path in weight_files(source)}
    index = source / "model.safetensors.index.json"
    is_stale = index.exists() and not wanted <= set(read_json_object(index)["weight_map"].values())
    for path in source.iterdir():
        if path == index and is_stale:
            continue
        if path.suffix in (".json", ".jinja") and not path.name.startswith("."):
            (target / path.name).write_text(read_text(path), "utf-8")
        elif path.name in wanted or not (path.name.startswith("model") and path.suffix == ".safetensors"):
            (target / path.name).symlink_to(path)
    config = read_json_object(source / "config.json")
    (target / "config.json").write_text(json.dumps(quirks.own_config(config)), "utf-8")

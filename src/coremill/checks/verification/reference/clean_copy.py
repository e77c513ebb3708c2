"""A checkpoint as transformers needs it. It is stricter about files than the converter is."""

import json
from pathlib import Path

from coremill.checks.verification.reference.quirks import Quirks
from coremill.checks.verification.reference.source_weights import weight_files
from coremill.utils.files import read_json_object, read_text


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

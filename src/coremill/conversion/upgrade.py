"""Save an older bundle in the current format, without touching its weights."""

import json
import shutil
from pathlib import Path

from msgspec.structs import replace

from coremill.conversion.provenance import without_local_paths
from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.origins import remember_source
from coremill.formats.manifest.schema import FORMAT_VERSION
from coremill.formats.manifest.storage import (
    MANIFEST_NAME,
    describe_file,
    described,
    encode_manifest,
    read_manifest,
)
from coremill.formats.opening import open_bundle
from coremill.formats.tokenizer import load_tokenizer
from coremill.utils.atomic import scratch_in
from coremill.utils.files import PathLike, read_json, read_json_object, user_path

_TOKENIZER = "tokenizer_upgraded.json"  # a new name, so that the old manifest stays true until it is replaced


def _save(folder: Path, name: str, data: bytes) -> None:
    """Replace one file at once."""
    with scratch_in(folder) as scratch:
        (scratch / name).write_bytes(data)
        shutil.copymode(folder / MANIFEST_NAME, scratch / name)
        (scratch / name).replace(folder / name)


def _with_whole_tokenizer(folder: Path, manifest: Manifest) -> Manifest:
    """Save the tokenizer as Python loads it, if its config changes it, so that a host needs no other file."""
    if manifest.text.tokenizer is None:
        return manifest
    path = folder / manifest.text.tokenizer
    loaded = load_tokenizer(path).to_str()
    if json.loads(loaded) == read_json(path):
        return manifest
    _save(folder, _TOKENIZER, loaded.encode())
    files = manifest.files and manifest.files | {_TOKENIZER: describe_file(folder / _TOKENIZER)}
    return replace(manifest, text=replace(manifest.text, tokenizer=_TOKENIZER), files=files)


def _upgrade_folder(folder: Path) -> bool:
    """Upgrade a bundle and its routes. Each write leaves it whole, as the outer manifest changes format last."""
    manifest = read_manifest(folder)
    if manifest.format_version == FORMAT_VERSION:
        return False
    inner = [f"{route}/{name}" for route in manifest.routes for name in (MANIFEST_NAME, _TOKENIZER)]
    if manifest.routes:  # their manifests are about to change, so their hashes must go first
        values = read_json_object(folder / MANIFEST_NAME)
        values["files"] = {
            name: entry for name, entry in values.get("files", {}).items() if name not in inner
        }
        _save(folder, MANIFEST_NAME, json.dumps(values, indent=1).encode())
    for route in manifest.routes:
        _upgrade_folder(folder / route)
    files = manifest.files | {
        name: describe_file(folder / name) for name in inner if (folder / name).exists()
    }
    manifest = replace(manifest, files=files, options=without_local_paths(manifest.options))
    upgraded = described(folder, _with_whole_tokenizer(folder, manifest))
    text = replace(upgraded.text, end_ids=manifest.text.end_ids)  # replies end as before
    upgraded = replace(upgraded, text=text)
    remember_source(folder, upgraded)
    _save(folder, MANIFEST_NAME, encode_manifest(upgraded))
    return True


def upgrade(path: PathLike) -> bool:
    """Save a bundle's manifest in the current format. If it is interrupted, the bundle stays whole.

    Returns:
        Whether the bundle was in an older format.

    Raises:
        CoremillError: The path is not a folder with a bundle that coremill made, or cannot be written.
    """
    folder, _ = open_bundle(path)
    if not user_path(path).resolve().is_relative_to(folder.resolve()):
        raise CoremillError(f"{path} is opened from a cache. Download or unpack it, and upgrade that folder.")
    if not (folder / MANIFEST_NAME).is_file():
        raise CoremillError(f"{path} was not made by coremill, so it has no manifest to upgrade.")
    try:
        return _upgrade_folder(folder)
    except OSError as error:
        raise CoremillError(
            f"Cannot write to {folder}: {error.strerror}. The bundle is still whole."
        ) from None

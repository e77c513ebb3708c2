"""Save an older bundle, or one of ANEMLL's, in the current format, without touching its weights."""

import json
import shutil
from pathlib import Path

from msgspec.structs import replace

from coremill.conversion.provenance import without_local_paths
from coremill.errors import CoremillError
from coremill.formats.anemll.meta import META_NAME
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.origins import LOCAL, remember_source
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
from coremill.utils.snapshot import files_of

_TOKENIZER = "tokenizer_upgraded.json"  # a new name, so that the old manifest stays true until it is replaced


def _save(folder: Path, name: str, data: bytes) -> None:
    """Replace one file at once."""
    with scratch_in(folder) as scratch:
        (scratch / name).write_bytes(data)
        description = MANIFEST_NAME if (folder / MANIFEST_NAME).exists() else META_NAME
        shutil.copymode(folder / description, scratch / name)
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


def _add_manifest(folder: Path, manifest: Manifest) -> None:
    """Save what was worked out from another tool's packages. It lists only the files that a host reads."""
    as_our_own = replace(
        manifest, source=replace(manifest.source, model=LOCAL)
    )  # so its template is normalised
    manifest = replace(manifest, text=described(folder, _with_whole_tokenizer(folder, as_our_own)).text)
    used = filter(None, [*(package.path for package in manifest.packages), manifest.text.tokenizer])
    paths = sorted(path for name in used for path in files_of(folder / name))
    files = {path.relative_to(folder).as_posix(): describe_file(path) for path in paths}
    _save(folder, MANIFEST_NAME, encode_manifest(replace(manifest, files=files)))


def upgrade(path: PathLike) -> bool:
    """Save a bundle's manifest in the current format. If it is interrupted, the bundle stays whole.

    A bundle in ANEMLL's format gets a manifest beside its `meta.yaml`, with which the Swift package can open it.

    Returns:
        Whether the bundle was in an older format, or had no manifest.

    Raises:
        CoremillError: The path is not a folder with a bundle, or cannot be written.
    """
    folder, manifest = open_bundle(path)
    if not user_path(path).resolve().is_relative_to(folder.resolve()):
        raise CoremillError(f"{path} is opened from a cache. Download or unpack it, and upgrade that folder.")
    try:
        if (folder / MANIFEST_NAME).is_file():
            return _upgrade_folder(folder)
        _add_manifest(folder, manifest)
        return True
    except OSError as error:
        raise CoremillError(
            f"Cannot write to {folder}: {error.strerror}. The bundle is still whole."
        ) from None

"""Read and write `coremill.json`."""

import hashlib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest.migration import with_whole_recipes
from coremill.formats.manifest.origins import without_paths
from coremill.formats.manifest.schema import FORMAT_VERSION, FileEntry, Manifest
from coremill.utils.files import inside, read_json_object
from coremill.utils.threads import in_parallel

MANIFEST_NAME = "coremill.json"


def describe_file(path: Path) -> FileEntry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return FileEntry(file.tell(), digest.hexdigest())


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n"


def write_manifest(manifest: Manifest, folder: Path) -> Manifest:
    """Write the manifest, with the folder's other files listed and no local path. Returns it with the paths."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST_NAME)
    names = (path.relative_to(folder).as_posix() for path in paths)
    files = dict(zip(names, in_parallel(describe_file, paths), strict=True))
    whole = manifest.with_cache_lengths()
    whole = replace(whole, format_version=whole.needed_version, files=files)
    (folder / MANIFEST_NAME).write_bytes(encode_manifest(replace(whole, source=without_paths(whole.source))))
    return whole


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    values = read_json_object(path)
    version = values.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnsupportedError(
            f"{path} is in format version {version}, and this coremill reads up to {FORMAT_VERSION}. "
            "Upgrade coremill."
        )
    try:
        manifest = msgspec.convert(with_whole_recipes(values), Manifest)
    except msgspec.ValidationError as error:
        raise CoremillError(f"{path} is damaged: {error}. Convert the model again.") from None
    files = [*(p.path for p in manifest.packages), *manifest.table_files]
    for name in filter(None, [*files, manifest.text.tokenizer]):
        if not inside(folder, name, path).exists():
            raise CoremillError(f"{path} names {name}, which is missing. Copy or convert the bundle again.")
    return manifest.with_cache_lengths()

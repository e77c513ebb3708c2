"""Read and write `coremill.json`."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest.origins import without_paths
from coremill.formats.manifest.schema import FORMAT_VERSION, FileEntry, Manifest
from coremill.registry import BASE_PIPELINE, all_hooks, find_pipeline
from coremill.utils.files import inside, read_json_object
from coremill.utils.threads import in_parallel

MANIFEST_NAME = "coremill.json"


def describe_file(path: Path) -> FileEntry:
    """Return a file's size and SHA-256."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return FileEntry(file.tell(), digest.hexdigest())


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the manifest's file, in the current format and with no local path."""
    public = replace(manifest, format_version=FORMAT_VERSION, source=without_paths(manifest.source))
    return msgspec.json.format(msgspec.json.encode(public), indent=1) + b"\n"


def write_manifest(manifest: Manifest, folder: Path) -> Manifest:
    """Write the manifest, with the folder's other files listed and no local path. Returns it with the paths."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST_NAME)
    names = (path.relative_to(folder).as_posix() for path in paths)
    files = dict(zip(names, in_parallel(describe_file, paths), strict=True))
    whole = replace(manifest.with_cache_lengths(), files=files)
    (folder / MANIFEST_NAME).write_bytes(encode_manifest(whole))
    return whole


def listed_files(path: Path) -> list[str]:
    """Return the files that the manifest at `path` lists, which need not be there. A damaged one lists none."""
    try:
        files = read_json_object(path).get("files")
    except CoremillError:
        return []
    return list(files) if isinstance(files, dict) else []


def described(folder: Path, manifest: Manifest) -> Manifest:
    """Return the manifest with all that the pipelines work out from the files in `folder`."""
    for describe in all_hooks("describe"):
        manifest = describe(folder, manifest)
    return manifest


def _decode(values: dict[str, Any]) -> Manifest:
    if values.get("format_version") != FORMAT_VERSION:
        values = values | {"pipeline": BASE_PIPELINE}
        for migrate in all_hooks("migrate"):
            values = migrate(values)
    manifest = msgspec.convert(values, Manifest)
    pipeline = find_pipeline(manifest.pipeline)
    # The recipe is decoded inside a struct so that errors name its key.
    holder = msgspec.defstruct("Holder", [("recipe", pipeline.load(pipeline.recipe))])
    return replace(manifest, **msgspec.structs.asdict(msgspec.convert({"recipe": manifest.recipe}, holder)))


def read_manifest(folder: Path) -> Manifest:
    """Read a manifest of any format up to the current one, and check that its files are there."""
    path = folder / MANIFEST_NAME
    values = read_json_object(path)
    version = values.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnsupportedError(
            f"{path} is in format version {version}, and this coremill reads up to {FORMAT_VERSION}. "
            "Upgrade coremill."
        )
    try:
        manifest = _decode(values)
    except (msgspec.ValidationError, AttributeError, TypeError) as error:
        raise CoremillError(f"{path} is damaged: {error}. Convert the model again.") from None
    files = [*(p.path for p in manifest.packages), *manifest.table_files]
    for name in filter(None, [*files, manifest.text.tokenizer]):
        if not inside(folder, name, path).exists():
            raise CoremillError(f"{path} names {name}, which is missing. Copy or convert the bundle again.")
    return manifest.with_cache_lengths()

"""`coremill.publish`."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from coremill.checks.evaluation import Evaluation, evaluate
from coremill.conversion.publishing.card import model_card
from coremill.errors import CoremillError, OptionError, warn
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.integrity import check_files, weight_files
from coremill.formats.manifest.schema import FileEntry
from coremill.formats.manifest.storage import MANIFEST_NAME, describe_file, encode_manifest
from coremill.formats.opening import open_bundle
from coremill.utils.files import PathLike, read_json
from coremill.utils.hub import checked_subfolder, is_hub_id, upload

_LOCAL_PATH = re.compile(r"(/|~/|[A-Za-z]:\\)\S.*[/\\][^/\\]+[/\\]?")
_PATH_KEY = re.compile(r"(path|file|dir|folder)$")
_CARD = "README.md"


@dataclass(frozen=True)
class Publication:
    repo: str
    url: str | None  # of the commit. None for a dry run
    card: str
    files: dict[str, int]  # sizes, by path in the repository


def _last_part(path: str) -> str:
    return PurePosixPath(path.replace("\\", "/")).name


def _without_paths(value: Any, key: str = "") -> Any:
    """Libraries note in a config where they loaded it from."""
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    is_path = isinstance(value, str) and _PATH_KEY.search(key) and _LOCAL_PATH.fullmatch(value)
    return _last_part(value) if is_path else value


def _contents(folder: Path, manifest: Manifest) -> dict[str, Path | bytes]:
    """What the conversion wrote, and nothing else of the user's. An old manifest lists no files."""
    present = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    visible = [path.as_posix() for path in present if not any(part.startswith(".") for part in path.parts)]
    names = [name for name in manifest.files or visible if name not in (MANIFEST_NAME, _CARD)]
    if missing := [name for name in names if name not in visible]:
        raise CoremillError(
            f"{folder} lacks {missing[0]}, which its manifest lists. Convert the model again."
        )
    contents: dict[str, Path | bytes] = {name: folder / name for name in names}
    for name in (name for name in names if name.endswith("config.json")):
        if (cleaned := _without_paths(values := read_json(folder / name))) != values:
            contents[name] = json.dumps(cleaned, indent=2).encode() + b"\n"
    return contents


def _entry(content: Path | bytes) -> FileEntry:
    if isinstance(content, Path):
        return describe_file(content)
    return FileEntry(len(content), hashlib.sha256(content).hexdigest())


def _refuse_paths(contents: dict[str, Path | bytes], folder: Path, manifest: Manifest) -> None:
    named = (manifest.source.model, manifest.source.adapter or "", str(folder.resolve()), f"{Path.home()}/")
    paths, weights = [path for path in named if _LOCAL_PATH.fullmatch(path)], weight_files(manifest)
    for name in contents.keys() - {*weights, manifest.text.tokenizer}:
        data = content.read_bytes() if isinstance(content := contents[name], Path) else content
        if found := next((path for path in paths if os.fsencode(path) in data), None):
            raise CoremillError(f"{name} holds the local path {found}, so nothing was uploaded. Take it out.")


def _measured(path: PathLike, manifest: Manifest, text: str | None) -> Evaluation | None:
    settings = manifest.settings
    if "decode" not in manifest.plans or not manifest.text.tokenizer or settings.audio or settings.speaker:
        return None
    try:
        return evaluate(path, text=text, against=manifest.source.model)
    except CoremillError as error:
        alone = evaluate(path, text=text)
        warn(f"The card gives no loss against the source. {error}")
        return alone


def publish(
    path: PathLike,
    repo: str,
    *,
    subfolder: str | None = None,
    private: bool = False,
    source: str | None = None,
    text: str | None = None,
    measure: bool = True,
    dry_run: bool = False,
) -> Publication:
    """Upload a bundle and its card in one commit. The bundle's own folder is not changed.

    `source` is the hub id to name for a source that was a local folder. The loss is measured on `text`.
    """
    for name, value in (("repo", repo), ("source", source or "a/b")):
        if not is_hub_id(value):
            raise OptionError(f"`{name}` is {value!r}, which is not a hub id such as owner/name.", name)
    prefix = checked_subfolder(subfolder)
    folder, manifest = open_bundle(path)
    if not (folder / MANIFEST_NAME).is_file() or not manifest.source.model:
        raise CoremillError(f"{path} was not made by coremill, so its source and recipe are not known.")
    if damaged := check_files(folder, manifest)[0]:
        raise CoremillError(f"{folder} is damaged: {damaged[0]} Convert the model again.")

    def public(name: str) -> str:
        return name if is_hub_id(name) else _last_part(name)

    origin, contents = manifest.source, _contents(folder, manifest)
    origin = replace(
        origin, model=source or public(origin.model), adapter=origin.adapter and public(origin.adapter)
    )
    options = {
        name: _last_part(v) if isinstance(v, str) and _LOCAL_PATH.fullmatch(v) else v
        for name, v in manifest.options.items()
    }
    files = {name: _entry(content) for name, content in contents.items()}
    shared = replace(manifest, source=origin, options=options, files=files)
    contents[MANIFEST_NAME] = encode_manifest(shared)
    _refuse_paths(contents, folder, manifest)

    size = sum(entry.size for entry in files.values()) + len(encode_manifest(shared))
    measured = _measured(path, manifest, text) if measure else None
    card = model_card(
        shared, repo, subfolder, size, measured, "Python's reference" if text is None else "a text"
    )
    placed = {prefix + name: content for name, content in (contents | {_CARD: card.encode()}).items()}
    url = None if dry_run else upload(repo, placed, private)
    sizes = {
        name: each.stat().st_size if isinstance(each, Path) else len(each) for name, each in placed.items()
    }
    return Publication(repo, url, card, sizes)

"""Upload a bundle to the Hugging Face hub, with a model card and no local paths."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from coremill.checks.evaluation import Evaluation, evaluate
from coremill.conversion.card import model_card
from coremill.conversion.provenance import (
    CARD_NAME,
    LEGAL_FILE,
    LOCAL_PATH,
    licence_only,
    licence_terms,
    read_card,
    without_local_paths,
)
from coremill.errors import CoremillError, OptionError, warn
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.integrity import check_files, weight_files
from coremill.formats.manifest.origins import LOCAL, require_known, with_local_source, without_paths
from coremill.formats.manifest.schema import FORMAT_VERSION, FileEntry
from coremill.formats.manifest.storage import (
    MANIFEST_NAME,
    describe_file,
    described,
    encode_manifest,
    listed_files,
    read_manifest,
)
from coremill.formats.opening import open_bundle
from coremill.registry import find_pipeline
from coremill.utils.files import PathLike, read_json
from coremill.utils.hub import checked_subfolder, is_hub_id, upload

_CARD = "README.md"
_LEGAL_NAME = re.compile(
    r"(?:codec_|vocoder_|speaker_encoder_)?(LICEN[CS]E|NOTICE|USE_POLICY)", re.IGNORECASE
)


@dataclass(frozen=True)
class Publication:
    """What `publish` uploaded, or would upload.

    Attributes:
        repo: The repository's hub id.
        url: The address of the commit. None for a dry run.
        card: The model card, in Markdown.
        files: The size in bytes of each file, by its path in the repository.
        deleted: The paths of an earlier bundle's files that this one lacks. A dry run does not look for them.
    """

    repo: str
    url: str | None
    card: str
    files: dict[str, int]
    deleted: list[str]


def _contents(folder: Path, manifest: Manifest) -> dict[str, Path | bytes]:
    """Return the files that the conversion wrote, without local paths. An old manifest lists none, so all count."""
    present = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    visible = [path.as_posix() for path in present if not any(part.startswith(".") for part in path.parts)]
    names = [name for name in manifest.files or visible if name not in (MANIFEST_NAME, _CARD)]
    if missing := [name for name in names if name not in visible]:
        raise CoremillError(
            f"{folder} lacks {missing[0]}, which its manifest lists. Convert the model again."
        )
    contents: dict[str, Path | bytes] = {}
    for name in names:  # an earlier release copied more, and kept paths
        path = folder / name
        if name.partition("/")[0] in manifest.routes:
            continue
        if name.endswith(CARD_NAME) and LOCAL_PATH.search(card := read_card(path)):
            contents[name] = licence_only(card).encode()
        elif name.endswith("config.json") and without_local_paths(config := read_json(path)) != config:
            contents[name] = json.dumps(without_local_paths(config), indent=2).encode() + b"\n"
        elif not (legal := _LEGAL_NAME.match(name)) or LEGAL_FILE.fullmatch(name, legal.start(1)):
            contents[name] = path
    for route in manifest.routes:
        inner = _shared(folder / route, read_manifest(folder / route))[0]
        contents |= {f"{route}/{name}": content for name, content in inner.items()}
    return contents


def _shared(
    folder: Path, manifest: Manifest, model: str | None = None
) -> tuple[dict[str, Path | bytes], Manifest]:
    """Return the files to upload, and the manifest that is among them. `model` names a local source."""
    contents = _contents(folder, manifest)
    source = without_paths(manifest.source)
    if manifest.format_version < FORMAT_VERSION:
        manifest = replace(described(folder, manifest), format_version=FORMAT_VERSION)
    shared = replace(
        manifest,
        source=replace(source, model=model or source.model),
        options=without_local_paths(manifest.options),
        files={name: _entry(content) for name, content in contents.items()},
    )
    return contents | {MANIFEST_NAME: encode_manifest(shared)}, shared


def _entry(content: Path | bytes) -> FileEntry:
    if isinstance(content, Path):
        return describe_file(content)
    return FileEntry(len(content), hashlib.sha256(content).hexdigest())


def _refuse_paths(contents: dict[str, Path | bytes], folder: Path, manifest: Manifest) -> None:
    named = (manifest.source.model, manifest.source.adapter or "", str(folder.resolve()), f"{Path.home()}/")
    paths = [path for path in named if LOCAL_PATH.fullmatch(path)]
    weights = weight_files(manifest)
    for name in contents.keys() - {*weights, manifest.text.tokenizer}:
        content = contents[name]
        data = content.read_bytes() if isinstance(content, Path) else content
        if found := next((path for path in paths if os.fsencode(path) in data), None):
            raise CoremillError(f"{name} holds the local path {found}, so nothing was uploaded. Take it out.")


def _measured(path: PathLike, manifest: Manifest, text: str | None) -> Evaluation | None:
    predicts_text = find_pipeline(manifest.pipeline).predicts_text
    if not (predicts_text and "decode" in manifest.plans and manifest.text.tokenizer):
        return None
    try:
        require_known(manifest.source.model, "source", "source")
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
    """Upload a bundle and its model card in one commit. The bundle's own folder is not changed.

    If the place holds an earlier bundle, the same commit deletes those of its files that this one lacks.

    Args:
        path: The bundle.
        repo: The hub id to upload to. The repository is made if it is new.
        subfolder: The folder in the repository, such as "4bit".
        private: Whether the repository must be private.
        source: The hub id to name for a source that was a local folder.
        text: The text on which the loss is measured.
        measure: Whether to measure the loss for the card.
        dry_run: Whether to stop before the upload.

    Raises:
        CoremillError: The bundle is damaged, holds a local path or is another tool's, or the upload failed.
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

    manifest = with_local_source(folder, manifest)
    contents, shared = _shared(folder, manifest, source)
    _refuse_paths(contents, folder, manifest)

    size = sum(entry.size for entry in shared.files.values()) + len(encode_manifest(shared))
    evaluated = shared if manifest.source.model == LOCAL else manifest
    measured = _measured(path, evaluated, text) if measure else None
    text_name = "Python's reference" if text is None else "a text"
    terms = licence_terms(read_card(folder / CARD_NAME))
    card = model_card(shared, terms, repo, subfolder, size, measured, text_name)
    placed = {prefix + name: content for name, content in (contents | {_CARD: card.encode()}).items()}

    def earlier_files(old_manifest: Path) -> list[str]:
        return [prefix + name for name in listed_files(old_manifest)]

    url, deleted = (
        (None, []) if dry_run else upload(repo, placed, private, prefix + MANIFEST_NAME, earlier_files)
    )
    sizes = {
        name: each.stat().st_size if isinstance(each, Path) else len(each) for name, each in placed.items()
    }
    return Publication(repo, url, card, sizes, deleted)

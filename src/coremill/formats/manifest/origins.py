"""Keep local paths out of a bundle, which ships in an app, and remember them in the user's cache for `verify`."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from coremill.errors import CoremillError
from coremill.formats.manifest.schema import Manifest, Source
from coremill.utils.files import cache_folder
from coremill.utils.hub import is_hub_id
from coremill.utils.outputs import write_output

LOCAL = "a local folder"  # what a manifest says in the place of a path


def without_paths(source: Source) -> Source:
    """Return `source` with `LOCAL` for each checkpoint that did not come from the hub."""

    def public(name: str) -> str:
        return name if not name or is_hub_id(re.split("[@:]", name)[0]) else LOCAL

    components = {key: replace(each, model=public(each.model)) for key, each in source.components.items()}
    adapter = source.adapter and public(source.adapter)
    return replace(source, model=public(source.model), adapter=adapter, components=components)


def _notes(folder: Path, manifest: Manifest) -> list[Path]:
    """Return the files that may hold a bundle's source, the surest first.

    They are for these weights at this path, for all these files anywhere, and for these weights anywhere.
    """
    weights = sorted(entry.sha256 for name, entry in manifest.files.items() if name.endswith(".bin"))
    everything = "".join(sorted(entry.sha256 for entry in manifest.files.values()))
    keys = (os.fsencode(folder.resolve()), everything.encode(), b"")
    names = (hashlib.sha256(key + "".join(weights).encode()).hexdigest()[:32] for key in keys)
    return [cache_folder() / "sources" / f"{name}.json" for name in names]


def remember_source(folder: Path, manifest: Manifest) -> None:
    """Note where the bundle in `folder` came from. Where no cache can be written, `verify` will ask."""
    if manifest.source != without_paths(manifest.source):
        with suppress(CoremillError):
            for note in _notes(folder, manifest):
                write_output(note, msgspec.json.encode(manifest.source))


def with_local_source(folder: Path, manifest: Manifest) -> Manifest:
    """Return the manifest with the paths that this user converted it from, if those are remembered."""
    with suppress(CoremillError):
        for note in _notes(folder, manifest):
            with suppress(OSError, msgspec.MsgspecError):
                source = msgspec.json.decode(note.read_bytes(), type=Source)
                if without_paths(source) == manifest.source:
                    return replace(manifest, source=source)
    return manifest


def require_known(name: str | None, what: str, option: str) -> None:
    """Refuse a checkpoint that the manifest gives only as `LOCAL`."""
    if name == LOCAL:
        raise CoremillError(
            f"The {what} was {LOCAL}, which the bundle does not name. Give it with `{option}`."
        )

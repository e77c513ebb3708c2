"""Check a bundle's files against the sizes and hashes in its manifest."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from coremill.errors import CoremillError
from coremill.formats.manifest.schema import FileEntry, Manifest
from coremill.formats.manifest.storage import MANIFEST_NAME, describe_file
from coremill.utils.files import inside, is_lfs_pointer, lfs_pointer_error
from coremill.utils.threads import in_parallel

_TAIL_BYTES = 512


def _ends_in_zeros(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return not any(file.read())


def is_pointer(path: Path) -> bool:
    """Return whether a file is a Git LFS pointer."""
    with suppress(OSError), path.open("rb") as file:
        return is_lfs_pointer(file.read(64))
    return False


def _damage(folder: Path, name: str, listed: FileEntry, is_hashed: Callable[[Path], bool]) -> str | None:
    path = inside(folder, name, folder / MANIFEST_NAME)
    try:
        size = path.stat().st_size
        # coremltools rewrites this file whenever it opens a package.
        if name.endswith(".mlpackage/Manifest.json"):
            return None
        if size != listed.size:
            return f"{name} has {size:,} bytes, and the manifest lists {listed.size:,}."
        if is_hashed(path) and describe_file(path) != listed:
            cause = "ends in zeros, as a stopped download does, and " if _ends_in_zeros(path) else ""
            return f"{name} {cause}does not have the SHA-256 that the manifest lists."
    except FileNotFoundError:
        return f"{name} is missing."
    except OSError as error:
        return f"{name} cannot be read: {error.strerror}."
    return None


def damaged_files(folder: Path, manifest: Manifest, names: Iterable[str] | None = None) -> list[str]:
    """Return a sentence for each listed file, or each of `names`, that is missing or has changed."""

    def check(name: str) -> str | None:
        return _damage(folder, name, manifest.files[name], lambda _: True)

    return list(filter(None, in_parallel(check, manifest.files if names is None else names)))


def weight_files(manifest: Manifest) -> list[str]:
    """Return the listed files that hold weights. Users may edit the others, such as a template."""
    tables = manifest.table_files
    packages = tuple(f"{package.path}/" for package in manifest.packages)
    return [
        name
        for name in manifest.files
        if name in tables
        or (name.startswith(packages) and name.endswith(".bin"))
        or (name.partition("/")[0] in manifest.routes and name.endswith((".bin", ".safetensors")))
    ]


def require_whole_weights(folder: Path, manifest: Manifest) -> None:
    """Refuse damaged weights, quickly enough for every load: check sizes, and hash only files that end in zeros."""
    for name in weight_files(manifest):
        if damage := _damage(folder, name, manifest.files[name], _ends_in_zeros):
            if is_pointer(folder / name):
                raise lfs_pointer_error(folder / name)
            raise CoremillError(
                f"{folder} is damaged: {damage} Download or convert it again. "
                f'If you changed that file on purpose, take it out of "files" in {MANIFEST_NAME}.'
            )


def check_files(folder: Path, manifest: Manifest) -> tuple[list[str], list[str]]:
    """Hash all files but Git LFS pointers. Return sentences on damaged weights, and on other files that differ."""
    weights = weight_files(manifest)
    present = [name for name in manifest.files if not is_pointer(folder / name)]
    others = damaged_files(folder, manifest, [name for name in present if name not in weights])
    return (
        damaged_files(folder, manifest, [name for name in present if name in weights]),
        [f"{sentence} Unless you changed it, get the bundle again." for sentence in others],
    )

"""Write a command's output file, without harm to what the user already has."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from coremill.errors import CoremillError
from coremill.utils.atomic import SCRATCH_MARK, locked
from coremill.utils.files import PathLike, user_path

_MANIFESTS = ("coremill.json", "meta.yaml")


def _is_part_of_model(path: Path) -> bool:
    for folder in path.parents:
        if folder.suffix in (".mlpackage", ".mlmodelc"):
            return True
        name = path.relative_to(folder).as_posix()
        if name in _MANIFESTS:
            return True
        with suppress(OSError, ValueError, KeyError, TypeError):
            if name in json.loads((folder / _MANIFESTS[0]).read_bytes())["files"]:
                return True
    # Other tools' bundles, and early ones of ours, list no files.
    is_usual = path.name.endswith(("tokenizer.json", "config.json", "speakers.json", "_cos.npy", "_sin.npy"))
    return is_usual and any((path.parent / name).exists() for name in _MANIFESTS)


def check_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse an output that would replace one of the `inputs` or a file of a bundle. Call it before the work."""
    target = user_path(path)
    if not target.exists():
        return
    if target.is_dir() or not os.access(target, os.W_OK):
        cause = "is a folder" if target.is_dir() else "is read-only"
    elif any(user_path(each).exists() and target.samefile(user_path(each)) for each in inputs if each):
        cause = "is also an input, which would be lost"
    elif _is_part_of_model(target.absolute()) or _is_part_of_model(target.resolve()):
        cause = "belongs to a bundle, which would be damaged"
    else:
        return
    raise CoremillError(f"{target} {cause}. Choose another output.")


def _clear_abandoned(folder: Path) -> None:
    """Delete the partial files of runs that were killed."""
    for path in folder.glob(f"{SCRATCH_MARK}*.tmp"):
        with suppress(OSError), locked(path):
            path.unlink()


def write_output(path: PathLike, data: bytes | Iterable[bytes]) -> None:
    """Write a file, or the file that a link leads to. An earlier one stays until the new one is whole.

    It keeps that one's mode, owner and other names.
    """
    check_output(path)
    target = user_path(path)
    pieces = [data] if isinstance(data, bytes) else data
    real = target.resolve()
    scratch = real.with_name(f"{SCRATCH_MARK}{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not target.is_file():  # such as a pipe
            with target.open("wb") as file:
                file.writelines(pieces)
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(real.parent)
        earlier = real.stat() if real.exists() else None
        scratch.touch(0o600 if earlier else 0o666, exist_ok=False)
        with locked(scratch):
            with scratch.open("wb") as file:
                file.writelines(pieces)
            if earlier and earlier.st_nlink > 1:
                shutil.copyfile(scratch, real)
                return
            if earlier:
                with suppress(PermissionError):
                    os.chown(scratch, earlier.st_uid, earlier.st_gid)
                shutil.copymode(real, scratch)
            scratch.replace(real)
    except OSError as error:
        raise CoremillError(f"Cannot write {target}: {error.strerror}. Choose another output.") from None
    finally:
        with suppress(OSError):
            scratch.unlink()

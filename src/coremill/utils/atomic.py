"""Write a folder or a file beside its target and move it into place at the end, so that no half-made one is seen."""

import ctypes
import errno
import fcntl
import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from coremill.errors import CoremillError

SCRATCH_MARK = ".coremill-partial-"
_SWAP = 2  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS
_AT_FDCWD = -100
_LITTER = (".DS_Store", "lost+found")  # the system puts these in a folder that its owner calls empty

Written = Callable[[Path], Iterable[str]]  # the names in a folder that an earlier run wrote


def _swap_at_once(first: Path, second: Path) -> bool:
    system, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        return bool(system.renamex_np(*names, _SWAP) == 0)
    swap = getattr(system, "renameat2", None)
    return swap is not None and swap(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _SWAP) == 0


def _finish_in_place(scratch: Path, target: Path) -> None:
    """Remove all stale entries, then move the new ones in. Any run can complete this for one that was killed."""
    if (scratch / "stale").exists():
        for name in json.loads((scratch / "stale").read_text()):
            remove(target / name)
        (scratch / "stale").unlink()
    move_into(target, sorted((scratch / "ready").iterdir()))


def _discard(scratch: Path, target: Path) -> None:
    if (scratch / "ready").exists() and target.is_dir():
        _finish_in_place(scratch, target)
    if (scratch / "old").exists() and not target.exists():  # stopped between the two renames
        (scratch / "old").rename(target)
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a file or a folder. The system drops the lock with the process, which tells a killed run from a live one."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _clear_leftovers(target: Path) -> None:
    for folder in (target.parent, target):
        for entry in folder.iterdir() if folder.is_dir() else ():
            if entry.name.startswith(f".{target.name}{SCRATCH_MARK}"):
                with suppress(OSError), locked(entry):
                    _discard(entry, target)


def _entries(folder: Path) -> set[str]:
    return {
        path.name for path in folder.iterdir() if SCRATCH_MARK not in path.name and path.name not in _LITTER
    }


def check_target(target: Path, force: bool, kind: str, is_kind: Callable[[Path], bool]) -> None:
    """Refuse a target that exists, unless it is empty, or `force` is set and it `is_kind`, such as "a bundle"."""
    _clear_leftovers(target.resolve())
    if not target.exists() or (target.is_dir() and not _entries(target)):
        return
    if not is_kind(target):
        raise CoremillError(
            f"{target} exists and is not {kind}, so even `force=True` leaves it alone. Choose another path."
        )
    if not force:
        raise CoremillError(f"{target} already exists. Add `force=True` to replace it.")


def _must_stay(target: Path, written: Written | None) -> bool:
    """Return whether the folder itself must be kept: it is empty or in use, or holds what we did not write."""
    if written is None or not target.is_dir():
        return False
    entries = _entries(target)
    in_use = target.is_mount() or Path.cwd().is_relative_to(target) or not os.access(target.parent, os.W_OK)
    return in_use or not entries or not entries <= set(written(target))


def _replace_entries(scratch: Path, target: Path, written: Written) -> None:
    entries = _entries(target)
    stale = entries & set(written(target)) if entries else set()
    if taken := sorted((entries - stale) & _entries(scratch / "new")):
        raise CoremillError(
            f"{target / taken[0]} was not written by coremill, and would be replaced. Nothing was changed. "
            "Move it away, or choose another path."
        )
    (scratch / "stale").write_text(json.dumps(sorted(stale)))
    (scratch / "new").rename(scratch / "ready")
    _finish_in_place(scratch, target)


@contextmanager
def staged(
    target: Path, force: bool, kind: str, is_kind: Callable[[Path], bool], written: Written | None = None
) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` if the block raises nothing.

    With `written`, only those entries of an earlier `target` are replaced, and the rest stay where they are.
    """
    target = target.resolve()
    scratch = target.with_name(f".{target.name}{SCRATCH_MARK}{uuid.uuid4().hex[:8]}")
    new_parents = [parent for parent in target.parents if not parent.exists()]
    try:
        check_target(target, force, kind, is_kind)
        if _must_stay(target, written):
            scratch = target / scratch.name
        elif Path.cwd().is_relative_to(target):
            raise CoremillError(
                f"{target} holds the current folder, so it cannot be replaced. Run this from outside it."
            )
        (scratch / "new").mkdir(parents=True)
        if target.is_dir():
            shutil.copymode(target, scratch / "new")
        with locked(scratch):
            yield scratch / "new"
            check_target(target, force, kind, is_kind)
            if written and (scratch.parent == target or _must_stay(target, written)):
                _replace_entries(scratch, target, written)
            elif not (target.exists() and _swap_at_once(scratch / "new", target)):
                if target.exists():  # this file system cannot swap
                    target.rename(scratch / "old")
                (scratch / "new").rename(target)
    except OSError as error:
        if (scratch / "ready").exists():
            raise CoremillError(
                f"Cannot replace {error.filename}: {error.strerror}. Mend that, and run this again."
            ) from error
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cure = "Free some space or choose another path." if is_full else "Choose another path."
        raise CoremillError(
            f"Cannot write {target}: {error.strerror}. Nothing was changed. {cure}"
        ) from error
    finally:
        with suppress(OSError):
            _discard(scratch, target)
        for parent in new_parents if not target.exists() else ():
            with suppress(OSError):
                parent.rmdir()


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary hidden folder inside `folder`. New parents that stay empty are removed afterwards."""
    folder = folder.resolve()
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for abandoned in folder.glob(f"{SCRATCH_MARK}*/"):
            with suppress(OSError), locked(abandoned):
                shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH_MARK) as scratch, locked(Path(scratch)):
            yield Path(scratch)
    finally:
        for each in new:
            with suppress(OSError):
                each.rmdir()


def remove(path: Path) -> None:
    """Delete a file, a link or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def move_into(folder: Path, paths: Iterable[Path]) -> None:
    """Move `paths` into `folder` in order, replacing entries of the same names."""
    for path in paths:
        remove(folder / path.name)
        path.rename(folder / path.name)

"""Keep a calibration's finished layers in the user's cache, so that an interrupted run goes on from them."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from coremill.builder.compress.spill import Spill
from coremill.errors import CoremillError
from coremill.utils.atomic import locked
from coremill.utils.files import cache_folder
from coremill.version import VERSION

_KEPT_SECONDS = 7 * 24 * 3600


def _clear_abandoned(parent: Path) -> None:
    for folder in parent.iterdir():
        with suppress(OSError), locked(folder):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(folder)


@contextmanager
def resumable_spill(inputs: object) -> Iterator[Spill]:
    """Yield the spill of the run that `repr(inputs)` identifies. It is deleted unless the block is interrupted.

    If there is no cache, or a twin of this run is using that spill, a temporary one serves.
    """
    key = hashlib.sha256(ascii((VERSION, inputs)).encode()).hexdigest()[:32]
    with ExitStack() as stack:
        try:
            folder = cache_folder() / "calibration" / key
            folder.mkdir(0o700, parents=True, exist_ok=True)  # activations can betray the user's text
            stack.enter_context(locked(folder))
            _clear_abandoned(folder.parent)
        except (OSError, CoremillError):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            yield Spill(folder)
        except Exception:  # it would fail again, perhaps from what was kept
            shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)

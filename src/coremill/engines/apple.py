"""Whether this machine can run Core ML, and the one import of coremltools. It has not yet been run on a Mac."""

import importlib
import logging
import platform
import subprocess
from typing import Any

from coremill.errors import CoremillError

_DARWIN_OF_MACOS_15 = 24
_DARWIN_OF_MACOS_26 = 25  # Apple's numbers went from 15 to 26, and the kernel's did not


def is_mac() -> bool:
    """Return whether this machine runs macOS."""
    return platform.system() == "Darwin"


def macos_version() -> int:
    """Return the major macOS version, from the kernel's. macOS tells a Python built for an older one it is 10.16."""
    darwin = int(platform.release().partition(".")[0])
    return darwin + 1 if darwin >= _DARWIN_OF_MACOS_26 else darwin - _DARWIN_OF_MACOS_15 + 15


def performance_cores() -> int | None:
    """Return how many of a Mac's cores are its fast ones, or None where that is not known."""
    if not is_mac():
        return None
    try:
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except (OSError, subprocess.CalledProcessError, ValueError):  # an Intel Mac may lack the key
        return None


def import_coremltools() -> Any:
    """Import coremltools without its warnings about untested versions of torch and the like."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return importlib.import_module("coremltools")
    finally:
        logger.setLevel(level)


def missing_library() -> str | None:
    """Return why coremltools cannot reach Core ML, and the cure, or None. pip installs it so if it has no wheel."""
    try:
        import_coremltools()
        importlib.import_module("coremltools.libcoremlpython")
    except ImportError:
        return (
            f"coremltools lacks its native library under this Python ({platform.python_version()}, "
            f"{platform.machine()}). Install coremill under Python 3.11, 3.12 or 3.13 for Apple silicon."
        )
    return None


def obstacle() -> str | None:
    """Return why this Mac cannot run bundles on Core ML, and the cure, or None."""
    if (version := macos_version()) < 15:
        return f"Bundles need macOS 15 or later, and this is macOS {version}. Update it."
    return missing_library()


def require_library() -> None:
    """Raise if coremltools cannot reach Core ML."""
    if cause := missing_library():
        raise CoremillError(f"Core ML is out of reach: {cause}")


def compute_unit(name: str) -> Any:
    """Return the `coremltools.ComputeUnit` for a name such as "cpu-and-ne"."""
    return import_coremltools().ComputeUnit[name.upper().replace("-", "_")]

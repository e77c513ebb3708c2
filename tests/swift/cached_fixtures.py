"""Write the Swift tests' fixtures into a folder, unless it holds those of the same sources and libraries."""

import hashlib
import os
import shutil
import sys
from importlib import metadata, util
from pathlib import Path

TESTS = Path(__file__).parents[1]


def fingerprint():
    package = Path(util.find_spec("coremill").origin).parent
    files = [*package.rglob("*"), *TESTS.glob("support/*.py"), *TESTS.glob("formats/v*/*.zip")]
    files += [
        TESTS / "pipelines/text/test_parity.py",
        *TESTS.glob("swift/*fixtures.py"),
        TESTS / "swift/draws.py",
    ]
    libraries = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    digest = hashlib.sha256(repr([sys.version, libraries]).encode())
    for file in sorted(files):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(file.read_bytes())
    return digest.hexdigest()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    stamp, current = folder / "fingerprint", fingerprint()
    shutil.rmtree(folder / "scratch", ignore_errors=True)
    if not (stamp.exists() and stamp.read_text() == current):
        shutil.rmtree(folder, ignore_errors=True)
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        from tests.swift.fixtures import write_all  # torch alone takes seconds to import

        write_all(folder)
        stamp.write_text(current)

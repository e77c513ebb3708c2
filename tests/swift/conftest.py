import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import Finished

ROOT = Path(__file__).parents[2]


def pytest_runtest_setup(item):
    if sys.platform != "linux" or not shutil.which("swift"):
        pytest.skip("These run the Swift package on its stand-ins, which needs Swift on Linux.")


@pytest.fixture(scope="session")
def execute(tmp_path_factory):
    """Runs a program, whose stand-ins use this Python and keep their files apart."""
    data = tmp_path_factory.mktemp("swift-data")
    environment = os.environ | {"COREMILL_PYTHON": sys.executable, "XDG_DATA_HOME": str(data)}

    def execute(*command, stdin="", stdout=subprocess.PIPE, cwd=ROOT, **variables):
        done = subprocess.run(
            [*map(str, command)],
            input=stdin.encode(),
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=environment | variables,
        )
        return Finished(done.returncode, (done.stdout or b"").decode(), done.stderr.decode())

    return execute


def _built(execute, configuration):
    built = execute("swift", "build", "-c", configuration, "--product", "coremill-swift")
    assert built.status == 0 and "warning:" not in built.out + built.err, built
    program = ROOT / ".build" / configuration / "coremill-swift"
    return lambda *arguments, **options: execute(program, *arguments, **options)


@pytest.fixture(scope="session")
def swift(execute):
    """Runs `coremill-swift`."""
    return _built(execute, "debug")


@pytest.fixture(scope="session")
def optimised_swift(execute):
    """For real models, whose pictures and caches are too large for a debug build."""
    return _built(execute, "release")

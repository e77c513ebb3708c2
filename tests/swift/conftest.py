import os
import shutil
import subprocess
import sys
from functools import partial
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

    def execute(*command, stdin="", stdout=subprocess.PIPE, cwd=ROOT, pass_fds=(), **variables):
        done = subprocess.run(
            [*map(str, command)],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=cwd,
            pass_fds=pass_fds,
            env=environment | variables,
        )
        return Finished(done.returncode, (done.stdout or b"").decode(), done.stderr.decode())

    return execute


def _built(execute, configuration):
    built = execute("swift", "build", "-c", configuration, "--product", "coremill-swift")
    assert built.status == 0 and "warning:" not in built.out + built.err, built
    return partial(execute, ROOT / ".build" / configuration / "coremill-swift")


@pytest.fixture(scope="session")
def swift(execute):
    """Runs `coremill-swift`. Its stand-ins share one Python for each engine, which saves starting one each time."""
    program = _built(execute, "debug")
    servers = {}

    def stop(engine):
        with servers.pop(engine) as server:
            server.kill()

    def swift(*arguments, engine="portable", **options):
        if engine not in servers:
            servers[engine] = subprocess.Popen(
                [sys.executable, ROOT / "swift/StandIns/PythonBridge/server.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"COREMILL_STAND_IN_ENGINE": engine},
            )
        ends = servers[engine].stdin.fileno(), servers[engine].stdout.fileno()
        done = program(*arguments, pass_fds=ends, COREMILL_BRIDGE=",".join(map(str, ends)), **options)
        if done.status < 0 or servers[engine].poll() is not None:  # a crash may leave half a message
            stop(engine)
        return done

    yield swift
    for engine in list(servers):
        stop(engine)


@pytest.fixture(scope="session")
def optimised_swift(execute):
    """For real models, whose pictures and caches are too large for a debug build."""
    program = _built(execute, "release")

    def swift(*arguments, engine="portable", **options):
        return program(*arguments, COREMILL_STAND_IN_ENGINE=engine, **options)

    return swift

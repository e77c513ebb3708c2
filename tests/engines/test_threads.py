import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import coremill
from coremill.engines import apple
from coremill.engines.interpreter.kernels import pool
from coremill.utils.threads import once
from tests.engines import first_calls

RUN_AS_LARGE = """
import sys, coremill
from coremill.engines.interpreter import planning
planning.LARGE_MODEL = 0
print(coremill.load(sys.argv[1], "portable").logits([5, 6]).argmax(), "llvmlite" in sys.modules)
"""


@pytest.mark.slow
def test_first_calls_from_several_threads_give_what_one_thread_gets():
    first_calls.main(2)


def test_threads_that_ask_at_once_get_one_object():
    @once
    def make(key):
        time.sleep(0.02)
        return object()

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(make, "aaab"))) == 2


@pytest.mark.slow
def test_the_compiled_kernels_can_be_turned_off(tiny_bundle):
    def output(switch):
        command, environment = [sys.executable, "-c", RUN_AS_LARGE, tiny_bundle], {"COREMILL_JIT": switch}
        return subprocess.check_output(command, env=os.environ | environment, text=True).split()

    best, uses_llvm = output("1")
    assert (uses_llvm, output("0")) == ("True", [best, "False"])


def test_the_pool_takes_a_macs_performance_cores_or_what_the_variable_says(monkeypatch):
    def sysctl(command, **_):
        if command[-1] not in keys:
            raise subprocess.CalledProcessError(1, command)
        return keys[command[-1]]

    keys = {}
    monkeypatch.delenv("COREMILL_THREADS", raising=False)
    monkeypatch.setattr(apple, "is_mac", lambda: True)
    monkeypatch.setattr(subprocess, "check_output", sysctl)
    monkeypatch.setattr(pool, "core_count", lambda: 10)
    assert pool.thread_count() == 8
    keys["hw.perflevel0.physicalcpu"] = b"4\n"
    assert pool.thread_count() == 4
    monkeypatch.setenv("COREMILL_THREADS", "12")
    assert pool.thread_count() == 12
    for wrong in ("0", "two", "129"):
        monkeypatch.setenv("COREMILL_THREADS", wrong)
        with pytest.raises(coremill.CoremillError, match="COREMILL_THREADS"):
            pool.thread_count()


@pytest.mark.slow
def test_any_number_of_threads_gives_the_same_logits(tiny_bundle):
    script = (
        RUN_AS_LARGE.replace("argmax()", "tolist()") + "import threading; print(threading.active_count())"
    )
    command = [sys.executable, "-c", script, tiny_bundle]
    one, five = (
        subprocess.check_output(command, env=os.environ | {"COREMILL_THREADS": count}, text=True).splitlines()
        for count in "15"
    )
    assert one[0] == five[0] and int(five[1]) - int(one[1]) == 4

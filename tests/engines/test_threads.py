import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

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

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(make, "aaab"))) == 2


@pytest.mark.slow
def test_the_compiled_kernels_can_be_turned_off(tiny_bundle):
    def output(switch):
        command, environment = [sys.executable, "-c", RUN_AS_LARGE, tiny_bundle], {"COREMILL_JIT": switch}
        return subprocess.check_output(command, env=os.environ | environment, text=True).split()

    best, uses_llvm = output("1")
    assert (uses_llvm, output("0")) == ("True", [best, "False"])

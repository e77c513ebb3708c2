import subprocess
import sys
from pathlib import Path

import pytest

from coremill.engines.interpreter.kernels import jit


@pytest.mark.slow
@pytest.mark.skipif(not jit.host().has("avx2"), reason="the processor lacks AVX2")
def test_the_kernels_pass_without_avx512_and_compile_for_arm():
    files = [f"tests/engines/test_{name}.py" for name in ("kernels", "tape")]
    command = [sys.executable, "-m", "pytest", "-p", "tests.engines.narrow_processors", *files]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

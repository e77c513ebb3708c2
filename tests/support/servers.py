"""`coremill serve` as a process of its own, on a free loopback port."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serving(*arguments):
    """Yields the URL that ends in /v1, and the process."""
    command = [sys.executable, "-m", "coremill", "serve", "--port=0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"http://\S+/v1", said := Path(log.name).read_text())):
                assert process.poll() is None, said
                time.sleep(0.05)
            yield found[0], process
            assert "Traceback" not in (said := Path(log.name).read_text()), said
        finally:
            process.terminate()

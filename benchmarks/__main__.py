"""Run the named benchmarks, or all of them. Each module here has `run(scratch)`, which yields figures."""

import importlib
import sys
import tempfile
from pathlib import Path

from coremill.cli.discovered import module_names


def main(names: list[str]) -> None:
    for name in names or [name for name in module_names("benchmarks") if name != "__main__"]:
        print(f"\n## {name}\n\n| Figure | Measured | Target |\n|---|---|---|", flush=True)
        with tempfile.TemporaryDirectory(prefix="coremill-bench-") as scratch:
            for figure in importlib.import_module(f"benchmarks.{name}").run(Path(scratch)):
                print(figure.row(), flush=True)


main(sys.argv[1:])

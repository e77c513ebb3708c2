import json
import subprocess
import sys

import pytest

_SHOW_EVERY_HELP = r"""
import contextlib, io, json, sys
import click
from coremill.cli import coremill, run

def helps(command, words):
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        assert run([*words, "--help"]) == 0
    yield " ".join(["coremill", *words]), shown.getvalue()
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from helps(command.get_command(None, name), [*words, name])

print(json.dumps([dict(helps(coremill, [])), "numpy" in sys.modules]))
"""


@pytest.mark.slow
def test_every_help_has_an_example_and_loads_no_numpy():
    output = subprocess.check_output([sys.executable, "-c", _SHOW_EVERY_HELP], text=True)
    helps, loaded_numpy = json.loads(output)
    assert {"coremill convert", "coremill compat anemll-chat", "coremill compat surya export-vision"} < set(
        helps
    )
    assert [name for name, text in helps.items() if name not in text.partition("Example:")[2]] == []
    assert not loaded_numpy

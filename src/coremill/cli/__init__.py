"""The command line: the only code that prints."""

import gc
import io
import os
import signal
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import NoReturn

import click

from coremill import CoremillError, CoremillWarning, on_progress
from coremill.cli.console import ProgressBars, note, note_error, show_warning, showing_announcements
from coremill.cli.discovered import DiscoveredGroup
from coremill.version import VERSION


@click.group(
    cls=DiscoveredGroup,
    package="coremill.cli.commands",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="coremill")
def coremill() -> None:
    """Turn language-model checkpoints into Core ML bundles, run them on any machine, and check them.

    \b
    Example:
      coremill convert HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2
      coremill generate smollm2 --prompt "What is the capital of France?"
    """


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status: 0 done or passed, 1 a check failed, 2 bad input or use."""
    try:
        with (
            warnings.catch_warnings(),
            ProgressBars() as bars,
            on_progress(bars.update),
            showing_announcements(),
        ):
            warnings.simplefilter("always", CoremillWarning)
            warnings.showwarning = show_warning
            # Not click's `main`, which gives a closed pipe the status of a failed check.
            with coremill.make_context("coremill", list(arguments)) as context:
                return int(coremill.invoke(context) or 0)
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends
        return 128 + signal.SIGPIPE
    except CoremillError as error:
        note_error(error)
    except click.ClickException as error:
        usage = io.StringIO()
        error.show(usage)
        note(usage.getvalue().rstrip("\n"))
    except (click.Abort, KeyboardInterrupt):
        note("\nInterrupted.")
        return 128 + signal.SIGINT
    except MemoryError:
        note("Error: this machine ran out of memory. Use a smaller --context, or a smaller model.")
    except OSError as error:
        note(f"Error: {error.filename or 'The system refused'}: {error.strerror or error}.")
    return 2


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    sys.exit(128 + number)  # unwinds, so partial output is cleared away


def main() -> None:
    """Set up signals and the standard streams, run the command line, and exit."""
    gc.set_threshold(100_000)  # a graph is many small objects, which the collector would walk again and again
    signal.signal(signal.SIGTERM, _terminate)
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # closed by the shell
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115
        elif name != "stdin" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "_COREMILL_COMPLETE" in os.environ:  # a shell asks for completions
        coremill.main(prog_name="coremill")
    status = run(sys.argv[1:])
    gc.freeze()  # spares the walks at exit
    sys.exit(status)

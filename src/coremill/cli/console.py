"""Print results to standard output, and progress and warnings to standard error."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import click

from coremill.cli.flags import as_flags

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _harmless(text: str) -> str:
    """Escape control codes. Names come from files and requests, and a terminal would obey the codes in them."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say(text: str = "", end: str = "\n") -> None:
    """Print a result."""
    click.echo(_harmless(text) + end, nl=False)


def say_text(text: str, end: str = "") -> None:
    """Print a model's text: exactly into a pipe or a file, and with its control codes spelled out on a terminal."""
    click.echo((_harmless(text) if sys.stdout.isatty() else text) + end, nl=False, color=True)


def note_thinking(text: str) -> None:
    """Show a model's thinking, dimmed, on standard error."""
    click.secho(_harmless(text), nl=False, err=True, dim=True)


def note(text: str) -> None:
    """Print a message on standard error."""
    click.echo(_harmless(text), err=True)


def note_passing(text: str) -> None:
    """Show a dimmed line that the next call replaces, if standard error is a terminal."""
    if sys.stderr.isatty():
        click.echo("\r\x1b[K" + click.style(_harmless(" ".join(text.split())), dim=True), nl=False, err=True)


def say_json(value: Any, indent: int | None = None) -> None:
    """Print a value as JSON, in ASCII if standard output is not Unicode."""
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    say(json.dumps(value, indent=indent, ensure_ascii=not is_unicode, allow_nan=False))


def note_error(error: Exception) -> None:
    """Print an error, with its options spelled as flags."""
    note(f"Error: {as_flags(str(error))}")


def show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    """Print a warning, with its options spelled as flags. It replaces `warnings.showwarning`."""
    note(f"Warning: {as_flags(str(message))}")


@contextmanager
def showing_announcements() -> Iterator[None]:
    """Print on standard error what the library logs within the block."""

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            note(as_flags(record.getMessage()))

    logger, printer = logging.getLogger("coremill"), Printer()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)


def table(rows: Iterable[Sequence[object]], indent: int = 2) -> str:
    """Format rows as left-aligned columns."""
    cells = [[_harmless(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(" " * indent + line.rstrip() for line in lines)


class ProgressBars:
    """A bar for the work in hand, on a terminal only. It is gone whenever the work is done."""

    def __init__(self) -> None:
        self._display: Any = None
        self._tasks: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._display:
            self._display.stop()
        self._display = None
        self._tasks = {}

    def update(self, activity: str, done: int, total: int) -> None:
        """Move an activity's bar, and remove it once it is full."""
        if not sys.stderr.isatty() or (done >= total and activity not in self._tasks):
            return
        if self._display is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
            self._display = Progress(
                *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._display.start()
        if activity not in self._tasks:
            self._tasks[activity] = self._display.add_task(_harmless(activity), total=total)
        self._display.update(self._tasks[activity], completed=done, total=total)
        if done >= total:
            self._display.remove_task(self._tasks.pop(activity))
            if not self._tasks:
                self.__exit__()

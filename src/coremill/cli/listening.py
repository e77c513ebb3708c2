"""Transcribe the samples on standard input as they come, for `transcribe --live`."""

import queue
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from coremill import CoremillError
from coremill.cli.console import note_passing, say_text

if TYPE_CHECKING:
    from coremill import LiveTranscription, Transcript

_READ_BYTES = 1 << 12
_MOST_READS = 1 << 13  # that wait for the model: minutes of sound
_MOST_PIECE_BYTES = 1 << 20
_FILE_SIGNS = (b"RIFF", b"fLaC", b"OggS", b"FORM", b"caff")


def _pieces() -> Iterator[bytes]:
    """Yield all that has come since the last piece. A thread reads meanwhile, as a recorder cannot wait."""
    source = sys.stdin.buffer
    source = getattr(source, "raw", source)  # it takes no lock, which would hold up the exit
    waiting = queue.Queue[bytes | OSError](_MOST_READS)

    def read() -> None:
        try:
            while data := source.read(_READ_BYTES):
                waiting.put(data)
            waiting.put(b"")
        except OSError as error:
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    piece = bytearray()
    while data := waiting.get():
        if isinstance(data, OSError):
            raise CoremillError(f"Standard input cannot be read: {data.strerror}.")
        piece += data
        if waiting.empty() or len(piece) >= _MOST_PIECE_BYTES:
            whole = len(piece) // 2 * 2
            yield bytes(piece[:whole])
            del piece[:whole]
    yield bytes(piece[: len(piece) // 2 * 2])


def transcribe_input(live: "LiveTranscription", prints: bool) -> "Transcript":
    """Feed standard input to `live` until it ends, or until Ctrl-C. `prints` gives each final segment a line."""
    import numpy as np

    if sys.stdin.isatty():
        raise click.UsageError("--live reads samples from standard input. Pipe a recorder into it.")
    shown, is_first = 0, True

    def show() -> None:
        nonlocal shown
        note_passing("")
        for segment in live.segments[shown:]:
            shown += 1
            if prints:
                say_text(segment.text, end="\n")
        # A character may take two columns, and a line that wraps cannot be rewritten.
        note_passing(live.partial[-(shutil.get_terminal_size().columns // 2) :])

    with suppress(KeyboardInterrupt):
        for piece in filter(None, _pieces()):
            if is_first and piece.startswith(_FILE_SIGNS):
                raise CoremillError(
                    "Standard input is a sound file, and --live reads bare 16-bit samples of one channel. "
                    "`ffmpeg -i IN -f s16le -ac 1 -ar 16000 -` writes those."
                )
            is_first = False
            live.feed(np.frombuffer(piece, "<i2"))
            show()
    transcript = live.finish()
    show()
    return transcript

"""What `diagnose` can find."""

from typing import Literal

from coremill.formats.manifest import TableEntry

ROUNDING_LIMIT = 0.05  # of a token's own norm: what two hosts that both round to fp16 may differ by

Cause = Literal[
    "token_ids",
    "table",
    "preprocessing",
    "vectors",
    "function",
    "call_order",
    "mask",
    "positions",
    "write_slot",
    "prompt_tail",
    "logits_order",
    "token_choice",
    "state_not_shared",
    "state_not_reset",
    "input",
    "output",
]


class Fault(Exception):
    """A host's first departure from ours, which ends the search. `call` counts from 0."""

    def __init__(self, cause: Cause, call: int, message: str, port: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause
        self.call = call
        self.message = message
        self.port = port


def wrong_table(table: TableEntry, call: int, port: str) -> Fault:
    """Return the fault for an input that does not hold its rows of a table."""
    reading = "reads it"
    if table.bits:
        reading = f"unpacks its {table.bits}-bit codes (code times scale, plus bias)"
    place = f"in {table.pieces[0].package}" if table.pieces else f"{table.key} in {table.file}"
    message = (
        f"{port} does not hold its rows of the table {place}. "
        f"Check how the host {reading}, and that it multiplies each row by {table.scale:g}."
    )
    return Fault("table", call, message, port)


def wrong_vectors(call: int, port: str) -> Fault:
    """Return the fault for input embeddings that lack an encoder's vectors."""
    message = (
        f"{port} does not hold the encoder's vectors. They take the placeholders' rows in order, "
        "unscaled, and without the vectors that come from padding."
    )
    return Fault("vectors", call, message, port)

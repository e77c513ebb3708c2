"""The texts of `embed`, `rerank` and `classify`, which come as arguments or as the lines of a file."""

import math

from coremill import CoremillError
from coremill.cli.options import read_input


def texts_or_lines(texts: tuple[str, ...], file: str | None) -> list[str]:
    """Return the texts, or a file's lines. A blank line is an empty text, so that results keep their lines' numbers."""
    if bool(texts) == (file is not None):
        raise CoremillError("Give texts or --file, and not both.")
    if file is None:
        return list(texts)
    text = read_input(file, math.inf)
    if not text:
        raise CoremillError(
            f"{'Standard input' if file == '-' else file} is empty. Give a text on each line."
        )
    return text.removesuffix("\n").split("\n")

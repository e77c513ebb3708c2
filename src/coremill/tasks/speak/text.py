"""Prepare text as a speech model saw it in training."""

import re
import unicodedata
from functools import partial

from num2words import num2words

from coremill.errors import CoremillError, warn
from coremill.formats.manifest.recipes import SpeechPrompt

_NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
_SENTENCE_BREAK = re.compile(r"(?<=\w\w[.!?])\s+")
_DIALOGUE_DASH = re.compile(r"^(?:-\s+|[–—]\s*)")
_MOST_DIGITS = 15  # that a float holds


def _spelled(prompt: SpeechPrompt, number: re.Match[str]) -> str:
    if len(number[0]) > _MOST_DIGITS:
        return " ".join(
            num2words(int(sign), lang=prompt.language) if sign.isdigit() else prompt.decimal_word
            for sign in number[0]
        )
    return str(num2words(float(number[0].replace(",", ".")), lang=prompt.language))


def utterances(prompt: SpeechPrompt, text: str, split_sentences: bool) -> list[str]:
    """Each is spoken from an empty cache."""
    kept, *dropped = re.split(r"-{2,}", unicodedata.normalize("NFC", text), maxsplit=1)
    if dropped and dropped[0].strip():
        warn("The model takes two hyphens as the end of the text, so what follows them is not spoken.")
    pieces = [" ".join(kept.split())]
    if split_sentences:
        pieces = [_DIALOGUE_DASH.sub("", sentence) for sentence in _SENTENCE_BREAK.split(pieces[0])]
    if not any(pieces):
        raise CoremillError("The text is empty. Give something to say.")
    return [_NUMBER.sub(partial(_spelled, prompt), piece) for piece in pieces if piece]

"""Prepare Danish text as Plapre saw it in training: short sentences, with numbers spelled out."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial

from num2words import num2words

from coremill.errors import ContextFullError, CoremillError
from coremill.pipelines.plapre.recipe import SpeechPrompt

MAX_CHARACTERS = 1_000_000
_LONGEST_UTTERANCE = 200  # characters: about 15 s, where the model's 500 tokens hold 20
_MOST_DIGITS = 15  # that a float holds
_NUMBER = re.compile(
    r"""(?P<minus>(?<![^\s(])[-−](?=\d))
    | (?P<parts>\d\d?:\d\d(?::\d\d)?(?!\d) | (?:(?<=kl\.\ )|(?<=kl\.)|(?<=kl\ )|(?<=klokken\ ))\d\d?\.\d\d(?!\d))
    | (?P<grouped>[1-9]\d{0,2}(?:[.\u00a0\u202f]\d{3})+(?!\.?\d)(?:,\d+)?)
    | (?P<dotted>\d+(?:\.\d+){2,})
    | (?P<ordinal>[12]?\d|3[01])\.(?=\ (?-i:[a-zæøå]))
    | \d+(?:[.,]\d+)?""",
    re.VERBOSE | re.IGNORECASE,
)
_ORDINALS = """nulte første anden tredje fjerde femte sjette syvende ottende niende tiende ellevte tolvte trettende
    fjortende femtende sekstende syttende attende nittende tyvende enogtyvende toogtyvende treogtyvende fireogtyvende
    femogtyvende seksogtyvende syvogtyvende otteogtyvende niogtyvende tredivte enogtredivte""".split()  # noqa: SIM905
# After a full stop only before a capital, as "kr." and "kl." end no sentence; nor do titles.
_SENTENCE_BREAK = re.compile(
    r"\s*\n\s*\n\s*|(?<=[!?…])\s+|(?<=\w\w\.)(?<!\b[HhFfDd]r\.)(?<!\b[Ff]ru\.)(?<!\.eks\.)\s+(?![a-zæøå\d])"
)
_DIALOGUE_DASH = re.compile(r"^(?:-\s+|[–—,]\s*)")


def _spelled(prompt: SpeechPrompt, number: re.Match[str]) -> str:
    def in_words(text: str) -> str:
        if len(text) > _MOST_DIGITS or re.fullmatch(r"0\d+", text):
            return " ".join(in_words(sign) if sign.isdigit() else prompt.decimal_word for sign in text)
        return str(num2words(float(text.replace(",", ".")), lang=prompt.language))

    if number["minus"]:
        return "minus "
    if number["ordinal"]:
        return _ORDINALS[int(number["ordinal"])]
    if number["parts"] or number["dotted"]:  # a time, a date or a version
        return " ".join(map(in_words, re.split(r"[.:]", number[0])))
    return in_words(re.sub(r"[^\d,]", "", number[0]) if number["grouped"] else number[0])


def _short_pieces(sentence: str) -> Iterator[str]:
    """Cut a long sentence after a comma or the like, or else between words."""
    start = 0
    while len(sentence) - start > _LONGEST_UTTERANCE:
        window = sentence[start : start + _LONGEST_UTTERANCE]
        pause = max(window.rfind(mark) for mark in (", ", "; ", ": ", ". ")) + 1
        cut = pause if pause > _LONGEST_UTTERANCE // 4 else window.rfind(" ")
        cut = cut if cut > 0 else _LONGEST_UTTERANCE
        yield window[:cut].strip()
        start += cut
    yield sentence[start:].strip()


def _with_final_stop(text: str) -> str:
    """End a text as a sentence, after which the model stops far more reliably than after a comma."""
    text = text.removesuffix(",")
    return text if text.endswith((".", "?", "!", ":", "…")) else f"{text}."


def utterances(prompt: SpeechPrompt, text: str, split_sentences: bool) -> list[str]:
    """Return the texts to say. Each is spoken from an empty cache."""
    if len(text) > MAX_CHARACTERS:
        raise ContextFullError(f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    text = re.sub(r"[^\S\n\u00a0\u202f]+", " ", unicodedata.normalize("NFC", text))
    text = re.sub(r"\s{3,}", lambda space: "\n\n" if space[0].count("\n") > 1 else " ", text)
    pieces: list[str] = []
    for sentence in _SENTENCE_BREAK.split(text) if split_sentences else [text]:
        sentence = re.sub(r" ?-{2,} ?", ", ", sentence)  # the model never saw these, so they become a pause
        sentence = " ".join(_NUMBER.sub(partial(_spelled, prompt), sentence).split())
        pieces += _short_pieces(_DIALOGUE_DASH.sub("", sentence)) if split_sentences else [sentence]
    pieces = [_with_final_stop(piece) for piece in pieces if piece.strip(", ")]
    if not pieces:
        raise CoremillError("The text is empty. Give something to say.")
    return pieces

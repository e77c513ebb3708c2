"""Put audio in a prompt, and read the reply."""

import re
from collections.abc import Sequence

from coremill.formats.manifest.recipes import TranscriptPrompt
from coremill.runtime.tokenizer import Tokenizer

_STUCK_CHARACTER = re.compile(r"(.)\1{20,}", re.DOTALL)
_STUCK_PATTERN = re.compile(r"(.{1,20}?)\1{19,}", re.DOTALL)


def prompt_around(
    prompt: TranscriptPrompt, tokenizer: Tokenizer, context_text: str, language: str | None
) -> tuple[list[int], list[int]]:
    """The ids before the audio's placeholders, and those after them."""
    forced = f"{prompt.language_label}{language}{prompt.marker}" if language else ""
    before = tokenizer.encode_template(prompt.before_audio, context=context_text)
    return before, tokenizer.encode(prompt.after_audio + forced)


def read_reply(prompt: TranscriptPrompt, tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[str | None, str]:
    """The language, if the reply names one, and the transcript."""
    if (marker := tokenizer.find(prompt.marker)) in ids:  # decoding drops it where it is a special token
        place = ids.index(marker)
        heading, text = tokenizer.decode(ids[:place]), tokenizer.decode(ids[place + 1 :])
    else:
        heading, _, text = tokenizer.decode(ids).rpartition(prompt.marker)
    named = re.match(rf"\s*{re.escape(prompt.language_label)}(.+)", heading, re.IGNORECASE)
    language = named[1].strip() if named else prompt.no_language
    return None if language.lower() == prompt.no_language.lower() else language, without_loops(text).strip()


def without_loops(text: str) -> str:
    return _STUCK_PATTERN.sub(r"\1", _STUCK_CHARACTER.sub(r"\1", text))

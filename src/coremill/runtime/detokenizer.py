"""Decode token ids to text incrementally."""

import re
from collections.abc import Collection, Sequence

from coremill.runtime.marks import BYTE_TOKEN
from coremill.runtime.step import common_prefix
from coremill.runtime.tokenizer import Tokenizer

_WINDOW = 8  # earlier tokens that a decoder may need: for a character's bytes, or to keep a leading space


class Detokenizer:
    """A streaming decoder of the tokens that follow `before`. It hides special tokens that are not in `shown`.

    tokenizers' `DecodeStream` cannot give up its last bytes, and fails when a run of byte tokens turns invalid.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), shown: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_ids.difference(shown)
        visible = [id for id in before if self._is_visible(id)]
        start = max(0, len(visible) - _WINDOW)
        while start and self._is_byte(visible[start]):
            start -= 1
        self._window = visible[start:]
        self._sent = self._decoded()

    def _is_visible(self, id: int) -> bool:
        return id not in self._hidden and self._tokenizer.spelling(id) is not None

    def _is_byte(self, id: int) -> bool:
        return bool(re.fullmatch(BYTE_TOKEN, self._tokenizer.spelling(id) or ""))

    def _decoded(self) -> str:
        return self._tokenizer.decode(self._window, keep_special=True)

    def _unsent(self, text: str) -> str:
        return text[common_prefix(self._sent, text) :]

    def add(self, id: int) -> str:
        """Add a token, and return the new text that no later token can change."""
        if not self._is_visible(id):
            return ""
        self._window.append(id)
        if self._is_byte(id):  # a run of these is decoded as one, and one bad byte spoils it all
            return ""
        text = self._decoded()
        settled = text.removesuffix("\ufffd")
        if piece := self._unsent(settled):
            self._sent = settled
            if len(self._window) > 2 * _WINDOW:
                del self._window[:-_WINDOW]
                self._sent = self._decoded().removesuffix(text[len(settled) :])
        return piece

    def finish(self) -> str:
        """Return the text that was held back."""
        text = self._decoded()
        piece = self._unsent(text)
        self._sent = text
        return piece

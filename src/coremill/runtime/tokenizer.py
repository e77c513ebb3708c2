"""Convert between text and token ids, and apply the chat template."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from coremill.errors import ContextFullError, CoremillError, WrongTaskError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import filled
from coremill.formats.tensors import Array
from coremill.formats.tokenizer import NO_TOKENIZER_CURE, load_tokenizer
from coremill.runtime.chat_template import Message, render_chat
from coremill.runtime.marks import BYTE_TOKEN, SpecialTokens, unguarded

_TAG = r"<[^<>\s]+>"
_SLICE = 1 << 15  # characters. Tokenizing takes over a hundred bytes for each
_SEAM_TOKENS = 16  # the most that cutting a text in two is taken to add
# Byte-level tokenizers spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def _check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise CoremillError("The text is not valid Unicode. Save or type it as UTF-8.") from None
    return text


class Tokenizer:
    """A bundle's tokenizer and chat template. Immutable, so threads can share it."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._settings = manifest.text
        self._rows = manifest.vocabulary
        self._context = manifest.context
        if self._settings.tokenizer is None:
            raise WrongTaskError(
                f"{folder} has no tokenizer, as its checkpoint had no tokenizer.json. {NO_TOKENIZER_CURE}"
            )
        self._backend = load_tokenizer(folder / self._settings.tokenizer)
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {id: token.content for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)

    def with_template(self, source: str) -> "Tokenizer":
        """Return a tokenizer with another chat template, and this one's loaded vocabulary."""
        other = copy(self)
        other._settings = replace(self._settings, chat_template=source)
        return other

    @property
    def size(self) -> int:
        """The number of tokens, not counting those that were added past the model's own."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    def find_template_ids(self) -> tuple[int, ...]:
        """Return the added tokens that the chat template writes, but that the tokenizer does not call special."""
        written = " ".join([self._settings.chat_template or "", *self._settings.special_tokens.values()])
        for roles in (["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]):
            with suppress(CoremillError):  # a template may build its tokens from parts
                written += self.render_unguarded([{"role": role, "content": "a"} for role in roles], {})
        plain = sorted(item for item in self.added.items() if item[0] not in self.special_ids)
        return tuple(
            id for id, text in plain if text in written and len(text) > 1 and re.search(r"[^\w\s]", text)
        )

    @cached_property
    def _special(self) -> SpecialTokens:
        """The tokens that a user's text must not spell: special ones, end tokens, and the template's own."""
        stored = self._settings.template_ids
        template_ids = self.find_template_ids() if stored is None else stored
        ids = {*self.special_ids, *self._settings.end_ids, *template_ids}
        texts = {
            text: id for id, text in self.added.items() if id in ids and not re.fullmatch(BYTE_TOKEN, text)
        }
        return SpecialTokens(self._backend, texts)

    @cached_property
    def has_token(self) -> Array:
        """A boolean mask of the LM head's rows that have a token. Heads are often padded with unused rows."""
        return np.isin(np.arange(self._rows), list(self._backend.get_vocab().values()))

    @cached_property
    def fingerprint(self) -> int:
        """A hash of every token and its id, to tell within a process whether two models share a vocabulary."""
        return hash(frozenset(self._backend.get_vocab().items()))

    def find(self, token: str) -> int | None:
        """Return a token's id, or None if the vocabulary lacks it."""
        id: int | None = self._backend.token_to_id(token)
        return id

    def id_of(self, token: str) -> int:
        """Return the id of a token that the vocabulary must have."""
        if (id := self.find(token)) is None:
            raise CoremillError(f"The tokenizer has no token {token}. Check that it belongs to the model.")
        return id

    def encode(self, text: str) -> list[int]:
        """Tokenize text, adding no BOS or EOS. A special token's spelling becomes that token."""
        return list(self._backend.encode(_check_unicode(text), add_special_tokens=False).ids)

    def encode_start(self, text: str, count: int) -> list[int]:
        """Return the first `count` ids of `encode`, without tokenizing all of a long text."""
        size = _SLICE
        while len(ids := self.encode(text[:size])) < 2 * count + _SEAM_TOKENS and size < len(text):
            size *= 8
        return ids[:count]

    def encode_as_text(self, text: str) -> list[int]:
        """Tokenize text, adding no BOS or EOS. A special token's spelling stays plain text."""
        return self._special.encode(self.guard(_check_unicode(text)))

    def refuse_huge(self, text: str) -> None:
        """Refuse a long text that cannot fit the context, without the memory that tokenizing it all takes."""
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            count += len(self.encode(unguarded(text[start : start + _SLICE]))) - _SEAM_TOKENS
            if count > self._context:
                raise ContextFullError(
                    f"The prompt has {len(text):,} characters, and the first {start + _SLICE:,} already "
                    f"overfill this bundle's context of {self._context} tokens. Shorten it."
                )

    def encode_without_tags(self, text: str) -> list[int]:
        """Tokenize as `encode_as_text` does, also keeping as text a tag like `<audio>` that is not special."""
        starts = [tag.start() + 1 for tag in re.finditer(_TAG, text) if self.find(tag[0]) is not None]
        pieces = (text[start:stop] for start, stop in pairwise([0, *starts, len(text)]))
        return [id for piece in pieces for id in self.encode_as_text(piece)]

    def encode_template(self, template: str, **values: str) -> list[int]:
        """Fill in and tokenize a recipe's template. Its `<...>` are tokens, and `values` stay plain text."""
        self.refuse_huge("".join(values.values()))
        ids: list[int] = []
        for index, piece in enumerate(re.split(f"({_TAG})", template)):
            ids += [self.id_of(piece)] if index % 2 else self.encode_without_tags(filled(piece, **values))
        return ids

    def encode_raw(self, text: str) -> list[int]:
        """Tokenize a prompt that uses no chat template, with one BOS if the model has it."""
        return self._with_one_start(self.encode(text))

    @property
    def has_chat_template(self) -> bool:
        """Whether the model has a chat template."""
        return self._settings.chat_template is not None

    def guard(self, text: str) -> str:
        """Escape a user's text, so that `encode_rendered` finds no special token in it."""
        return str(self._special.guard(text))

    def render_unguarded(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Render the chat template on messages that are trusted, or already guarded."""
        if self._settings.chat_template is None:
            raise CoremillError(
                "This model has no chat template (chat_template.jinja), as is usual for a base model. "
                "Continue a text with `raw=True`, or convert an instruction-tuned model."
            )
        variables = {**self._settings.special_tokens, **variables}
        return render_chat(self._settings.chat_template, messages, variables)

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        reply_marks: Collection[str] = (),
    ) -> str:
        """Render the chat template for `encode_rendered`, with special tokens in its inputs escaped.

        The system and the assistant may spell the `reply_marks`, which open no turn.
        """
        guarded = [
            self._special.guard(message, reply_marks if message["role"] in ("system", "assistant") else ())
            | {"role": message["role"]}
            for message in messages
        ]
        return self.render_unguarded(guarded, self._special.guard(variables or {}))

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenize the result of `render`, with one BOS if the model has it."""
        self.refuse_huge(text)
        return self._with_one_start(self._special.encode(_check_unicode(text)))

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Render and tokenize a conversation."""
        return self.encode_rendered(self.render(messages))

    def _with_one_start(self, ids: list[int]) -> list[int]:
        start = self._settings.start_id
        return ids if start is None or ids[:1] == [start] else [start, *ids]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Return the text of token ids."""
        return str(self._backend.decode(list(ids), skip_special_tokens=not keep_special))

    def spelling(self, id: int) -> str | None:
        """Return a token as the vocabulary spells it, or None for an id with no token."""
        text: str | None = self._backend.id_to_token(id)
        return text

    def text_of(self, id: int) -> str:
        """Return one token's text. It is decoded twice over, as some tokenizers drop a leading space."""
        once, twice = (self.decode([id] * count, keep_special=True) for count in (1, 2))
        return twice[len(once) :] or once

    def bytes_of(self, id: int) -> bytes:
        """Return one token's bytes, exact even if it holds only part of a character."""
        text, spelling = self.text_of(id), self.spelling(id) or ""
        if "\ufffd" in text and re.fullmatch(BYTE_TOKEN, spelling):
            return bytes.fromhex(spelling[3:5])
        if "\ufffd" in text and set(spelling) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()

    def to_json(self) -> str:
        """Return the tokenizer in the form of tokenizer.json."""
        return str(self._backend.to_str())

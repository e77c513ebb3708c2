"""Keep a user's text from being tokenized as the special tokens that structure a conversation."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import tokenizers

# A Unicode noncharacter. Followed by "0" it breaks up a special token's spelling, and by "1" it is itself.
_ESCAPE = "\U0010fffe"
_BREAK, _ITSELF = _ESCAPE + "0", _ESCAPE + "1"
BYTE_TOKEN = r"<0x[0-9A-Fa-f]{2}>"


class Verbatim(str):
    """Text in a message that is already guarded."""


def unguarded(text: str) -> str:
    """Remove the escapes that `SpecialTokens.guard` added."""
    return text.replace(_BREAK, "").replace(_ITSELF, _ESCAPE)


class SpecialTokens:
    """A set of added tokens that are tokens where a template wrote them, and plain text elsewhere."""

    def __init__(self, backend: tokenizers.Tokenizer, ids: Mapping[str, int]) -> None:
        self._backend = backend
        self._texts = set(ids)
        self._ids = set(ids.values())
        choices = "|".join(map(re.escape, sorted(ids, key=lambda text: (-len(text), text)))) or "(?!)"
        self._genuine = re.compile(f"({choices})(?!{_BREAK})")
        self._starts = re.compile(f"(?=({choices})).", re.DOTALL)
        self._secret = _ESCAPE + secrets.token_hex(8)

    def guard(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Return `value` with the special tokens in its strings escaped, except those `allowed`."""
        if isinstance(value, Mapping):
            return {self.guard(key, allowed): self.guard(item, allowed) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item, allowed) for item in value]
        if not isinstance(value, str) or isinstance(value, Verbatim):
            return value
        text = value.replace(_ESCAPE, _ITSELF)
        return self._starts.sub(lambda match: match[0] + _BREAK * (match[1] not in allowed), text)

    def encode(self, guarded: str) -> list[int]:
        """Tokenize guarded text. Only unescaped special tokens get their own ids."""
        pieces = self._genuine.split(guarded)  # text, special token, text, and so on
        ids: list[int] = self._backend.encode(unguarded(guarded), add_special_tokens=False).ids
        if sum(id in self._ids for id in ids) <= len(pieces) // 2:
            return ids
        text = "".join(self._secret + p if index % 2 else unguarded(p) for index, p in enumerate(pieces))
        return list(self._renamed.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _renamed(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer whose special tokens have secret spellings, which no text can produce."""

        def renamed(text: str) -> str:
            return self._secret + text if text in self._texts else text

        described = json.loads(self._backend.to_str())
        described["post_processor"], model = None, described["model"]
        for token in described["added_tokens"]:
            if token["content"] in self._texts:
                token |= {"content": renamed(token["content"]), "normalized": False, "single_word": False}
        if isinstance(model["vocab"], dict):
            model["vocab"] = {renamed(text): id for text, id in model["vocab"].items()}
        else:
            model["vocab"] = [[renamed(text), score] for text, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [m for m in model["merges"] if self._texts.isdisjoint([*m, "".join(m)])]
        if model.get("unk_token"):
            model["unk_token"] = renamed(model["unk_token"])
        return tokenizers.Tokenizer.from_str(json.dumps(described))

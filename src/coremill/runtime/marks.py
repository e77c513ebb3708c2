"""Keep a user's text from spelling the tokens that give a conversation its structure."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import tokenizers

# A noncharacter. With "0" it breaks up a look-alike while a template is rendered, and with "1" it is itself.
_ESCAPE = "\U0010fffe"
_BREAK, _ITSELF = _ESCAPE + "0", _ESCAPE + "1"
BYTE_TOKEN = r"<0x[0-9A-Fa-f]{2}>"


class Verbatim(str):
    """Text in a message that is already guarded."""


def unguarded(text: str) -> str:
    return text.replace(_BREAK, "").replace(_ITSELF, _ESCAPE)


class SpecialTokens:
    """Some of `backend`'s added tokens. They are tokens where a template wrote them, and text elsewhere."""

    def __init__(self, backend: tokenizers.Tokenizer, ids: Mapping[str, int]) -> None:
        self._backend, self._texts, self._ids = backend, set(ids), set(ids.values())
        choices = "|".join(map(re.escape, sorted(ids, key=lambda text: (-len(text), text)))) or "(?!)"
        self._genuine = re.compile(f"({choices})(?!{_BREAK})")
        self._starts = re.compile(f"(?=({choices})).", re.DOTALL)
        self._secret = _ESCAPE + secrets.token_hex(8)

    def guard(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """`value`, with each look-alike in its strings broken up, but for those `allowed`."""
        if isinstance(value, Mapping):
            return {self.guard(key, allowed): self.guard(item, allowed) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item, allowed) for item in value]
        if not isinstance(value, str) or isinstance(value, Verbatim):
            return value
        text = value.replace(_ESCAPE, _ITSELF)
        return self._starts.sub(lambda match: match[0] + _BREAK * (match[1] not in allowed), text)

    def encode(self, guarded: str) -> list[int]:
        pieces = self._genuine.split(guarded)  # text, mark, text, and so on
        ids: list[int] = self._backend.encode(unguarded(guarded), add_special_tokens=False).ids
        if sum(id in self._ids for id in ids) <= len(pieces) // 2:
            return ids
        text = "".join(self._secret + p if index % 2 else unguarded(p) for index, p in enumerate(pieces))
        return list(self._renamed.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _renamed(self) -> tokenizers.Tokenizer:
        """A copy whose marks have spellings that nobody can type, and that no normalising or merging yields."""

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

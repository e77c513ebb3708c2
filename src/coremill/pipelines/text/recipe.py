"""Derive a manifest's `text` section from the chat template at conversion, so that no host has to."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.runtime.tokenizer import Tokenizer

# For each format, the strings that identify it in a chat template. The first format that matches is taken.
_CALL_SIGNS = {
    "gemma": ("<|tool_call>",),
    "tagged": ("<parameter=", "<tool_call><function="),
    "hermes": ("<tool_call>",),
    "pythonic": ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: "),
    "mistral": ("[TOOL_CALLS]",),
    "llama": ('"parameters": ',),
}
_THINKING_SIGNS = {
    "think": ("<think>", "</think>"),
    "gemma": ("<|channel>", "<channel|>"),
    "mistral": ("[THINK]", "[/THINK]"),
}
_REPLY = "The reply ends here"
_CONVERSATION = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": "Thanks"},
]


def reply_formats(template: str) -> dict[str, str | None]:
    """Return the manifest's `call_format` and `thinking_format` for a chat template."""

    def find(formats: dict[str, Any]) -> str | None:
        found = (name for name, signs in formats.items() if any(sign in template for sign in signs))
        return next(found, None)

    return {"call_format": find(_CALL_SIGNS), "thinking_format": find(_THINKING_SIGNS)}


def _turn_end(tokenizer: Tokenizer, vocabulary: int) -> list[int]:
    """Return the added token that closes the assistant's turn, if any. Some models list it in no config."""
    try:
        following = tokenizer.render_unguarded(_CONVERSATION, {}).partition(_REPLY)[2].lstrip()
    except CoremillError:  # some templates take only the messages of their own task
        return []
    found = [id for id, text in tokenizer.added.items() if following.startswith(text) and id < vocabulary]
    return sorted(found, key=lambda id: -len(tokenizer.added[id]))[:1]


def describe(folder: Path, manifest: Manifest) -> Manifest:
    """Return the manifest with its reply formats, the token that ends a turn, and the template's own tokens."""
    text = replace(manifest.text, **reply_formats(manifest.text.chat_template or ""))
    if text.tokenizer is not None:
        tokenizer = Tokenizer(folder, manifest)
        end_ids = tuple(sorted({*text.end_ids, *_turn_end(tokenizer, manifest.vocabulary)}))
        text = replace(text, end_ids=end_ids, template_ids=tokenizer.find_template_ids())
    return replace(manifest, text=text)


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Add the reply formats to a manifest of format 1 or 2."""
    text = values.get("text", {})
    return values | {"text": text | reply_formats(text.get("chat_template") or "")}

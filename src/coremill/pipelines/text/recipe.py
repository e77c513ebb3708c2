"""Derive a manifest's `text` section from the chat template at conversion, so that no host has to."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from coremill.errors import CoremillError, warn
from coremill.formats.manifest import Manifest, TextSettings
from coremill.formats.templates.normal_form import normalised
from coremill.runtime.prompt_test import conversation_faults, record_prompts
from coremill.runtime.tokenizer import Tokenizer

# For each format, the strings that identify it in a chat template. The first format that matches is taken.
_CALL_SIGNS = {
    "gemma": ("<|tool_call>",),
    "granite": ("<|tool_call|>",),
    "minicpm": ("<param name=",),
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


def _for_other_hosts(text: TextSettings, tokenizer: Tokenizer) -> TextSettings:
    """Add the self-test's prompts, whose ids come from the original template, and normalise that template."""
    test = record_prompts(tokenizer)
    template = text.chat_template and normalised(text.chat_template)
    if template and not any(conversation_faults(tokenizer.with_template(template), test)):
        return replace(text, chat_template=template, prompt_test=test)
    if test.conversations:
        warn(
            "The chat template cannot be normalised, so it is stored as it is, and Swift may render it "
            "differently. Run the self-test in your app."
        )
    return replace(text, prompt_test=test)


def describe(folder: Path, manifest: Manifest) -> Manifest:
    """Return the manifest with its reply formats, end tokens, template tokens, normalised template and prompt test."""
    text = replace(manifest.text, **reply_formats(manifest.text.chat_template or ""))
    if text.tokenizer is not None:
        tokenizer = Tokenizer(folder, manifest)
        end_ids = tuple(sorted({*text.end_ids, *_turn_end(tokenizer, manifest.vocabulary)}))
        text = replace(text, end_ids=end_ids, template_ids=tokenizer.find_template_ids())
        if (
            manifest.source.model
        ):  # another tool's bundle is described each time it is loaded, and stores nothing
            text = _for_other_hosts(text, tokenizer)
    return replace(manifest, text=text)


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Add the reply formats to a manifest of format 1 or 2."""
    text = values.get("text", {})
    return values | {"text": text | reply_formats(text.get("chat_template") or "")}

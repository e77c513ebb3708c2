"""Find the token with which a chat template closes the assistant's turn. Some models list it in no config."""

from pathlib import Path

from msgspec.structs import replace

from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.tokenizer import load_tokenizer
from coremill.runtime.chat_template import render_chat

_REPLY = "The reply ends here"
_CONVERSATION = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": "Thanks"},
]


def with_turn_end(folder: Path, manifest: Manifest) -> Manifest:
    """With that token among the end ids, if it is a mark and not an ordinary word."""
    text = manifest.text
    if text.tokenizer is None or text.chat_template is None:
        return manifest
    try:
        rendered = render_chat(text.chat_template, _CONVERSATION, text.special_tokens)
    except CoremillError:  # some templates take only the messages of their own task
        return manifest
    following = rendered.partition(_REPLY)[2].lstrip()
    marks = load_tokenizer(folder / text.tokenizer).get_added_tokens_decoder()
    found = [
        id for id, mark in marks.items() if following.startswith(mark.content) and id < manifest.vocabulary
    ]
    if not found:
        return manifest
    longest = max(found, key=lambda id: len(marks[id].content))
    return replace(manifest, text=replace(text, end_ids=tuple(sorted({*text.end_ids, longest}))))

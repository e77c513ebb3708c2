"""A bundle that holds a tokenizer and no model, which is all that `coremill-swift tokenize` reads."""

import json

MANIFEST = {
    "format_version": 3,
    "pipeline": "text",
    "layout": "native",
    "context": 1,
    "vocabulary": 0,
    "text": {"tokenizer": "tokenizer.json", "template_ids": []},
    "plans": {},
    "tables": {},
    "packages": [],
}


def save_tokenizer_bundle(folder, described):
    """`described` is a `tokenizer.json`, as text or bytes."""
    folder.mkdir(exist_ok=True)
    (folder / "coremill.json").write_text(json.dumps(MANIFEST))
    (folder / "tokenizer.json").write_bytes(described.encode() if isinstance(described, str) else described)
    return folder

"""Say which parts of a tokenizer the Swift package cannot run."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

# The types that Swift has at each stage. `tests/swift/test_tokenizer.py` holds this against the package.
COMPONENTS = {
    "normalizer": (
        *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD"),
        *("Precompiled", "Prepend", "Replace", "Strip", "StripAccents"),
    ),
    "pre-tokenizer": (
        *("BertPreTokenizer", "ByteLevel", "Digits", "Metaspace"),
        *("Punctuation", "Split", "Whitespace", "WhitespaceSplit"),
    ),
    "model": ("BPE", "Unigram", "WordLevel", "WordPiece"),
    "decoder": ("ByteFallback", "ByteLevel", "Fuse", "Metaspace", "Replace", "Strip", "WordPiece"),
}

# The syntax of regular expressions that Swift's `PatternParser` reads.
_LONGEST_PATTERN = 600
_MOST_GROUPS = 32
_CATEGORY = "L[ultmo]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?|C[cfson]?"
_NAMED = rf"\\[sSdD]|\\[pP]\{{(?:{_CATEGORY})\}}"
_ESCAPED = r"\\u[0-9a-fA-F]{4}|\\[nrtfv]|\\(?![0-9A-Za-z])[\x00-\x7f]"
_MEMBER = rf"(?:{_ESCAPED}|[^\[\]\\])"
_CLASS = rf"\[\^?+(?:(?!&&)(?:(?:{_NAMED})(?!-[^\]])|{_MEMBER}(?:-{_MEMBER})?+))++\]"
_ATOM = rf"{_CLASS}|{_NAMED}|{_ESCAPED}|[^\[\]\\(){{}}|?*+^$]"
_REPEAT = r"[?*+]\+?|\{[0-9]{1,4}(?:,[0-9]{0,4})?\}"
_TERM = re.compile(
    rf"(?:{_ATOM})(?:{_REPEAT})?|[|^$]"
    r"|(?P<open>\(\?[:=!]|\(\?i:(?=(?:(?!s[st]|f[fil])[a-z'|\[\]])*\))|\()|(?P<close>\)\??)"
)


def _reads_pattern(pattern: str) -> bool:
    """Return whether Swift reads a regular expression that `tokenizers` accepts."""
    open_groups: list[str] = []
    groups = 0
    position = 0
    while term := _TERM.match(pattern, position):
        position = term.end()
        if term["open"]:
            open_groups.append(term["open"])
            groups += 1
        elif term["close"]:
            looks_ahead = bool(open_groups) and open_groups.pop() in ("(?=", "(?!")
            if looks_ahead and term["close"] != ")":
                return False
    return position == len(pattern) <= _LONGEST_PATTERN and groups <= _MOST_GROUPS


def _lacking(stage: str, step: dict[str, Any]) -> Iterator[str]:
    if step["type"] == "Sequence":
        for inner in step[f"{stage.replace('-', '')}s"]:
            yield from _lacking(stage, inner)
    elif step["type"] not in COMPONENTS[stage]:
        yield f"{stage} {step['type']}"
    elif (pattern := step.get("pattern", {}).get("Regex")) and not _reads_pattern(pattern):
        yield f"pattern {pattern}"


def lacking_in_swift(tokenizer: Tokenizer) -> list[str]:
    """Name each component of a tokenizer that Swift lacks, such as "decoder CTC"."""
    model = tokenizer.model
    names = list(_lacking("model", {"type": type(model).__name__}))
    if getattr(model, "dropout", None):
        names.append("model BPE with dropout")
    for stage in ("normalizer", "pre-tokenizer", "decoder"):
        if (component := getattr(tokenizer, stage.replace("-", "_"))) is not None:
            names += _lacking(
                stage, json.loads(component.__getstate__())
            )  # `to_str` writes the vocabulary too
    return list(dict.fromkeys(names))


def swift_note(tokenizer: Tokenizer) -> str | None:
    """Return a sentence on what keeps the Swift package from loading a tokenizer, or None if nothing does."""
    if not (names := lacking_in_swift(tokenizer)):
        return None
    return (
        f"The Swift package lacks this tokenizer's {', and its '.join(names)}. Python runs the bundle, "
        "but an app must give a TextTokenizer of its own."
    )

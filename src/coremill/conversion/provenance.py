"""Carry a checkpoint's licence and model card into a bundle, and nothing that is private."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from coremill.errors import warn

CARD_NAME = "MODEL_CARD.md"
_LICENCE_WORDS = (
    r"[\d.v]+|a?l?gpl[v\d]*|mit|apache|bsd|mpl|cc0?|by|nc|nd|sa|(?:open)?rail|clause|models?|code|weights|data|"
    "community|research|agreement|third|party|llama\\d?|gemma|qwen|en|zh|txt|md|rst"
)
# Such as LICENSE, NOTICE.txt and LICENSE-APACHE-2.0, but not license_key.txt.
LEGAL_FILE = re.compile(rf"(?:LICEN[CS]E|NOTICE|USE_POLICY)(?:[-_. ](?:{_LICENCE_WORDS}))*", re.IGNORECASE)
LOCAL_PATH = re.compile(
    r"""(?:^|(?<=[\s"'`(=:,\[]))(?:file://|~[/\\]|[A-Za-z]:[/\\]|\\\\\w|/[\w.][^\s/"']*/)[^\n"'`]*""",
    re.MULTILINE,
)
_PATH_KEY = re.compile(r"(path|file|dir|folder)$")


def read_card(path: Path) -> str:
    """Return a model card's text, or nothing if there is none. A card never stops a conversion."""
    data = path.read_bytes() if path.is_file() else b""
    return data.decode(json.detect_encoding(data), "replace")


def _licence_keys(card: str) -> dict[str, Any]:
    front = card.partition("\n---")[0]
    values = yaml.load(front, yaml.BaseLoader) if front.startswith("---") else None
    if not isinstance(values, dict):
        return {}
    return {key: value for key, value in values.items() if str(key).startswith("license")}


def declared_license(folder: Path) -> str | None:
    """Return the licence's id, or several, from the front matter of the model card."""
    try:
        stated = _licence_keys(read_card(folder / "README.md")).get("license")
    except (yaml.YAMLError, RecursionError):
        warn(f"The front matter of {folder / 'README.md'} is not valid YAML, so the bundle names no licence.")
        return None
    listed = stated if isinstance(stated, list) else [stated]
    names = ", ".join(name for name in listed if isinstance(name, str))
    return LOCAL_PATH.sub("", names) or None


def licence_terms(card: str) -> dict[str, str]:
    """Return a card's `license_name` and `license_link`, which say what the licence `other` is."""
    try:
        keys = without_local_paths(_licence_keys(card))
    except (yaml.YAMLError, RecursionError):
        return {}
    return {key: keys[key] for key in ("license_name", "license_link") if isinstance(keys.get(key), str)}


def copy_legal_files(source: Path, folder: Path, prefix: str = "") -> None:
    """Copy the licence files, and the model card, which is often the only statement of the licence.

    A card that names a local path is someone's notes, so only its licence is kept.
    """
    for path in sorted(source.iterdir()):
        if path.is_file() and LEGAL_FILE.fullmatch(path.name):
            shutil.copyfile(path, folder / f"{prefix}{path.name}")
    if not (source / "README.md").is_file():
        return
    card = read_card(source / "README.md")
    if not LOCAL_PATH.search(card):
        shutil.copyfile(source / "README.md", folder / f"{prefix}{CARD_NAME}")
    else:
        (folder / f"{prefix}{CARD_NAME}").write_text(licence_only(card), "utf-8")


def licence_only(card: str) -> str:
    """Return a model card that has only the licence of `card`."""
    try:
        keys = without_local_paths(_licence_keys(card))
    except (yaml.YAMLError, RecursionError):
        keys = {}
    front = f"---\n{yaml.safe_dump(keys)}---\n" if keys else ""
    return f"{front}The source's model card names local paths, so it was left out.\n"


def without_local_paths(value: Any) -> Any:
    """Return a config without the entries in which libraries note where they loaded it from."""

    def is_path(key: str, item: Any) -> bool:
        if not isinstance(item, str) or key == "content" or key.endswith("_token"):
            return False
        is_relative = key.endswith("name_or_path") or (_PATH_KEY.search(key) and re.search(r"[/\\]", item))
        return bool(is_relative or LOCAL_PATH.fullmatch(item))

    if isinstance(value, list):
        return [without_local_paths(item) for item in value if not is_path("", item)]
    if isinstance(value, dict):
        return {key: without_local_paths(item) for key, item in value.items() if not is_path(key, item)}
    return value

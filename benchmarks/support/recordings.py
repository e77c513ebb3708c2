"""Real recordings, which the project does not hold. docs/reference/performance.md lists them, and the folder's form."""

import os
import re
import unicodedata
from pathlib import Path

from coremill.checks.metrics import word_errors

FOLDER = "COREMILL_SPEECH_CLIPS"


def _readme() -> str:
    return (Path(os.environ[FOLDER]) / "README.md").read_text("utf-8") if FOLDER in os.environ else ""


def transcripts() -> dict[Path, str]:
    """Empty if there is no such folder."""
    table = _readme().partition("## Published transcripts")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \|", table, re.MULTILINE)
    return {Path(os.environ[FOLDER]) / name: text for name, text in rows}


def word_starts() -> dict[Path, list[float]]:
    lines = re.findall(r"^Word starts for `(.+?)`.*: (.+)", _readme(), re.MULTILINE)
    return {
        Path(os.environ[FOLDER]) / name: list(map(float, re.findall(r"\d+\.\d+", text)))
        for name, text in lines
    }


def words_of(text: str) -> list[str]:
    """In lower case, with no punctuation. In Japanese each character counts as a word."""
    plain = unicodedata.normalize("NFKC", text).lower().replace("mr.", "mister")
    return re.findall(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+", plain)


def word_error(texts: list[str], published: list[str]) -> float:
    """In percent of the published words."""
    said = list(map(words_of, published))
    return 100 * sum(map(word_errors, map(words_of, texts), said)) / sum(map(len, said))

"""A fine-tune's own tokenizer, chat template and end tokens, in the place of its base model's."""

import shutil
import tempfile
import weakref
from pathlib import Path

from coremill.formats.tokenizer import TOKENIZER_NAME, chat_template

_VOCABULARY = (TOKENIZER_NAME, "vocab.json", "merges.txt")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
TEXT_FILES = (*_VOCABULARY, *_SETTINGS, *_TEMPLATES, "generation_config.json")


class TextFiles:
    """`folder` has the checkpoint's small files, or the adapter's where it has them. It lasts as long as this."""

    def __init__(self, base: Path, adapter: Path | None) -> None:
        self.folder = base
        if adapter is None or not (own := [name for name in TEXT_FILES if (adapter / name).is_file()]):
            return
        self.folder = Path(tempfile.mkdtemp(prefix="coremill-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        replaced = {*own, *_TEMPLATES, *(_VOCABULARY if set(own) & set(_VOCABULARY) else ())}
        if "tokenizer_config.json" in own:
            replaced |= set(_SETTINGS)
        kept = [path for path in base.iterdir() if path.is_file() and path.name not in replaced]
        for path in (*kept, *(adapter / name for name in own if name not in _TEMPLATES)):
            (self.folder / path.name).symlink_to(path)
        if (template := chat_template(adapter) or chat_template(base)) is not None:
            (self.folder / _TEMPLATES[0]).write_text(template, "utf-8")

"""Open the models that `chat.py`'s flags name."""

from dataclasses import replace
from pathlib import Path

import msgspec

from coremill.errors import CoremillError
from coremill.formats.anemll.folder import open_anemll
from coremill.formats.anemll.meta import META_NAME, Meta, chunks_named, read_meta
from coremill.formats.manifest import Manifest
from coremill.formats.tokenizer import TOKENIZER_NAME, describe_text
from coremill.utils.files import stem_of
from coremill.utils.hub import Location


def _described(meta: Path | None, folder: Path, embed: str | None, ffn: str | None, head: str | None) -> Meta:
    def within(name: str) -> str:
        path = Path(name)
        return stem_of(
            str(path.relative_to(folder)) if path.is_absolute() and path.is_relative_to(folder) else name
        )

    if meta is None and embed and ffn and head:
        described = Meta((), (), ())
    elif meta is None and not (folder / META_NAME).exists():
        raise CoremillError(
            f"{folder} has no {META_NAME}. Give --meta, or all of --embed, --ffn and --lmhead."
        )
    else:
        described = read_meta(meta or folder / META_NAME)
    return replace(
        described,
        embeddings=(within(embed),) if embed else described.embeddings,
        chunks=chunks_named(within(ffn)) if ffn else described.chunks,
        head=(within(head),) if head else described.head,
    )


def open_models(
    meta: Path | None,
    folder: Path | None,
    embed: str | None,
    ffn: str | None,
    head: str | None,
    tokenizer: Path | None,
) -> tuple[Path, Manifest]:
    folder = (folder or (meta.parent if meta else Path())).absolute()
    folder, manifest = open_anemll(Location(folder), _described(meta, folder, embed, ffn, head))
    if tokenizer is None:
        return folder, manifest
    if not (file := tokenizer.absolute() / TOKENIZER_NAME).is_file():
        raise CoremillError(
            f"{tokenizer} has no {TOKENIZER_NAME}. Give the model's own folder as --tokenizer."
        )
    text = msgspec.structs.replace(describe_text(tokenizer, manifest.vocabulary), tokenizer=str(file))
    return folder, msgspec.structs.replace(manifest, text=text)


def check_sizes(manifest: Manifest, context: int | None, batch: int | None, pieces: int | None) -> None:
    """`chat.py` has to be told these. Here they come from the packages, so a flag can only disagree."""
    prefill, head = manifest.plans.get("prefill"), manifest.function(manifest.plans["decode"].calls[-1])
    for flag, given, declared in (
        ("--context-length", context, manifest.context),
        ("--batch-size", batch, prefill.tokens if prefill else batch),
        ("--split-lm-head", pieces, len(head.outputs)),
    ):
        if given not in (None, declared):
            raise CoremillError(f"{flag} is {given}, but the packages are made for {declared}. Leave it out.")

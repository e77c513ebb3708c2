"""Do the steps of ANEMLL's conversion script, and open models by the flags of its chat script."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from coremill.builder.layouts.chunks import even_ranges, layer_sizes
from coremill.builder.options import ConvertOptions
from coremill.builder.reading import locate_checkpoint
from coremill.conversion.job import Job
from coremill.engines.compiling import compile_packages
from coremill.errors import CoremillError, without_warnings
from coremill.formats.anemll.folder import open_anemll
from coremill.formats.anemll.meta import META_NAME, Meta, chunks_named, read_meta, rotating_named
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.origins import remember_source
from coremill.formats.manifest.storage import MANIFEST_NAME
from coremill.formats.tokenizer import TOKENIZER_NAME, describe_text
from coremill.utils.atomic import move_into, remove, scratch_in
from coremill.utils.files import stem_of
from coremill.utils.hub import Location

COMPILE, DESCRIBE, CHAT = 6, 7, 8
_EMBEDDINGS, _HEAD, _CHUNKS = {1}, {2}, {3, 4, 5}  # a chunk's two functions are written together
_MARGIN = 1.1  # on a chunk's size


def _described(
    meta: Path | None,
    folder: Path,
    embed: str | None,
    ffn: str | None,
    head: str | None,
    rotating: str | None,
) -> Meta:
    def within(name: str) -> str:
        path = Path(name)
        is_inside = path.is_absolute() and path.is_relative_to(folder)
        return stem_of(str(path.relative_to(folder)) if is_inside else name)

    if meta is None and embed and ffn and head:
        described = Meta((), (), ())
    elif meta is None and not (folder / META_NAME).exists():
        raise CoremillError(
            f"{folder} has no {META_NAME}. Give --meta, or all of --embed, --ffn and --lmhead."
        )
    else:
        described = read_meta(meta or folder / META_NAME)
    if not described.head and described.chunks and (embed or ffn or head or rotating is not None):
        raise CoremillError(
            f"{folder} holds a monolithic model, which has no parts to name. Give only --meta."
        )
    chunks = chunks_named(within(ffn)) if ffn else described.chunks
    if rotating is not None or (ffn and described.rotating):
        described = replace(described, rotating=rotating_named(chunks, rotating and within(rotating)))
    return replace(
        described,
        embeddings=(within(embed),) if embed else described.embeddings,
        chunks=chunks,
        head=(within(head),) if head else described.head,
    )


def open_models(
    meta: Path | None,
    folder: Path | None,
    embed: str | None,
    ffn: str | None,
    head: str | None,
    rotating: str | None,
    tokenizer: Path | None,
) -> tuple[Path, Manifest]:
    """Open the models that `chat.py`'s flags name, and return their folder and a manifest for them.

    `rotating` names a file with the rotating functions. If it is empty, they have the usual names.
    """
    folder = (folder or (meta.parent if meta else Path())).absolute()
    folder, manifest = open_anemll(Location(folder), _described(meta, folder, embed, ffn, head, rotating))
    if tokenizer is None:
        return folder, manifest
    if not (file := tokenizer.absolute() / TOKENIZER_NAME).is_file():
        raise CoremillError(
            f"{tokenizer} has no {TOKENIZER_NAME}. Give the model's own folder as --tokenizer."
        )
    text = msgspec.structs.replace(describe_text(tokenizer, manifest.vocabulary), tokenizer=str(file))
    return folder, msgspec.structs.replace(manifest, text=text)


def check_sizes(
    manifest: Manifest, context: int | None, batch: int | None, pieces: int | None, window: int | None
) -> None:
    """Refuse a size flag that disagrees with the packages. `chat.py` needs these flags, and coremill does not."""
    prefill, head = manifest.plans.get("prefill"), manifest.function(manifest.plans["decode"].calls[-1])
    count = math.prod(head.outputs[0].shape) if manifest.is_greedy_only else len(head.outputs)
    for flag, given, declared in (
        ("--context-length", context, manifest.context),
        ("--batch-size", batch, prefill.tokens if prefill else batch),
        ("--split-lm-head", pieces, count),
        ("--sliding-window", window, min(manifest.rings.values(), default=window)),
    ):
        if given not in (None, declared):
            raise CoremillError(f"{flag} is {given}, but the packages are made for {declared}. Leave it out.")


def _check_output(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise CoremillError(f"{output} is a file. Give a folder as --output.")
    own = (output / META_NAME).exists() and not any(output.glob("model*.safetensors"))
    for name in () if own else ("config.json", "tokenizer.json", MANIFEST_NAME):
        if (output / name).exists():
            raise CoremillError(
                f"{output} holds {name} of something other than an ANEMLL bundle, which would be lost. "
                "Choose another --output."
            )


def _fewest_chunks(job: Job, megabytes: int) -> int:
    """Return the fewest even chunks that each fit a size, with the script's margin."""
    sizes = [size * _MARGIN / 1e6 for size in layer_sizes(job.outline().bundle)]
    for count in range(1, len(sizes) + 1):
        if all(sum(sizes[run.start : run.stop]) <= megabytes for run in even_ranges(len(sizes), count)):
            return count
    raise CoremillError(
        f"One layer takes {max(sizes):.1f} MB, so no chunk fits {megabytes}. Raise --max-chunk-mb."
    )


def run_steps(
    model: str,
    output: Path,
    steps: Collection[int],
    options: Mapping[str, Any],
    chunk_megabytes: int,
    only_chunk: int | None,
) -> list[str]:
    """Run some of steps 1 to 7 with `convert`'s `options`. Returns the names of the models and meta.yaml written.

    If the options have no `chunks`, each has up to `chunk_megabytes`. `only_chunk` counts from 1.
    """
    given = ConvertOptions(layout="anemll", **options)
    _check_output(output)
    source = locate_checkpoint(model, None)
    if given.chunks is None:
        with without_warnings():
            count = _fewest_chunks(Job(*source, given), chunk_megabytes)
        given = ConvertOptions(chunks=count).over(given)
    job = Job(*source, given)
    names = [package.path for package in job.outline().manifest.packages]
    numbers = range(1, len(names) - 1)
    if only_chunk not in (None, *numbers):
        raise CoremillError(f"--chunk-no is {only_chunk}, but there are {len(numbers)} chunks.")
    makers = [_EMBEDDINGS, *(_CHUNKS if only_chunk in (None, number) else set() for number in numbers), _HEAD]
    kept = [name for name, maker in zip(names, makers, strict=True) if maker.isdisjoint(steps)]
    missing = [name for name in kept if not (output / name).exists()]
    if max(steps) >= COMPILE and missing:
        raise CoremillError(
            f"{output} has no {missing[0]} from an earlier step. Run from step 1, with the same options."
        )
    fresh = [name for name in names if name not in kept]
    with scratch_in(output) as folder:
        remember_source(output, job.write(folder, only=fresh).manifest)
        if COMPILE in steps:
            compile_packages([(output if name in kept else folder) / name for name in names], folder)
        if kept:  # the manifest would vouch for packages that this run did not see; meta.yaml serves alone
            (folder / MANIFEST_NAME).unlink()
        made = [path for path in sorted(folder.iterdir()) if path.is_dir() or DESCRIBE in steps]
        written = [path.name for path in made if path.is_dir() or path.name == META_NAME]
        if fresh or DESCRIBE in steps:
            (output / MANIFEST_NAME).unlink(missing_ok=True)
        for name in fresh:  # hosts would prefer a compiled copy of the old one
            remove((output / name).with_suffix(".mlmodelc"))
        # The descriptions go last.
        move_into(output, sorted(made, key=lambda path: path.name in (META_NAME, MANIFEST_NAME)))
    return written

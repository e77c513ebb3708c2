"""The numbered steps of `convert_model.sh`, which add to a folder and may be run apart."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from coremill.builder.options import ConvertOptions
from coremill.builder.reading import locate_checkpoint
from coremill.conversion.job import Job
from coremill.engines.compiling import compile_packages
from coremill.errors import CoremillError
from coremill.formats.anemll.meta import META_NAME
from coremill.formats.manifest.origins import remember_source
from coremill.formats.manifest.storage import MANIFEST_NAME
from coremill.utils.atomic import move_into, remove, scratch_in

COMPILE, DESCRIBE, CHAT = 6, 7, 8
_EMBEDDINGS, _HEAD, _CHUNKS = {1}, {2}, {3, 4, 5}  # a chunk's two functions are written together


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


def run_steps(
    model: str, output: Path, steps: Collection[int], options: Mapping[str, Any], calibrate: bool
) -> list[str]:
    """Steps 1 to 7. `options` are `convert`'s. Gives the names of the models and descriptions written."""
    given = ConvertOptions(layout="anemll", calibrate=calibrate, **options)
    _check_output(output)
    job = Job(*locate_checkpoint(model, None), given)
    names = [package.path for package in job.outline().manifest.packages]
    makers = [_EMBEDDINGS, *[_CHUNKS] * (len(names) - 2), _HEAD]
    kept = [name for name, maker in zip(names, makers, strict=True) if maker.isdisjoint(steps)]
    if max(steps) >= COMPILE and (missing := [name for name in kept if not (output / name).exists()]):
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
        move_into(
            output, sorted(made, key=lambda path: path.name in (META_NAME, MANIFEST_NAME))
        )  # these last
    return written

"""Find the files that `meta.yaml` names, and describe them in a manifest."""

import glob
from pathlib import Path

from msgspec.structs import replace

from coremill.errors import CoremillError, warn
from coremill.formats.anemll.contract import read_contract
from coremill.formats.anemll.meta import META_NAME, Meta, Stems
from coremill.formats.manifest import Manifest, Source, TextSettings
from coremill.formats.manifest.schema import FORMAT_VERSION, SamplingDefaults
from coremill.formats.tokenizer import TOKENIZER_NAME, describe_text
from coremill.registry import BASE_PIPELINE
from coremill.utils.archives import with_models_unpacked
from coremill.utils.files import inside
from coremill.utils.hub import Location

_FORMS = (".mlmodelc", ".mlpackage", ".mlmodelc.zip", ".mlpackage.zip")  # hosts try the compiled one first
_TEXT_FILES = ("*config.json", "*tokenizer.json", "*special_tokens_map.json", "*chat_template.*")


def _find_model(location: Location, stems: Stems) -> str:
    """Return the name of one form of a model, which may yet have to be fetched. A repository may hold every form."""

    def is_here(name: str) -> bool:
        path = inside(location.folder, name, location.folder / META_NAME)
        return path.is_file() or (path.is_dir() and any(path.iterdir()))

    def is_on_hub(name: str) -> bool:
        return any(f"{path}/".startswith(f"{name}/") for path in location.files_on_hub)

    names = [stem + form for stem in stems for form in _FORMS]
    if name := next(filter(is_here, names), None) or next(filter(is_on_hub, names), None):
        return name
    raise CoremillError(
        f"{location.name} has no {' or '.join(stems)} as .mlmodelc, .mlpackage or a .zip of either. "
        "Download the whole bundle, or correct the name."
    )


def _text_settings(folder: Path, meta: Meta, vocabulary: int) -> TextSettings:
    """Read the text settings. `tokenizer_path` is often on its author's machine, so it counts only in the bundle."""
    stated = Path(meta.tokenizer or ".")
    if stated.is_absolute() or ".." in stated.parts or not (folder / stated / TOKENIZER_NAME).is_file():
        if meta.tokenizer:
            warn(f"{META_NAME}'s tokenizer_path, {stated}, is not in the bundle, so it is not used.")
        return describe_text(folder, vocabulary)
    return replace(describe_text(folder / stated, vocabulary), tokenizer=str(stated / TOKENIZER_NAME))


def open_anemll(location: Location, meta: Meta) -> tuple[Path, Manifest]:
    """Return an ANEMLL bundle's folder and manifest. Zipped models are unpacked to a folder in the user's cache."""
    folder = location.folder
    models = [_find_model(location, stems) for stems in meta.models]
    rotating = [_find_model(location, stems) for stems in meta.rotating]
    wanted = (glob.escape(name) + inner for name in (*models, *rotating) for inner in ("", "/*"))
    location.fetch([*_TEXT_FILES, *wanted])
    if archives := [name for name in (*models, *rotating) if name.endswith(".zip")]:
        folder = with_models_unpacked(folder, archives)
    unpacked = ([name.removesuffix(".zip") for name in names] for names in (models, rotating))
    contract = read_contract(folder, meta, *unpacked)
    prefill = contract.plans.get("prefill")
    for key, stated, declared in (
        ("context_length", meta.context, contract.slots),
        ("batch_size", meta.batch, prefill and prefill.tokens),
    ):
        if stated and declared and stated != declared:
            warn(
                f"{META_NAME} says {key} is {stated}, but the packages are made for {declared}, which is used."
            )
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        pipeline=BASE_PIPELINE,
        created_by="unknown",
        layout="anemll",
        source=Source("", meta.architecture or "unknown", license=meta.license),
        precision="fp16",
        context=contract.context,
        vocabulary=contract.vocabulary,
        text=_text_settings(folder, meta, contract.vocabulary),
        plans=contract.plans,
        tables={},
        packages=contract.packages,
    ).with_cache_lengths()
    if manifest.is_greedy_only:  # it could follow none of its source's recommendations
        manifest = replace(manifest, text=replace(manifest.text, sampling=SamplingDefaults()))
    return folder, manifest

"""Write a bundle's packages, tables and companion files."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coremill.builder.compress.compressor import Compressor
from coremill.builder.layers.context import Table
from coremill.builder.layouts.bundle import TOKEN_TABLES, BundleBuilder
from coremill.conversion.provenance import LEGAL_FILE, copy_legal_files, without_local_paths
from coremill.errors import CoremillError, UnsupportedError, warn
from coremill.formats.coreml.blobs import place_blobs
from coremill.formats.coreml.writer import write_package
from coremill.formats.manifest import Manifest, TableEntry
from coremill.formats.manifest.schema import TablePiece
from coremill.formats.manifest.storage import MANIFEST_NAME
from coremill.formats.mil import Constant, DataType
from coremill.formats.mil.weights import CompressedWeight
from coremill.formats.swift_support import swift_note
from coremill.formats.tensors.packing import AffineTensor
from coremill.formats.tensors.safetensors_file import StoredTensor, stored_as, write_safetensors
from coremill.formats.tokenizer import NO_TOKENIZER_CURE, TOKENIZER_NAME, chat_template, load_tokenizer
from coremill.utils.files import read_json, read_json_object, read_text, stem_of

_TEXT_FILES = (TOKENIZER_NAME, "tokenizer_config.json", "special_tokens_map.json")
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt")  # tokenizer.json holds both
# What a bundle may hold, if its manifest is too old or too damaged to list its files.
_USUAL_FILE = re.compile(
    r"(chunk_\d+|head_\d+|core(_\d+)?)\.(mlpackage|mlmodelc)|(embeddings|positions)\.safetensors"
    r"|(generation_)?config\.json|speakers\.json|meta\.yaml|rope_(cos|sin)\.npy"
    r"|chat_template\.jinja|MODEL_CARD\.md"
)


def written_entries(source: Path, folder: Path) -> set[str]:
    """Return the names in a bundle's folder that a conversion wrote. Everything else there is the user's."""
    try:
        values = read_json_object(folder / MANIFEST_NAME)
        packages = [package["path"] for package in values["packages"]]
        listed = [*values.get("files", ())]
        names = {*listed, *packages, *(table.get("file", "") for table in values["tables"].values())}
        names = {name.split("/")[0] for name in names} | {f"{stem_of(name)}.mlmodelc" for name in packages}
    except (CoremillError, AttributeError, KeyError, TypeError):
        names, listed = set(), []
    if not listed:
        present = [path.name for path in folder.iterdir()]
        legal = (name for name in present if LEGAL_FILE.fullmatch(name) and (source / name).exists())
        names |= {*_TEXT_FILES, *_OLDER_TOKENIZER_FILES, *filter(_USUAL_FILE.fullmatch, present), *legal}
    return names | {MANIFEST_NAME}


def stored_tables(tables: Iterable[Table], dtype: DataType) -> dict[str, StoredTensor]:
    """Return the tensors of a table file, by key. A quantised table stays as it came, under its own keys."""
    tensors: dict[str, StoredTensor] = {}
    for table in tables:
        rows = table.rows
        if isinstance(rows, AffineTensor):
            tensors |= {part.name: part for part in (rows.codes, rows.scales, rows.biases)}
        else:
            tensors[table.name] = stored_as(rows, dtype.numpy)
    return tensors


def _table_piece(
    package: str, weight: Constant | CompressedWeight, offsets: Mapping[Constant, int]
) -> TablePiece:
    def offset(part: Constant | None) -> int | None:
        if part and part not in offsets:
            raise UnsupportedError(
                "The head is too small to hold the embeddings. Use `share_embeddings=False`."
            )
        return offsets[part] if part else None

    scales: tuple[Constant | None, ...]
    if isinstance(weight, Constant):
        values = weight
        palettes = None
        scales = (None, None)
    else:
        values = weight.inputs.get("indices") or weight.inputs["quantized_data"]
        palettes = weight.inputs.get("lut")
        scales = weight.row_scales or weight.inputs.get("scale"), weight.column_scales
    rows = values.type.static_shape[0]
    group = rows // palettes.type.static_shape[0] if palettes else 1
    stored_type: Any = values.type.dtype.value
    return TablePiece(
        package, rows, stored_type, offset(values) or 0, offset(palettes), group, *map(offset, scales)
    )


def table_entries(bundle: BundleBuilder) -> dict[str, TableEntry]:
    """Return the manifest's entry for each table, whether it is in a file or in a package's weights."""
    entries = {}
    for table, weights in bundle.shared_tables.items():
        count, width = table.rows.shape
        pieces = (
            _table_piece(path, w, place_blobs(bundle.programs[path].constants())[0]) for path, w in weights
        )
        entries[table.name] = TableEntry(shape=(count, width), scale=table.scale, pieces=tuple(pieces))
    for file, tables in bundle.tables.items():
        for name, table in tables.items():
            rows = table.rows
            count, width = table.rows.shape
            key, bits = (rows.codes.name, rows.bits) if isinstance(rows, AffineTensor) else (table.name, None)
            entries[name] = TableEntry(file=file, key=key, shape=(count, width), scale=table.scale, bits=bits)
    return entries


@dataclass(frozen=True)
class LaidOut:
    """Programs and tables whose weights are made only as they are saved."""

    bundle: BundleBuilder
    manifest: Manifest
    compressor: Compressor
    quantised_tables: tuple[str, ...]
    component_sources: Mapping[str, Path]  # by name, the folders of those that are not from the checkpoint
    is_foreign: bool  # whether the layout is another tool's

    def weight_sizes(self) -> dict[str, int]:
        """Return the bytes of weights in each package and table file."""
        bundle = self.bundle
        sizes = {
            name: sum(c.type.byte_count for c in each.constants()) for name, each in bundle.programs.items()
        }
        for file, tables in bundle.tables.items():
            parts = stored_tables(tables.values(), bundle.store.dtype).values()
            sizes[file] = sum(part.size * part.dtype.itemsize for part in parts)
        return sizes


def _copy_companions(source: Path, folder: Path, manifest: Manifest, own: Iterable[str]) -> None:
    for name in (*_TEXT_FILES[1:], *own):
        if (source / name).is_file():
            (folder / name).write_text(read_text(source / name), "utf-8")
    if manifest.text.tokenizer is None:
        warn(
            f"{manifest.source.model} has no {TOKENIZER_NAME}, so the bundle gives logits for ids, but generates "
            f"no text. {NO_TOKENIZER_CURE}"
        )
    else:  # as it was loaded, so that a host needs no other file
        tokenizer = load_tokenizer(source / TOKENIZER_NAME)
        (folder / TOKENIZER_NAME).write_text(tokenizer.to_str(), "utf-8")
        if note := swift_note(tokenizer):
            warn(note)
    if (template := chat_template(source)) is not None:  # the original; the manifest has it normalised
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    copy_legal_files(source, folder)


def _restate_quantization(path: Path, tables: Iterable[Table]) -> None:
    """Rewrite a config's quantization keys to say how the bundle's tables are packed, in MLX's terms."""
    matrices = [table.rows for table in tables if isinstance(table.rows, AffineTensor)]
    packed = {
        rows.codes.name.removesuffix(".weight"): {"group_size": rows.group_size, "bits": rows.bits}
        for rows in matrices
    }
    config = read_json_object(path)
    for key in {"quantization", *({"quantization_config"} & config.keys())}:
        config[key] = {**next(iter(packed.values())), **packed} if packed else None
    path.write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def save_companions(laid_out: LaidOut, source: Path, folder: Path) -> None:
    """Write the tokenizer, configs, licences and other files that hold no weights, except the manifest."""
    bundle, manifest = laid_out.bundle, laid_out.manifest
    older = _OLDER_TOKENIZER_FILES if laid_out.is_foreign else ()  # that tool's hosts may read them
    _copy_companions(source, folder, manifest, (*older, *bundle.network.companions))
    for name in bundle.network.companions:
        if name.endswith("config.json"):
            _restate_quantization(folder / name, bundle.tables.get(TOKEN_TABLES, {}).values())
    for name, other in laid_out.component_sources.items():
        copy_legal_files(other, folder, f"{name}_")
    for name, data in {**bundle.network.files, **bundle.files}.items():
        (folder / name).write_bytes(data)
    for path in (*folder.glob("*config.json"), *folder.glob("special_tokens_map.json")):
        values = read_json(path)
        if (cleaned := without_local_paths(values)) != values:
            path.write_text(json.dumps(cleaned, indent=2) + "\n", "utf-8")


def save_contents(laid_out: LaidOut, source: Path, folder: Path, packages: Iterable[str]) -> None:
    """Write everything but the manifest, which comes last as it reports on the saved weights."""
    bundle = laid_out.bundle
    save_companions(laid_out, source, folder)
    for file, tables in bundle.tables.items():
        write_safetensors(folder / file, stored_tables(tables.values(), bundle.store.dtype))
    for path in packages:
        write_package(bundle.programs[path], folder / path)

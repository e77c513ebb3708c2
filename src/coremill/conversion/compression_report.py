"""What compression and range fitting did, for the manifest and for the summary."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from coremill.builder.compress.compressor import Compressor, WeightChoice
from coremill.builder.compress.tables import pack_table
from coremill.builder.layers.decoder import residual_key
from coremill.builder.layers.rotation import RotatedWeight
from coremill.builder.layouts.bundle import TOKEN_TABLES, BundleBuilder
from coremill.builder.layouts.caches import sliding_caches
from coremill.builder.options import PLAIN, WIDTHS, ConvertOptions
from coremill.formats.manifest import Settings
from coremill.formats.manifest.schema import CompressedEntry, CompressionSettings
from coremill.formats.mil.weights import Part
from coremill.formats.tensors.packing import AffineTensor

INSTALL_TUNE = 'Install it with: pip install "coremill[tune]"'
NARROW_CURE = "Leave out `calibrate=False`."
_EXAMPLES = 3


def quantise_tables(bundle: BundleBuilder, options: ConvertOptions) -> tuple[str, ...]:
    """Quantise the token tables to `embedding_bits`, and return their names. One that came packed is left alone."""
    if options.embedding_bits is None or options.embedding_bits == PLAIN:
        return ()
    tables, names = bundle.tables.get(TOKEN_TABLES, {}), []
    for name, table in tables.items():
        if isinstance(table.rows, AffineTensor):
            continue
        if packed := pack_table(name, table.rows, options.embedding_bits):
            tables[name] = replace(table, rows=packed)
            names.append(name)
    return tuple(names)


def _entry(choice: WeightChoice, error: float) -> CompressedEntry:
    assert choice.tensor.origin
    count, rows = choice.tensor.origin
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    spans = tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
    side = choice.tensor.side if isinstance(choice.tensor, RotatedWeight) else None
    is_table = choice.part is Part.EMBEDDING
    return CompressedEntry(
        choice.label, choice.tensor.name, count, spans, float(f"{error:.4g}"), is_table, side
    )


def final_settings(
    bundle: BundleBuilder, compressor: Compressor, quantised_tables: tuple[str, ...]
) -> Settings:
    """Return the manifest's settings with each weight's measured error, which is known once it is saved."""
    errors, decoder = compressor.errors, bundle.network.decoder
    entries = tuple(_entry(c, errors[c.tensor.name]) for c in compressor.choices if c.tensor.name in errors)
    scales = tuple(
        bundle.store.scales.of((residual_key(n + 1),)) for n in (decoder.layers if decoder else ())
    )
    account = CompressionSettings(entries, quantised_tables, bool(decoder and decoder.rotation))
    return msgspec.structs.replace(
        bundle.settings,
        compression=None if account == CompressionSettings() else account,
        layer_output_scales=() if set(scales) == {1} else scales,
    )


def idle_options(
    options: ConvertOptions, bundle: BundleBuilder, compressor: Compressor, quantised_tables: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Yield each compression option that the caller set and that had no effect, with the reason."""
    parts = {choice.part for choice in compressor.choices}
    decoder = bundle.network.decoder
    scheme = compressor.scheme
    has_palettes = scheme.uses_palettes or (options.embedding_bits in WIDTHS and Part.EMBEDDING in parts)
    if options.embedding_bits in WIDTHS and not (quantised_tables or Part.EMBEDDING in parts):
        yield "embedding_bits", "the embeddings are packed already, or are read from the head's weights"
    if options.head_lut in WIDTHS and Part.HEAD not in parts:
        yield "head_lut", "this layout has no vocabulary head"
    if options.share_embeddings and not bundle.shared_tables:
        yield "share_embeddings", "this model's head is not tied to its embeddings"
    if options.ring and not (decoder and any(w < bundle.context for w in sliding_caches(decoder).values())):
        yield "ring", "no layer of this model has a window that is shorter than the context"
    if options.rotate and not (decoder and decoder.rotation):
        yield "rotate", "it needs `calibrate`, layers as palettes, and a family that can be rotated exactly"
    if options.tune and scheme.calibration_files is None:
        yield "tune", "it is a part of `calibrate`"
    if isinstance(options.calibrate, tuple) and not scheme.uses_palettes:
        yield "calibrate", "the bundle fits `max_size` with no compression"
    if "group" in options.given and not has_palettes:
        yield "group", "it is for palettes, which `lut` or `bits` asks for"
    for name, part in (("head_group", Part.HEAD), ("embedding_group", Part.EMBEDDING)):
        if name in options.given and not scheme.palette_width(part):
            yield name, "that part has no palettes"


def bits_per_weight(compressor: Compressor, plain_bits: int) -> dict[str, float]:
    """Return the mean bit width of each part's codes, without their palettes and scales."""
    totals: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for choice in compressor.choices:
        totals[choice.part.value][0] += choice.tensor.size * (choice.bits or plain_bits)
        totals[choice.part.value][1] += choice.tensor.size
    return {part: bits / count for part, (bits, count) in totals.items()}


def _chosen_widths(bundle: BundleBuilder, compressor: Compressor) -> Iterator[str]:
    if (most := compressor.scheme.options.max_size) is not None:
        counts = Counter((choice.part.value, choice.bits) for choice in compressor.choices if choice.bits)
        chosen = [f"{count} of the {part}'s at {bits} bits" for (part, bits), count in sorted(counts.items())]
        tables = bundle.tables.get(TOKEN_TABLES, {}).values()
        chosen += [
            f"the table {t.name} at {t.rows.bits} bits" for t in tables if isinstance(t.rows, AffineTensor)
        ]
        yield f"Weights, to fit {most:g} MB: {', '.join(chosen) or 'none needs compressing'}."
    if bundle.shared_tables:
        yield "The embeddings are read from the head's weights."


def remarks(bundle: BundleBuilder, compressor: Compressor) -> list[str]:
    """Return the summary's sentences: the layout's own, and what compression and range fitting did."""
    by_remark = defaultdict(list)
    for choice in compressor.choices:
        if choice.remark:
            by_remark[choice.remark].append(choice.tensor.name)
    lines = [*bundle.remarks, *_chosen_widths(bundle, compressor), *compressor.remarks]
    for remark, names in by_remark.items():
        others = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
        lines.append(f"{', '.join(names[:_EXAMPLES])}{others}: {remark}.")
    if scaled := sum(exponent != 0 for exponent in bundle.store.scales.exponents.values()):
        lines.append(f"Range fitting scaled the activations at {scaled} places.")
    return lines

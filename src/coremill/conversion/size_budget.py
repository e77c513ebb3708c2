"""Choose bit widths so that a bundle's whole folder fits `max_size`."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from coremill.builder.options import PLAIN, ConvertOptions
from coremill.conversion.saving import LaidOut, save_companions, stored_tables
from coremill.errors import OptionError
from coremill.formats.coreml.writer import package_size
from coremill.formats.manifest.storage import encode_manifest
from coremill.utils.files import size_on_disk

MEGABYTE = 10**6
# The layers' least width, and that of the head and the embeddings. For its size, an error there costs about as much
# as one in layers that are a width narrower.
_WIDTHS = ((8, 8), (6, 8), (4, 6), (3, 6), (3, 4), (2, 4), (1, 4))
# Bytes, each a little more than is written.
_FOR_A_FILE = 240
_FOR_A_RECORD = 280
_FOR_A_TENSOR = 160
_FOR_A_FOLDER = 4096  # which tools such as du count
_FOR_THE_SELF_TEST = 32_000
_FOR_A_LAYERS_SCALES = 8_000


def folder_size(laid_out: LaidOut, source: Path) -> int:
    """Return an upper bound on the bundle's size, without reading any weight."""
    bundle, options = laid_out.bundle, laid_out.compressor.scheme.options
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        save_companions(laid_out, source, Path(scratch))
        size, files = size_on_disk(Path(scratch)), len(list(Path(scratch).iterdir()))
    size += sum(map(package_size, bundle.programs.values()))
    for tables in bundle.tables.values():
        parts = stored_tables(tables.values(), bundle.store.dtype).values()
        size += sum(part.size * part.dtype.itemsize + _FOR_A_TENSOR for part in parts)
    size += len(encode_manifest(laid_out.manifest.with_cache_lengths())) + _FOR_A_RECORD  # the loss
    size += _FOR_A_FILE * (files + 3 * len(bundle.programs) + len(bundle.tables) + 1)
    size += _FOR_A_FOLDER * (4 * len(bundle.programs) + 1)
    size += _FOR_A_RECORD * len(laid_out.compressor.choices) + _FOR_THE_SELF_TEST * bool(options.self_test)
    layers = len(bundle.decoder.blocks) if bundle.network.decoder else 0
    scaled_layers = layers + 16 * len(bundle.network.components) if options.fit_range else 0
    return size + _FOR_A_LAYERS_SCALES * scaled_layers


def _candidates(options: ConvertOptions) -> Iterator[ConvertOptions]:
    """Yield compression settings from the best quality down. What the caller set stays."""
    yield options.over(ConvertOptions(head_lut=PLAIN))
    for layers, ends in _WIDTHS:
        yield options.over(ConvertOptions(lut=layers, head_lut=ends, embedding_bits=ends))


def fit_size(
    options: ConvertOptions, outline: Callable[[ConvertOptions], LaidOut], source: Path
) -> tuple[LaidOut, int]:
    """Return the outline of the best settings that fit, and the bytes that they leave for wider layers."""
    assert options.max_size
    most = int(options.max_size * MEGABYTE)
    for candidate in _candidates(options):
        laid_out = outline(candidate)
        weights = sum(laid_out.weight_sizes().values())
        if weights <= most and (spare := most - folder_size(laid_out, source)) >= 0:
            return laid_out, spare
    least = math.ceil(folder_size(laid_out, source) / MEGABYTE * 100) / 100
    raise OptionError(
        f"`max_size` is {options.max_size:g} MB, and the smallest possible bundle takes {least:g} MB. That one has "
        "layers of 1 bit, and a useful one needs 3 or 4.",
        "max_size",
    )


def require_fit(folder: Path, options: ConvertOptions) -> None:
    """Refuse a written bundle that is larger than `max_size`, in case the estimate was wrong."""
    if options.max_size is not None and (size := size_on_disk(folder)) > options.max_size * MEGABYTE:
        raise OptionError(
            f"The bundle came to {size:,} bytes, which is past `max_size`, so it was not kept. Ask for a little less.",
            "max_size",
        )

"""Fitting palettes from the weights alone, beside coremltools, and running a large 4-bit model."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.support.checkpoints import QWEN3_8B, SMOLLM2_135M, download, save_random_qwen3
from benchmarks.support.figures import Figure
from benchmarks.support.processes import convert_plain, fastest, python, traced
from coremill.builder.compress.palette import Palette, fit_palette
from coremill.formats.coreml.reader import read_program
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array
from coremill.formats.tensors.safetensors_file import open_safetensors

_DECODE = """
import sys, coremill
bundle = coremill.load(sys.argv[1], "portable")
replies = [bundle.generate([5] * 40, max_tokens=33, end_ids=[], speculate=False) for _ in range(3)]
print(max(32 / reply.decode_seconds for reply in replies))
"""


def _matrices(packages: list[Path], function: str) -> Iterator[Array]:
    """Each convolution's weight, in the order of the layers."""
    for package in packages:
        for operation in read_program(package).functions[function].operations:
            if operation.type == "constexpr_lut_to_dense":
                codes, tables = (operation.inputs[name][0].array() for name in ("indices", "lut"))
                yield Palette(codes[:, :, 0, 0], tables.reshape(len(tables), -1).astype(np.float32)).dense()


def _weight_error(model: Path, matrices: Iterator[Array]) -> float:
    stored = open_safetensors(model / "model.safetensors")
    parts = [*(f"self_attn.{n}" for n in "qkvo"), *(f"mlp.{n}" for n in ("gate", "up", "down"))]
    layers = range(json.loads((model / "config.json").read_text())["num_hidden_layers"])
    names = [*(f"layers.{layer}.{part}_proj" for layer in layers for part in parts), "embed_tokens"]
    source = np.concatenate([stored[f"model.{name}.weight"].floats().reshape(-1) for name in names])
    errors = np.concatenate([matrix.reshape(-1) for matrix in matrices]) - source
    return float(np.sqrt(np.square(errors).sum(dtype=np.float64) / np.square(source).sum(dtype=np.float64)))


def _whole_model(model: Path, scratch: Path) -> Iterator[Figure]:
    bundle, package = scratch / "bundle", scratch / "traced.mlpackage"
    ours = fastest(
        *(
            convert_plain(model, "-o", bundle, "--lut=4", "--context=1024", "--head-lut=4", "--force")
            for _ in range(3)
        )
    )
    theirs = traced(model, package, "--lut=4")
    yield Figure("SmolLM2-135M at 4 bits, traced route", theirs.seconds, "s")
    yield Figure("SmolLM2-135M at 4 bits, coremill", ours.seconds, "s")
    yield Figure("Its peak", ours.peak_mib, "MiB", at_most=400)
    yield Figure("The traced route's time over ours", theirs.seconds / ours.seconds, at_least=20)
    our_error = _weight_error(model, _matrices(sorted(bundle.glob("*.mlpackage")), "decode"))
    yield Figure(
        "Our weight error over coremltools'",
        our_error / _weight_error(model, _matrices([package], "main")),
        at_most=1,
    )


def _eight_bits(model: Path) -> Iterator[Figure]:
    from coremltools.optimize.coreml._quantization_passes import palettize_weights

    stored = open_safetensors(model / "model.safetensors")
    seconds, squares = np.zeros(2), np.zeros(2)
    for name in ("self_attn.q", "mlp.up", "mlp.down"):
        tensor = stored[f"model.layers.10.{name}_proj.weight"]
        weights = tensor.floats()
        fit_palette(tensor, 8, 8, DataType.FP16)  # loads the compiled code
        started = time.perf_counter()
        ours, _ = fit_palette(tensor, 8, 8, DataType.FP16)
        between = time.perf_counter()
        fitted = palettize_weights.blockwise_compress(
            weights.astype(np.float16), "KMEANS", 8, [8, 0], channel_axis=0
        )
        seconds += between - started, time.perf_counter() - between
        theirs = Palette(fitted.indices, fitted.lut.reshape(-1, 256).astype(np.float32))
        squares += [np.square(palette.dense() - weights).sum() for palette in (ours, theirs)]
    yield Figure(
        "8-bit fitting of three matrices, coremltools' time over ours", seconds[1] / seconds[0], at_least=50
    )
    yield Figure("Our 8-bit error over coremltools'", np.sqrt(squares[0] / squares[1]), at_most=1.05)


def _large_model(scratch: Path) -> Iterator[Figure]:
    model = save_random_qwen3(scratch / "qwen3")
    (model / "tokenizer.json").write_bytes((download(SMOLLM2_135M) / "tokenizer.json").read_bytes())
    converted = convert_plain(model, "-o", scratch / "large", "--lut=4", "--context=1024")
    yield Figure("Qwen3-1.7B's shape at 4 bits", converted.seconds, "s", at_most=120)
    yield Figure("Its peak", converted.peak_mib, "MiB", at_most=1024)
    decoded = python("-c", _DECODE, scratch / "large")
    yield Figure("Decoding it on portable, after 40 tokens", float(decoded.output), "tokens/s", at_least=5)
    yield Figure("Decoding's peak", decoded.peak_mib, "MiB", at_most=1536)


def _largest_model(scratch: Path) -> Iterator[Figure]:
    model = save_random_qwen3(scratch / "qwen3", **QWEN3_8B)
    converted = convert_plain(model, "-o", scratch / "large", "--lut=4", "--context=1024", "--force")
    yield Figure("Qwen3-8B's shape at 4 bits", converted.seconds, "s")
    yield Figure("Its peak", converted.peak_mib, "MiB", at_most=500)


def run(scratch: Path) -> Iterator[Figure]:
    model = download(SMOLLM2_135M)
    yield from _whole_model(model, scratch)
    yield from _eight_bits(model)
    yield from _large_model(scratch)
    yield from _largest_model(scratch)

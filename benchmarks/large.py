"""SmolLM2-1.7B's real weights, from converting to Swift. It takes an hour, and draws docs/images/quality-1.7b.png.

The comparison with llama.cpp needs `pip install gguf`, and its `llama-quantize` on the PATH.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

import coremill
from benchmarks import quality
from benchmarks.support import processes
from benchmarks.support.checkpoints import SMOLLM2_1_7B, download
from benchmarks.support.figures import Figure
from benchmarks.support.gguf_files import dequantise_gguf, write_gguf
from coremill.formats.manifest.storage import read_manifest
from tests.support.converting import convert_plain

# Each recipe, and the minutes, the MiB and the rise in perplexity (%) that it should stay within.
RECIPES = {"": (None, 1024, None), "--max-size 1GB": (90, 8192, 6)}
PEER = "Q4_K_M"
PROMPT = "Name three rivers in Europe, and the sea that each flows into."


def peer_bundle(scratch: Path) -> tuple[Path, int]:
    """Return a 16-bit bundle of llama.cpp's quantised weights, and the size of its own file."""
    model, whole, quantised = download(SMOLLM2_1_7B), scratch / "f16.gguf", scratch / "peer.gguf"
    write_gguf(model, whole)
    subprocess.run(["llama-quantize", whole, quantised, PEER], check=True, capture_output=True)
    whole.unlink()
    dequantise_gguf(quantised, model, scratch / "dequantised")
    convert_plain(scratch / "dequantised", scratch / "peer", context=quality.TOKENS * 2)
    shutil.rmtree(scratch / "dequantised")
    return scratch / "peer", quantised.stat().st_size


def use(bundle: Path) -> Iterator[Figure]:
    """Verify a bundle, replay its self-test, and hold Swift's reply against Python's."""
    report = coremill.verify(bundle, engine="portable")
    yield Figure("`verify` passes", report.passed, at_least=1)
    yield Figure("Its worst error in the logits", 100 * report.stages[0].comparisons[0].worst, "%")
    loaded = coremill.load(bundle, "portable")
    yield Figure("The self-test passes", loaded.self_test().passed, at_least=1)
    reply = loaded.chat().send(PROMPT, max_tokens=32)
    print(f"| Its reply | {reply.text!r} | |")
    subprocess.run(
        ["swift", "build", "--product", "coremill-swift"], cwd=quality.ROOT, check=True, capture_output=True
    )
    command = [quality.ROOT / ".build/debug/coremill-swift", "generate", bundle, "--prompt", PROMPT]
    environment = os.environ | {"COREMILL_PYTHON": sys.executable}
    said = subprocess.run(
        [*command, "--max-tokens", "32", "--json"], env=environment, check=True, stdout=subprocess.PIPE
    )
    same = sum(np.equal(json.loads(said.stdout)["tokens"], reply.tokens))
    yield Figure("Tokens that Swift and Python agree on", same, at_least=len(reply.tokens))


def compare(bundles: Mapping[str, Path], peer_bytes: int) -> Iterator[Figure]:
    """Score the bundles, which are by recipe, beside the source."""
    points = []
    for (recipe, path), found in zip(
        bundles.items(), quality.scored([*bundles.values()], SMOLLM2_1_7B), strict=True
    ):
        maker, size = ("llama.cpp", peer_bytes) if recipe == PEER else ("coremill", found[0].bytes)
        points.append(
            quality.Point(maker, recipe or "default", size / 1e6, np.mean([each.kl for each in found]))
        )
        yield Figure(f"`{points[-1].recipe}`, its size", size / 1e6, "MB")
        yield from quality.losses(found, read_manifest(path).loss)
        rises = [100 * (each.perplexity / each.reference_perplexity - 1) for each in found]
        yield from (
            Figure(f"Rise in perplexity on {text}", rise, "%")
            for text, rise in zip(quality.TEXTS, rises, strict=True)
        )
        yield Figure("Mean rise", np.mean(rises), "%", at_most=RECIPES.get(recipe, [None])[-1])
    unseen = (quality.ROOT / "docs/architecture.md").read_text()  # the model cannot know it by heart
    evaluations = coremill.evaluate(
        [*bundles.values()], text=unseen, against=SMOLLM2_1_7B, max_tokens=quality.TOKENS
    )
    for point, each in zip(points, evaluations, strict=True):
        rise = 100 * (each.perplexity / each.reference_perplexity - 1)
        yield Figure(f"`{point.recipe}`, rise in perplexity on this manual", rise, "%")
    quality.draw(points, "SmolLM2-1.7B", "quality-1.7b.png")


def run(scratch: Path) -> Iterator[Figure]:
    download(SMOLLM2_1_7B)
    bundles = {recipe: scratch / f"bundle-{number}" for number, recipe in enumerate(RECIPES)}
    for recipe, (minutes, mib, _) in RECIPES.items():
        converted = processes.coremill("convert", SMOLLM2_1_7B, "-o", bundles[recipe], *recipe.split())
        yield Figure(
            f"`{recipe or 'default'}`, converting", converted.seconds / 60, "minutes", at_most=minutes
        )
        yield Figure("Its peak", converted.peak_mib, "MiB", at_most=mib)
    yield from use(bundles[""])
    peer_bytes = 0
    if shutil.which("llama-quantize"):
        bundles[PEER], peer_bytes = peer_bundle(scratch)
    yield from compare(bundles, peer_bytes)

"""What a context ladder and ring caches save, and what they cost."""

import time
from collections.abc import Iterator
from pathlib import Path

import coremill
from benchmarks.pointer import E2B
from benchmarks.support.checkpoints import SMOLLM2_135M, save_random, tensor_shapes
from benchmarks.support.figures import Figure
from coremill.formats.manifest.storage import read_manifest
from coremill.utils.files import size_on_disk
from tests.support.converting import convert_plain

LADDER = (512, 2048, 8192)
TOKENS, ROUNDS = 32, 7
GEMMA3_1B = {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
}


def _caches(scratch: Path) -> Iterator[Figure]:
    """A cache does not depend on the vocabulary or the MLP, so those are cut to keep the checkpoint small."""
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    config = Gemma3TextConfig(**GEMMA3_1B | {"vocab_size": 256, "intermediate_size": 64})
    source = save_random(scratch / "gemma", config, tensor_shapes(Gemma3ForCausalLM, config))
    whole, rings = (
        convert_plain(source, scratch / "unused", context=context, cache="io", ring=ring, dry_run=True).steps[
            -1
        ]
        for context, ring in ((LADDER[-1], False), (LADDER, True))
    )
    yield Figure("Gemma 3 1B's cache at 8,192 tokens", whole.cache_bytes / 1e6, "MB")
    yield Figure("With rings, over that", rings.cache_bytes / whole.cache_bytes, at_most=0.25)


def _shared_layers(scratch: Path) -> Iterator[Figure]:
    """The layers do not depend on the vocabulary, so it is cut."""
    from transformers import Gemma4ForCausalLM, Gemma4TextConfig

    config = Gemma4TextConfig(**E2B | {"vocab_size": 256, "vocab_size_per_layer_input": 256})
    source = save_random(scratch / "e2b", config, tensor_shapes(Gemma4ForCausalLM, config))
    summary = coremill.convert(source, scratch / "e2b-bundle", self_test=False, measure=False)
    plans = read_manifest(summary.path).plans
    prefill = sum(summary.sizes[call.package] for call in plans["prefill"].calls)
    layers = sum(summary.sizes[package] for package in summary.layers)
    yield Figure("Gemma 4 E2B's layers", layers / 1e6, "MB")
    yield Figure("The share of them that a prefill block reads", prefill / layers, at_most=0.5)


def run(scratch: Path) -> Iterator[Figure]:
    yield from _caches(scratch)
    yield from _shared_layers(scratch)
    contexts = {"shortest": LADDER[0], "ladder": LADDER, "longest": LADDER[-1]}
    for name, context in contexts.items():
        convert_plain(SMOLLM2_135M, scratch / name, context=context)
    sizes = {name: sum(map(size_on_disk, (scratch / name).glob("*.mlpackage"))) for name in contexts}
    yield Figure(
        "SmolLM2-135M's packages, a ladder adds",
        100 * (sizes["ladder"] / sizes["longest"] - 1),
        "%",
        at_most=3,
    )

    bundles, best = (
        {name: coremill.load(scratch / name, "portable") for name in contexts},
        dict.fromkeys(contexts, 0.0),
    )
    for _ in range(ROUNDS):
        for name, bundle in bundles.items():
            reply = bundle.generate(
                "Once upon a time", raw=True, max_tokens=TOKENS + 1, end_ids=[], speculate=False
            )
            best[name] = max(best[name], TOKENS / reply.decode_seconds)
    yield from (
        Figure(f"Decoding after a short prompt, {name}", speed, "tokens/s") for name, speed in best.items()
    )
    yield Figure(
        "The ladder's speed over the shortest length's", best["ladder"] / best["shortest"], at_least=0.97
    )

    ids = [5] * (LADDER[0] - 1)
    bundles["ladder"].generate(ids, max_tokens=1)
    started = time.perf_counter()
    bundles["ladder"].generate(ids, max_tokens=3, end_ids=[], speculate=False)
    yield Figure("Three tokens, of which the last moves up to 2,048", time.perf_counter() - started, "s")

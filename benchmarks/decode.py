"""Decoding speed of the interpreter, beside transformers in eager fp32. The weights are real."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import coremill
from benchmarks.support.figures import Figure
from tests.support.converting import convert_plain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time, in a village at the foot of a mountain, there lived"
TOKENS, ROUNDS = 32, 5


def _transformers() -> tuple[list[int], Callable[[], float]]:
    """The prompt's ids, and a function that gives tokens per second."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    ids = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids

    @torch.inference_mode()
    def speed() -> float:
        output = model(torch.tensor([ids]))
        started = time.perf_counter()
        for _ in range(TOKENS):
            output = model(output.logits[:, -1:].argmax(-1), cache=output.cache)
        return TOKENS / (time.perf_counter() - started)

    return ids, speed


def _ours(path: Path, engine: str, ids: list[int]) -> Callable[[], float]:
    bundle = coremill.load(path, engine=engine)

    def speed() -> float:
        reply = bundle.generate(ids, max_tokens=TOKENS + 1, speculate=False)
        return (len(reply.tokens) - 1) / reply.decode_seconds  # the first token comes with the prompt

    return speed


def run(scratch: Path) -> Iterator[Figure]:
    convert_plain(MODEL, scratch / "bundle", context=1024)
    ids, reference = _transformers()
    engines = {name: _ours(scratch / "bundle", name, ids) for name in ("portable", "fp16", "ane-sim")}
    convert_plain(MODEL, scratch / "anemll", layout="anemll", context=1024)
    engines["portable, anemll layout"] = _ours(scratch / "anemll", "portable", ids)
    engines["portable, with no tape"] = _ours(scratch / "bundle", "portable", ids)
    with mock.patch("coremill.engines.interpreter.taping.record", return_value=None):
        engines["portable, with no tape"]()  # a function is recorded at its first run, or never
    contestants = {"transformers": reference, **engines}
    rounds = [{name: speed() for name, speed in contestants.items()} for _ in range(ROUNDS)]
    best = {name: max(speeds[name] for speeds in rounds) for name in contestants}
    for name, speed in best.items():
        yield Figure(f"SmolLM2-135M decoding, {name}", speed, "tokens/s")
    yield Figure("portable's speed over transformers'", best["portable"] / best["transformers"], at_least=2.5)
    yield Figure("The anemll layout's time over native's", best["portable"] / best["portable, anemll layout"])
    yield Figure("fp16's time over portable's", best["portable"] / best["fp16"], at_most=1.6)

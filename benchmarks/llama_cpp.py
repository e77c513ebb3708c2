"""`portable` beside llama.cpp, on SmolLM2-135M's real weights. llama.cpp must be built for this processor."""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import coremill
from benchmarks.support.checkpoints import SMOLLM2_135M, download
from benchmarks.support.figures import Figure
from benchmarks.support.gguf_files import write_gguf
from coremill.bundle import open_runner
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from coremill.utils.threads import core_count
from tests.support.converting import convert_plain

INSTALL = "pip install gguf llama-cpp-python --no-binary llama-cpp-python"
CONTEXT, SHORT_PROMPT, LONG_PROMPT, TOKENS, ROUNDS = 1024, 16, 512, 64, 5
# Our options, llama.cpp's type, and the least that our speed may be over its own.
FORMS = {
    "16 bits": ({}, "F16", 1.0),
    "8 bits": ({"int8": True}, "Q8_0", 0.9),
    "4 bits": ({"lut": 4}, "Q4_0", 0.9),
}
Feed = Callable[[list[int]], np.ndarray]  # tokens in, and the logits after the last out


def _theirs(source: Path, kind: str) -> Callable[[], Feed]:
    """With llama.cpp's own defaults, on as many threads as ours."""
    import llama_cpp as llama

    path, settings = source.with_stem(kind), llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama.llama_model_quantize(bytes(source), bytes(path), settings):
        raise RuntimeError(f"llama.cpp could not write {path}.")
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, core_count(), core_count()
    context = llama.llama_init_from_model(model, settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def feed(ids: list[int]) -> np.ndarray:
        tokens = (llama.llama_token * len(ids))(*ids)
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode.")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))

    def start() -> Feed:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        return feed

    return start


def _ours(path: Path) -> Callable[[], Feed]:
    runner = open_runner(path, "portable")

    def start() -> Feed:
        session = Session(runner)
        return lambda ids: session.extend(Tokens.of(ids))

    return start


def _speeds(start: Callable[[], Feed], ids: list[int]) -> tuple[float, float]:
    """Tokens a second, in decoding and in prefill."""
    feed = start()
    logits, started = feed(ids[:SHORT_PROMPT]), time.perf_counter()
    for _ in range(TOKENS):
        logits = feed([int(logits.argmax())])
    decoded = time.perf_counter()
    start()(ids)
    return TOKENS / (decoded - started), len(ids) / (time.perf_counter() - decoded)


def run(scratch: Path) -> Iterator[Figure]:
    if not all(map(importlib.util.find_spec, ("gguf", "llama_cpp"))):
        print(f"Not run. It needs: {INSTALL}", file=sys.stderr)
        return
    import llama_cpp

    llama_cpp.set_verbose(False)
    write_gguf(model := download(SMOLLM2_135M), source := scratch / "source.gguf")
    sides = [
        (
            _ours(convert_plain(model, scratch / name, context=CONTEXT, **options).path),
            _theirs(source, kind),
        )
        for name, (options, kind, _) in FORMS.items()
    ]
    ids = coremill.load(scratch / "16 bits").encode(topics["execmodel"])[:LONG_PROMPT]
    ours, theirs = (start()(ids) for start in sides[0])
    yield Figure("1 - correlation of the logits, 16 bits", 1 - np.corrcoef(ours, theirs)[0, 1], at_most=1e-3)
    best = np.max(
        [[[_speeds(start, ids) for start in pair] for pair in sides] for _ in range(ROUNDS)], axis=0
    )
    for (name, (_, kind, least)), speeds in zip(FORMS.items(), best, strict=True):
        for phase, (ours, theirs) in zip(("decode", "prefill"), speeds.T, strict=True):
            yield Figure(f"{name}, {phase}, portable", ours, "tokens/s")
            yield Figure(f"{name}, {phase}, llama.cpp's {kind}", theirs, "tokens/s")
            yield Figure(f"{name}, {phase}, our speed over theirs", ours / theirs, at_least=least)
    yield Figure("Our decoding at 4 bits over that at 16", best[-1, 0, 0] / best[0, 0, 0], at_least=1.5)

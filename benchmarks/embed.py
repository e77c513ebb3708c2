"""Text embeddings with all-MiniLM-L6-v2's real weights: speed beside sentence-transformers, memory, and compression."""

import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import coremill
from benchmarks.support import processes
from benchmarks.support.figures import Figure
from coremill.checks.metrics import cosines
from coremill.utils.files import size_on_disk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS, NEIGHBOURS = 3, 10
FORMS = {
    "16 bits": {},
    "8 bits": {"int8": True, "embedding_bits": 8},
    "6 bits": {"lut": 6, "embedding_bits": 8},
    "6 bits, calibrated": {"lut": 6, "embedding_bits": 8, "calibrate": True},
}


def _texts() -> dict[str, list[str]]:
    """From Python's language reference, which calibration does not see. Their lengths fall as they come."""
    blocks = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(block for block in blocks if len(block) > 200 and block.endswith(".")))
    sentences = list(dict.fromkeys(each for text in paragraphs for each in re.split(r"(?<=\.) ", text)))
    queries = [" ".join(text.split()[: 3 + index % 6]) for index, text in enumerate(sentences)]
    return {"queries": queries, "sentences": sentences, "paragraphs": paragraphs}


def _spread(texts: list[str], count: int) -> list[str]:
    return texts[:: len(texts) // count][:count]


def _seconds(embed: Callable[[str], object], text: str) -> float:
    started = time.perf_counter()
    embed(text)
    return time.perf_counter() - started


def _speed(bundle: coremill.Bundle, reference: Callable[[str], object]) -> Iterator[Figure]:
    """The two sides take turns on each text, and each keeps its best time for it."""
    for kind, texts in _texts().items():
        texts = _spread(texts, 40)
        times = [
            [[_seconds(side, text) for side in (bundle.embed, reference)] for text in texts]
            for _ in range(ROUNDS)
        ]
        ours, theirs = 1000 * np.min(times, axis=0).mean(axis=0)
        name = f"{kind.capitalize()} of {np.mean([len(bundle.encode(text)) for text in texts]):.0f} tokens"
        yield Figure(f"{name}, portable", ours, "ms")
        yield Figure(f"{name}, sentence-transformers", theirs, "ms")
        yield Figure(f"{name}, their time over ours", theirs / ours, at_least=1)


def _memory(bundle: Path, scratch: Path) -> Iterator[Figure]:
    queries, peaks = _texts()["queries"], []
    for count in (1000, 10_000):
        lines = (queries[index % len(queries)] for index in range(count))
        (scratch / "lines.txt").write_text("\n".join(lines), "utf-8")
        options = "--file", scratch / "lines.txt", "-o", scratch / "vectors.npy", "--engine=portable"
        peaks.append(processes.coremill("embed", bundle, *options).peak_mib)
        yield Figure(f"Peak memory for {count:,} texts", peaks[-1], "MiB")
    yield Figure("Ten times the texts, peak memory", peaks[1] / peaks[0], "times", at_most=1.1)


def _neighbours(vectors: np.ndarray) -> list[set[int]]:
    return [set(row[1 : NEIGHBOURS + 1]) for row in np.argsort(-vectors @ vectors.T)]


def _agreement(scratch: Path, texts: list[str], expected: np.ndarray) -> Iterator[Figure]:
    for name, options in FORMS.items():
        summary = coremill.convert(MODEL, scratch / name, **options)
        vectors = coremill.load(summary.path, "fp16").embed(texts, truncate=True)
        found = cosines(vectors, expected)
        kept = [len(a & b) for a, b in zip(_neighbours(vectors), _neighbours(expected), strict=True)]
        yield Figure(f"{name}: size", size_on_disk(summary.path) / 1e6, "MB")
        yield Figure(f"{name}: 1 - mean cosine", 1 - found.mean())
        yield Figure(f"{name}: 1 - lowest cosine", 1 - found.min())
        yield Figure(f"{name}: nearest {NEIGHBOURS} kept", 100 * np.mean(kept) / NEIGHBOURS, "%")


def run(scratch: Path) -> Iterator[Figure]:
    from sentence_transformers import SentenceTransformer

    warnings.simplefilter("ignore", coremill.CoremillWarning)  # a few paragraphs are cut
    reference, path = (
        SentenceTransformer(MODEL, device="cpu"),
        coremill.convert(MODEL, scratch / "bundle").path,
    )
    yield from _speed(coremill.load(path, "portable"), reference.encode)
    texts = _spread(_texts()["sentences"], 200)
    yield from _agreement(scratch, texts, reference.encode(texts))
    yield from _memory(path, scratch)

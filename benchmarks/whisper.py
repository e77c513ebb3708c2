"""Converting whisper-small, and transcribing with whisper-base beside transformers. The weights are real."""

import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import coremill
from benchmarks.convert import plain_copy
from benchmarks.support import processes, recordings
from benchmarks.support.checkpoints import download
from benchmarks.support.figures import Figure
from benchmarks.support.whisper_reference import transformers_whisper
from coremill.media.audio import read_samples
from tests.support.converting import convert_plain

BASE, SMALL, ROUNDS = "openai/whisper-base", "openai/whisper-small", 3
SENTENCE = "The keeper climbed the stairs every evening, and wrote the wind and the weather in a log."


def _converting(scratch: Path) -> Iterator[Figure]:
    model, ours, copies = download(SMALL), [], []
    for _ in range(ROUNDS):
        ours.append(processes.convert_plain(model, "-o", scratch / "small"))
        shutil.rmtree(scratch / "small")
        copies.append(plain_copy(model, scratch / "copy"))
    best, copy = processes.fastest(*ours), processes.fastest(*copies)
    yield Figure("Converting whisper-small", best.seconds, "s")
    yield Figure("Its peak", max(run.peak_mib for run in ours), "MiB", at_most=400)
    yield Figure(
        "Its time over reading, casting and writing its bytes", best.seconds / copy.seconds, at_most=3
    )


def _speech(scratch: Path) -> list[Path]:
    """The shortest and the longest English recording, as the encoder's share differs. Or else a made voice."""
    if english := [path for path in recordings.transcripts() if not path.name.startswith("fleurs")]:
        english.sort(key=lambda path: len(read_samples(path)))
        return [english[0], english[-1]]
    subprocess.run(["espeak-ng", "-w", scratch / "said.wav", SENTENCE], check=True)
    return [scratch / "said.wav"]


def _seconds(work: Callable[..., object], *given: object, **options: object) -> float:
    started = time.perf_counter()
    work(*given, language="en", **options)  # to detect it, transformers would run the encoder twice
    return time.perf_counter() - started


def run(scratch: Path) -> Iterator[Figure]:
    yield from _converting(scratch)
    bundle = coremill.load(convert_plain(BASE, scratch / "base").path, "portable")
    reference = transformers_whisper(BASE)
    for samples in map(read_samples, _speech(scratch)):
        rounds = [
            (_seconds(bundle.transcribe, samples, timestamps=False, vad=False), _seconds(reference, samples))
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(min, zip(*rounds, strict=True))
        name = f"whisper-base on {len(samples) / 16000:.0f} s of speech"
        yield Figure(f"{name}, portable", ours, "s")
        yield Figure(f"{name}, our speed over transformers'", theirs / ours, at_least=1)

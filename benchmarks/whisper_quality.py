"""Word error, word times and long recordings, with real weights on real speech."""

import statistics
import sys
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np

import coremill
from benchmarks.support import recordings
from benchmarks.support.figures import Figure
from benchmarks.support.recordings import word_error, words_of
from benchmarks.support.whisper_reference import transformers_whisper
from coremill.checks.metrics import word_errors
from coremill.media.audio import RATE, read_samples
from coremill.utils.files import size_on_disk
from tests.support.whisperkit_host import WhisperKitHost

LONG_SECONDS, GAPS = 300, (1, 2, 3, 1, 5, 2, 8, 1, 35)
_SENTENCE_WORDS = 4  # a run of this many, lost or added


def _word_starts(name: str, bundle: Path) -> Iterator[Figure]:
    for path, starts in recordings.word_starts().items():
        segments = coremill.load(bundle, "portable").transcribe(path, word_times=True).segments
        ours = [word.start for segment in segments for word in segment.words or ()]
        error = statistics.median(abs(a - b) for a, b in zip(ours, starts, strict=True))
        yield Figure(f"{name}: median error of word starts", error, "s", at_most=0.15)


def _clips(name: str, scratch: Path, published: dict[Path, str]) -> Iterator[Figure]:
    model, clips, said = (
        f"openai/whisper-{name}",
        list(map(read_samples, published)),
        list(published.values()),
    )
    expected = list(map(transformers_whisper(model), clips))
    yield Figure(f"{name}: word error of transformers", usual := word_error(expected, said), "%")
    plain, six = (
        coremill.convert(model, scratch / name, bits=16),
        coremill.convert(model, scratch / f"{name}-6", lut=6),
    )
    for title, summary, engine in (
        ("portable", plain, "portable"),
        ("fp16", plain, "fp16"),
        ("6 bits", six, "portable"),
    ):
        bundle = coremill.load(summary.path, engine)
        texts = [bundle.transcribe(clip, timestamps=False, vad=False).text for clip in clips]
        if title == "portable":
            same = sum(ours == theirs for ours, theirs in zip(texts, expected, strict=True))
            yield Figure(f"{name}: clips with transformers' text", same, at_least=len(clips))
        else:
            yield Figure(
                f"{name}: word error, {title}", word_error(texts, said), "%", at_most=round(usual + 1, 2)
            )
            yield Figure(f"{name}: size, {title}", size_on_disk(summary.path) / 1e6, "MB")
    yield from _word_starts(name, plain.path)


def _whisperkit(scratch: Path, published: dict[Path, str]) -> Iterator[Figure]:
    model = "openai/whisper-tiny"
    folder = coremill.convert(model, scratch / "whisperkit", layout="whisperkit").path
    host, bundle, reference = WhisperKitHost(folder), coremill.load(folder), transformers_whisper(model)
    clips = list(map(read_samples, published))
    same = sum(bundle.decode(host.transcribe(clip)).strip() == reference(clip) for clip in clips)
    yield Figure("tiny: clips with transformers' text, by WhisperKit's ports", same, at_least=len(clips))
    yield from _word_starts("tiny in whisperkit", folder)


def _runs_lost_or_added(said: list[str], heard: list[str]) -> int:
    changes = SequenceMatcher(None, said, heard, autojunk=False).get_opcodes()
    return sum(abs((b - a) - (d - c)) >= _SENTENCE_WORDS for _, a, b, c, d in changes)


def _long_recording(path: Path, published: dict[Path, str]) -> Iterator[Figure]:
    """The clips repeat, so each is compared with the segments of its own time, and of the silence after it."""
    english, parts, said = [each for each in published if not each.name.startswith("fleurs")], [], []
    while sum(map(len, parts)) < LONG_SECONDS * RATE:
        clip, gap = english[len(parts) % len(english)], GAPS[len(parts) % len(GAPS)]
        parts.append(np.pad(read_samples(clip), (0, gap * RATE)))
        said.append(words_of(published[clip]))
    edges, heard = np.cumsum([len(part) for part in parts[:-1]]) / RATE, [list[str]() for _ in parts]
    for segment in coremill.load(path, "portable").transcribe(np.concatenate(parts)).segments:
        heard[np.searchsorted(edges, (segment.start + segment.end) / 2)] += words_of(segment.text)
    error = 100 * sum(map(word_errors, heard, said)) / sum(map(len, said))
    yield Figure(f"{path.name}: word error in five minutes", error, "%")
    runs = sum(map(_runs_lost_or_added, said, heard))
    yield Figure(f"{path.name}: runs of {_SENTENCE_WORDS} words lost or added in those", runs, at_most=0)


def run(scratch: Path) -> Iterator[Figure]:
    if not (published := recordings.transcripts()):
        print(f"Skipped: {recordings.FOLDER} names no recordings.", file=sys.stderr)
        return
    for name in ("tiny", "base"):
        yield from _clips(name, scratch, published)
        yield from _long_recording(scratch / name, published)
    yield from _whisperkit(scratch, published)

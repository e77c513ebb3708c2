"""The voice detector and live transcription, with Whisper's real weights on real speech."""

import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soxr

import coremill
from benchmarks.support import processes, recordings
from benchmarks.support.figures import Figure
from benchmarks.support.recordings import word_error
from coremill import Transcriber, Transcript
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, read_samples
from tests.support.speech import no_speech, room

Clips = list[tuple[Array, str]]  # each with its published transcript
RATES = 16000, 44100, 48000
_HOURS_PIECE = 30 * RATE
_SLIP = 0.5  # seconds by which two passes may differ on a word's end


def with_silence(clips: Clips, decibels: float) -> Array:
    """Each clip, and then a room's noise for twice as long."""
    parts = ((clip, room(2 * len(clip) / RATE, decibels, seed)) for seed, (clip, _) in enumerate(clips))
    return np.concatenate([part for pair in parts for part in pair])


def processor_seconds(bundle: Transcriber, sound: Array, **options: object) -> float:
    started = time.process_time()
    bundle.transcribe(sound, **options)
    return time.process_time() - started


def _files(name: str, bundle: Transcriber, english: Clips) -> Iterator[Figure]:
    words = len(bundle.transcribe(np.concatenate([no_speech(60, seed) for seed in range(10)])).text.split())
    yield Figure(f"{name}: words in ten minutes of noise, hum, tones and music", words, at_most=0)
    said = " ".join(text for _, text in english)
    most = None
    for decibels in (0, -30):
        sound = np.concatenate(
            [clip * 10 ** (index % 2 * decibels / 20) for index, (clip, _) in enumerate(english)]
        )
        error = word_error([bundle.transcribe(sound).text], [said])
        yield Figure(
            f"{name}: word error in English, with every other clip at {decibels} dB", error, "%", most
        )
        most = round(error + 2, 2)
    for decibels in (-60, -45):
        sound = with_silence(english * 2, decibels)
        share = processor_seconds(bundle, sound) / processor_seconds(bundle, sound, vad=False)
        yield Figure(
            f"{name}: time for two-thirds silence at {decibels} dB, over that with no detector", share
        )


def sentence_ends(transcript: Transcript) -> list[float]:
    words = (word for segment in transcript.segments for word in segment.words)
    return [word.end for word in words if re.search(r'(?<!Mr)[.?!。]"?$', word.text)]


def _live(name: str, bundle: Transcriber, clips: Clips) -> Iterator[Figure]:
    """The pieces last up to 0.2 s. The lag is what a caller would have had, had they come in real time.

    Sentences end where they do in the file's transcript, so a stop that the live text lacks or adds cannot help it.
    """
    said = [text for _, text in clips]
    files = [bundle.transcribe(clip, word_times=True) for clip, _ in clips]
    on_files = word_error([each.text for each in files], said)
    yield Figure(f"{name}: word error on files", on_files, "%")
    delays, worst_lag = [], 0.0
    for rate in RATES:
        random, texts = np.random.default_rng(rate), []
        for (clip, _), ends in zip(clips, map(sentence_ends, files), strict=True):
            sound = soxr.resample(np.concatenate([clip, room(2, -70)]), RATE, rate)
            live, fed, lag = bundle.listen(rate), 0, 0.0
            while fed < len(sound):
                piece, started = sound[fed : fed + random.integers(1, rate // 5)], time.perf_counter()
                fed += len(piece)
                for segment in live.feed(piece):
                    delays += [fed / rate - end for end in ends if end <= segment.end + _SLIP]
                    ends = [end for end in ends if end > segment.end + _SLIP]
                lag = max(0, lag - len(piece) / rate) + time.perf_counter() - started
                worst_lag = max(worst_lag, lag)
            texts.append(live.finish().text)
            delays += [np.inf] * len(ends)
        yield Figure(
            f"{name}: word error live at {rate} Hz", word_error(texts, said), "%", round(on_files + 2, 2)
        )
    yield Figure(f"{name}: the most sound after a sentence until it is final", max(delays), "s", at_most=1.5)
    yield Figure(f"{name}: the median of that", statistics.median(delays), "s")
    yield Figure(f"{name}: those within 1.5 s, of {len(delays)}", sum(delay <= 1.5 for delay in delays))
    yield Figure(f"{name}: the worst lag behind real time", worst_lag, "s")


def _listen_for(bundle: str, minutes: str) -> None:
    """Run in a process of its own. Large pieces leave one partial pass for each, which makes an hour affordable."""
    sound = with_silence([(read_samples(path), "") for path in recordings.transcripts()][:5], -60)
    live = coremill.load(bundle, "portable").listen()
    for start in range(0, int(minutes) * 60 * RATE, _HOURS_PIECE):
        live.feed(sound.take(np.arange(start, start + _HOURS_PIECE), mode="wrap"))
    assert len(live.finish().segments) > int(minutes)


def run(scratch: Path) -> Iterator[Figure]:
    if not (published := recordings.transcripts()):
        print(f"Skipped: {recordings.FOLDER} names no recordings.", file=sys.stderr)
        return
    clips = [(read_samples(path), text) for path, text in published.items()]
    english = [
        clip for clip, path in zip(clips, published, strict=True) if not path.name.startswith("fleurs")
    ]
    for name in ("tiny", "base"):
        bundle = coremill.load(coremill.convert(f"openai/whisper-{name}", scratch / name).path, "portable")
        yield from _files(name, bundle, english)
        yield from _live(name, bundle, clips)
    short, long = (
        processes.python("-m", __name__, scratch / "tiny", minutes).peak_mib for minutes in (6, 60)
    )
    yield Figure("tiny: peak memory in an hour live, over that in 6 minutes", long / short, at_most=1.1)


if __name__ == "__main__":
    _listen_for(*sys.argv[1:])

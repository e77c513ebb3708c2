"""Random checkpoints of the true shapes of Plapre Pico, its codec, its vocoder and WavLM: converting, and sound."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import coremill
from benchmarks.speech import save_pico
from benchmarks.support import processes
from benchmarks.support.figures import Figure
from coremill.pipelines.plapre.check.reference import Hift, Kanade
from tests.support.sound import RATE, TRUE, recording, save_sound, some_codes, some_voice

ROUNDS = 2
_ENCODE = "import sys, coremill; coremill.load(sys.argv[1], 'portable').encode_voice(sys.argv[2])"


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _against_torch(path: Path, sources: dict[str, Path]) -> Iterator[Figure]:
    """The reference is that of `verify`: eager fp32 on the whole utterance, with its weight norms folded in."""
    bundle, voice = coremill.load(path, "portable"), some_voice()
    codec, vocoder = Kanade(sources["codec"]), Hift(sources["vocoder"])

    @torch.inference_mode()
    def reference(codes: np.ndarray) -> None:
        mel = codec.mel(torch.from_numpy(codes), torch.from_numpy(voice))
        vocoder.sound(mel, vocoder.source(vocoder.pitch(mel), torch.randn(480 * len(mel))))

    for count in (75, 500):
        codes = some_codes(count)
        works = (
            lambda codes=codes: bundle.synthesize(codes, speaker=voice),
            lambda codes=codes: reference(codes),
        )
        ours, theirs = np.min([[_seconds(work) for work in works] for _ in range(ROUNDS)], axis=0)
        yield Figure(f"{count} indices ({count // 25} s) to sound, portable", ours, "s")
        yield Figure(f"{count} indices to sound, torch", theirs, "s")
        yield Figure(f"{count} indices: portable's time over torch's", ours / theirs, at_most=1.5)


def run(scratch: Path) -> Iterator[Figure]:
    sources, bundle = save_sound(scratch, TRUE), scratch / "bundle"
    flags = [f"--{name.replace('_', '-')}={folder}" for name, folder in sources.items()]
    converted = processes.convert_plain(save_pico(scratch / "pico"), "-o", bundle, *flags)
    yield Figure("Converting all four: time", converted.seconds, "s")
    yield Figure("Converting all four: peak memory", converted.peak_mib, "MiB", at_most=400)
    for name in ("codec", "pitch", "vocoder", "voice"):
        size = sum(file.stat().st_size for file in (bundle / f"{name}.mlpackage").rglob("*"))
        yield Figure(f"{name}.mlpackage", size / 1e6, "MB")
    yield from _against_torch(bundle, sources)
    (file := scratch / "voice.wav").write_bytes(coremill.encode_sound(recording(10 * RATE), RATE))
    encoded = processes.python("-c", _ENCODE, bundle, file)
    yield Figure("A voice from 10 s, as a process: time", encoded.seconds, "s")
    yield Figure("A voice from 10 s, as a process: peak memory", encoded.peak_mib, "MiB")

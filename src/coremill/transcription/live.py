"""Transcribe sound while it arrives."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import soxr

from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.media.audio import RATE
from coremill.transcription.stretches import CUT_WITHIN, Stretch, StretchFinder
from coremill.transcription.transcript import Segment, Transcript, transcript_of

_MOST_CHANNELS = 8


class Listener(Protocol):
    """One model's way through speech that is still going on."""

    interval: int  # the samples between two partial passes
    longest: int  # the most samples that a stretch may have

    def revise(self, stretch: Stretch) -> tuple[list[Segment], str]:
        """Run a partial pass over an unfinished stretch. Returns what became final, and the text after that."""

    def close(self, stretches: Sequence[Stretch]) -> Iterator[Segment]:
        """Yield the remaining text of finished stretches. Only the first can have been revised."""


def _mono(samples: Array) -> Array:
    values = np.asarray(samples)
    has_channels = values.ndim == 2 and 1 <= values.shape[1] <= _MOST_CHANNELS
    if not (values.ndim == 1 or has_channels) or not (values.dtype.kind == "f" or values.dtype == np.int16):
        raise CoremillError(
            f"The samples are {values.dtype} {list(values.shape)}. Give floats or int16, flat or as [frames, channels]."
        )
    floats = values.astype(np.float32) / np.float32(32768 if values.dtype == np.int16 else 1)
    if not np.isfinite(floats).all():
        raise CoremillError("The samples hold NaN or infinity. Give numbers from -1 to 1.")
    return floats.mean(axis=1) if has_channels else floats


class LiveTranscription:
    """A transcription of sound that is still arriving. `Transcriber.listen` starts one. Thread-safe.

    Attributes:
        partial: The text after the final segments, which may still change.
    """

    def __init__(
        self,
        listener: Listener,
        finder: StretchFinder,
        sample_rate: int,
        keep_up: bool,
        engine: str,
        route: str | None,
    ) -> None:
        self.partial = ""
        self._listener = listener
        self._finder = finder
        self._sample_rate = sample_rate
        self._keeps_up = keep_up
        self._engine = engine
        self._route = route
        self._resampler = None if sample_rate == RATE else soxr.ResampleStream(sample_rate, RATE, 1)
        self._peak = 1.0
        self._ended: list[Stretch] = []  # whose text is not final yet
        self._segments: list[Segment] = []
        self._returned = 0  # how many of those `feed` has returned
        self._revised = 0  # the place of the last partial pass
        self._lag = 0.0  # the seconds by which the work so far outlasted the sound that came since
        self._has_finished = False
        self._lock = threading.Lock()

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The final segments so far. They never change."""
        return tuple(self._segments)

    def feed(self, samples: Array) -> list[Segment]:
        """Take the next piece of sound, of any length, and return the segments that became final.

        It runs the model, so call it from a thread of your own, and not from a sound card's callback.

        Args:
            samples: Floats from -1 to 1, or int16. [frames, channels] is mixed down.

        Raises:
            CoremillError: The samples are not valid, and none was taken. Or `finish` was called before.
        """
        mono = _mono(samples)
        with self._lock:
            if self._has_finished:
                raise CoremillError("This transcription has finished. Call `listen` to start another.")
            started = time.perf_counter()
            self._lag = max(0, self._lag - len(mono) / self._sample_rate)
            self._peak = float(np.abs(mono).max(initial=self._peak))  # as on the 16-bit scale
            mono = mono / np.float32(self._peak)
            self._finder.add(self._resampler.resample_chunk(mono) if self._resampler else mono)
            self._read(is_last=False)
            if self._keeps_up and not self._lag:
                self._revise()
            self._lag += time.perf_counter() - started
            new, self._returned = self._segments[self._returned :], len(self._segments)
            return new

    def finish(self) -> Transcript:
        """End the sound, make the rest of the text final, and return the whole transcript."""
        with self._lock:
            if self._resampler and not self._has_finished:
                self._finder.add(self._resampler.resample_chunk(np.empty(0, np.float32), last=True))
            self._has_finished = True
            self._read(is_last=True)
            transcript = transcript_of("The audio", self._segments, self._finder.position, self._engine)
            return replace(transcript, route=self._route)

    def _read(self, is_last: bool) -> None:
        for ended in self._finder.read(is_last):
            self._ended += ended
            if not self._keeps_up:
                self._close()
                self._revise()
        self._close()  # those that piled up share windows

    def _close(self) -> None:
        if self._ended:
            # Nothing changes until all are done, so after an interrupt `finish` still has them.
            self._segments += list(self._listener.close(self._ended))
            self._ended, self.partial = [], ""

    def _revise(self) -> None:
        stretch, listener = self._finder.unfinished, self._listener
        if stretch is None or self._has_finished:
            self.partial = ""
            return
        # What a pass hears must stay in this stretch, if it is cut for its length.
        if len(stretch.samples) >= max(listener.longest - CUT_WITHIN, listener.longest // 2):
            return
        if stretch.end - max(self._revised, stretch.onset) >= listener.interval:
            final, self.partial = listener.revise(stretch)
            self._segments += final
            self._revised = stretch.end

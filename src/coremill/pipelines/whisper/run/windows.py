"""Slide a window over all of a recording, by the timestamps that Whisper writes, as OpenAI's decoder does."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from coremill.formats.tensors import Array
from coremill.media.audio import RATE, cut_at_pause
from coremill.pipelines.whisper.run.reader import Heard, WindowReader
from coremill.transcription.transcript import Segment


class _Unheard:
    """A buffer of the samples from `start` on, which holds little more than a window."""

    def __init__(self, blocks: Iterator[Array], window: int) -> None:
        self._blocks = blocks
        self._window = window
        self.samples = np.empty(0, np.float32)
        self.start = 0
        self.advance(0)

    def advance(self, count: int) -> None:
        self.samples = self.samples[count:]
        self.start = self.start + count
        while len(self.samples) <= self._window + RATE and (block := next(self._blocks, None)) is not None:
            self.samples = np.concatenate([self.samples, block])

    def window(self, has_times: bool) -> Array:
        """Return the next window. Without timestamps to resume from, it ends at a pause."""
        if has_times or len(self.samples) <= self._window:
            return self.samples[: self._window]
        return cut_at_pause(self.samples, min(self._window, len(self.samples) - RATE // 2))[0]


def _finished(heard: Heard) -> Heard:
    """Leave out what the next window hears again: an unfinished last part, and the sound after a cut reply."""
    parts, length = heard.parts, heard.length
    if len(parts) > 1 and not parts[-1].is_closed:
        parts, length = parts[:-1], parts[-2].span[1]
    elif parts and parts[-1].is_closed and heard.reply.stop_reason != "eos":
        length = parts[-1].span[1]
    return replace(heard, parts=[part for part in parts if part.span[0] < length], length=length)


def sliding_segments(
    reader: WindowReader, blocks: Iterator[Array], reached: Callable[[int], None]
) -> Iterator[Segment]:
    """Transcribe blocks of 16 kHz samples. The language of the first window with speech holds for all."""
    unheard, language = _Unheard(blocks, reader.recipe.window_samples), reader.language
    while len(unheard.samples):
        reached(unheard.start)
        window = unheard.window(reader.options.timestamps)
        heard = reader.hear(reader.prompt(reader.encode(window), language), len(window))
        if heard:
            heard, language = _finished(heard), heard.prompt.language
            yield from (segment.shifted(unheard.start / RATE) for segment in reader.segments(heard))
        unheard.advance(heard.length if heard else len(window))

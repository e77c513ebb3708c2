"""The sound track of an M4A, a WebM or a video, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
import numpy as np

from coremill.errors import CoremillError, warn
from coremill.formats.tensors import Array

# FFmpeg also reads playlists, which name other files and URLs.
_ONLY_THIS_FILE = {
    "format_whitelist": "mov,matroska,aac,caf,asf,amr,avi,mpegts",
    "protocol_whitelist": "none",
}
_LEAST_GAP, _MOST_GAPS = 0.1, 3600  # seconds

Blocks = Iterator[tuple[int, Array]]  # each a rate, and float32 [frames, channels]


def _as_floats(frames: Iterator[Any]) -> Iterator[tuple[float | None, int, Array]]:
    """Each frame's time, rate and samples. A track may change its form on the way."""
    converters: dict[tuple[object, ...], Any] = {}
    for frame in frames:
        form = frame.format.name, frame.layout.name, frame.rate
        if form not in converters:
            converters = {form: av.AudioResampler("flt")}
        for converted in converters[form].resample(frame):
            yield frame.time, frame.rate, converted.to_ndarray().reshape(converted.samples, -1)


def _blocks(name: str, container: Any, track: Any) -> Blocks:
    """A track that starts late or has gaps is filled with silence, so that times are the video's."""
    origin, done, filled = (container.start_time or 0) / av.time_base, 0.0, 0.0
    try:
        for time, rate, block in _as_floats(container.decode(track)):
            if time is not None and (gap := time - origin - done) > _LEAST_GAP:
                if (filled := filled + gap) > _MOST_GAPS:
                    raise CoremillError(
                        f"{name} is damaged after {done:.1f} s (its times jump). Save it again."
                    )
                for start in range(0, count := round(gap * rate), rate):
                    yield rate, np.zeros((min(rate, count - start), 1), np.float32)
                done += gap
            yield rate, block
            done += len(block) / rate
    except av.FFmpegError as error:
        raise CoremillError(
            f"{name} is damaged after {done:.1f} s ({error.strerror}). Copy it again."
        ) from None
    is_stated = container.format.name != "aac"  # there it is guessed from the first frames
    if done and is_stated and done < 0.9 * _seconds(container, track) - _LEAST_GAP:
        warn(f"{name} has sound for {done:.1f} s, which is less than it says. It may be cut off.")


def _seconds(container: Any, track: Any) -> float:
    return float(
        track.duration * track.time_base if track.duration else (container.duration or 0) / av.time_base
    )


@contextmanager
def open_track(name: str, file: IO[bytes]) -> Iterator[tuple[float, Blocks] | None]:
    """Its stated length and its samples. None if it is no such container."""
    try:
        container = av.open(file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="replace")
    except (av.FFmpegError, OSError):
        yield None
        return
    with container:
        if not (tracks := [track for track in container.streams.audio if track.codec_context]):
            raise CoremillError(f"{name} has no sound track that FFmpeg can decode.")
        track = max(tracks, key=lambda each: bool(each.disposition & av.stream.Disposition.default))
        yield _seconds(container, track), _blocks(name, container, track)

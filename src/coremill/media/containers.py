"""Decode the sound tracks of an M4A, a WebM or a video, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np

from coremill.errors import CoremillError, OptionError, warn
from coremill.formats.tensors import Array
from coremill.utils.files import open_input

# FFmpeg also reads playlists, which name other files and URLs.
_ONLY_THIS_FILE = {
    "format_whitelist": "mov,matroska,aac,caf,asf,amr,avi,mpegts",
    "protocol_whitelist": "none",
}
_LEAST_GAP, _MOST_GAPS = 0.1, 3600  # seconds
_SLACK = 0.25  # seconds by which a whole file may fall short of its stated length
_MOST_TRACKS = 16


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with (
        open_input(path) as file,
        av.open(file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="replace") as container,
    ):
        yield container


def find_tracks(name: str, path: Path, chosen: int | None) -> tuple[float, list[int], bool] | None:
    """Return the stated length, the indices of the tracks to mix, and whether any holds floats.

    Returns None for a file that is no such container. `chosen` is one track, counted from 1.
    """
    try:
        with _open(path) as container:
            tracks = [track for track in container.streams.audio if track.codec_context]
            languages = [track.language or "und" for track in tracks]
            if not tracks:
                raise CoremillError(f"{name} has no sound track that FFmpeg can decode.")
            # Tracks in different languages are dubs, which must not be heard at once.
            must_choose = len(set(languages) - {"und"}) > 1 or len(tracks) > _MOST_TRACKS
            if (chosen or 0) > len(tracks) or (must_choose and not chosen):
                listed = ", ".join(f"{number} ({each})" for number, each in enumerate(languages, 1))
                raise OptionError(f"{name} has the sound tracks {listed}. Choose one with `track`.", "track")
            tracks = [tracks[chosen - 1]] if chosen else tracks
            has_floats = any(track.codec_context.name.startswith("pcm_f") for track in tracks)
            return (container.duration or 0) / av.time_base, [track.index for track in tracks], has_floats
    except (av.FFmpegError, OSError):
        return None


def _frames(name: str, container: Any, track: Any) -> Iterator[Any]:
    """Yield the frames that can be decoded, and warn if some of the file is damaged or missing."""
    origin = (container.start_time or 0) / av.time_base
    reached, damage = 0.0, None
    try:
        for packet in container.demux():  # all tracks, as the stated length is the longest one's
            if packet.pts is not None:
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                reached = max(reached, end - origin)
            try:
                yield from packet.decode() if packet.stream is track else ()
            except av.FFmpegError as error:
                damage = damage or f"{reached:.1f} s ({error.strerror})"
    except av.FFmpegError as error:
        damage = damage or f"{reached:.1f} s ({error.strerror})"
    is_stated = container.format.name not in ("aac", "amr")  # there it is guessed from the first frames
    if damage:
        warn(f"{name} is damaged at {damage}, so some of its sound is missing.")
    elif is_stated and reached + max(origin, 0) < (container.duration or 0) / av.time_base - _SLACK:
        warn(f"{name} ends after {reached:.1f} s, sooner than it says. It may be cut off.")


def decode_track(name: str, path: Path, index: int) -> Iterator[tuple[int, Array]]:
    """Yield a track as rates and float32 [frames, channels]. Gaps are filled, so that times are the video's."""
    with _open(path) as container:
        origin = (container.start_time or 0) / av.time_base
        done = filled = 0.0
        converters: dict[tuple[object, ...], Any] = {}  # a track may change its form on the way
        for frame in _frames(name, container, container.streams[index]):
            rate = frame.rate
            gap = 0 if frame.time is None else frame.time - origin - done
            if gap > _LEAST_GAP:
                filled += gap
                if filled > _MOST_GAPS:
                    raise CoremillError(
                        f"{name} is damaged after {done:.1f} s (its times jump). Save it again."
                    )
                count = round(gap * rate)
                for start in range(0, count, rate):
                    yield rate, np.zeros((min(rate, count - start), 1), np.float32)
                done += gap
            form = (frame.format.name, frame.layout.name, rate)
            if form not in converters:
                converters = {form: av.AudioResampler("flt")}
            for converted in converters[form].resample(frame):
                yield rate, converted.to_ndarray().reshape(converted.samples, -1)
                done += converted.samples / rate

"""The files that a phone makes: M4A, WebM, video, HEIC and PDF."""

import socket
import sys
import warnings
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soxr
from PIL import Image

import coremill
from coremill.media import images
from coremill.media.audio import read_samples
from coremill.media.images import read_page, read_pages
from tests.support.commands import assert_refused, run
from tests.support.speech import RATE

HEIC = Path(__file__).parent / "on-its-side.heic"  # 96 by 64, red at the top left, to be turned right
TIME = np.arange(3 * RATE) / RATE
SWEEP = (0.4 * np.sin(2 * np.pi * (200 + 150 * TIME) * TIME)).astype(np.float32)


def save_track(path, codec, rate=48000, layout="stereo", delay=None, options=None, sound=SWEEP):
    """With a `delay`, it is a video whose sound starts that many seconds late."""
    with av.open(path, "w", options=options) as container:
        video = None if delay is None else container.add_stream("mpeg4", 5, width=32, height=32)
        audio = None if codec is None else container.add_stream(codec, rate, layout=layout)
        for _ in range(20 if video else 0):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        if audio:
            planes = np.tile(soxr.resample(sound, RATE, rate), (audio.channels, 1))
            frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
            frame.rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round((delay or 0) * rate)
            container.mux([*audio.encode(frame), *audio.encode()])
    return path


def assert_is_the_sweep(samples, start=0, slack=0):
    errors = [
        np.std(samples[at + 2000 : at + 40000] - SWEEP[2000:40000]) for at in range(start, start + slack + 1)
    ]
    assert min(errors) < 0.02 and 0 <= len(samples) - start - len(SWEEP) + 2 < 0.07 * RATE


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("memo.m4a", "aac", 48000, "mono"),
        ("lossless.m4a", "alac", 44100, "stereo"),
        ("raw.aac", "aac", 32000, "stereo"),
        ("call.webm", "libopus", 48000, "stereo"),
    ],
)
def test_each_container_gives_the_same_sound(tmp_path, name, codec, rate, layout):
    path = save_track(tmp_path / name, codec, rate, layout).rename(tmp_path / "told-by-content.wav")
    assert_is_the_sweep(read_samples(path), 512 * (name == "raw.aac"))  # it cannot state its encoder's delay
    np.testing.assert_array_equal(read_samples(path.read_bytes()), read_samples(path))


def test_a_videos_sound_keeps_the_videos_times(tmp_path, whisper_bundle):
    samples = read_samples(path := save_track(tmp_path / "a.mov", "aac", 32000, delay=1))
    assert_is_the_sweep(samples, RATE - 20, slack=40)
    (result,) = run("transcribe", whisper_bundle, path, "--max-tokens=1", "--no-fallback", "--json").json
    assert result["duration"] == len(samples) / RATE
    with pytest.raises(coremill.CoremillError, match="no sound track"):
        read_samples(save_track(tmp_path / "mute.mp4", None, delay=0))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {}), ("a.m4a", "aac", {"movflags": "faststart"}), ("a.webm", "libopus", {})],
)
def test_a_cut_off_file_is_never_passed_off_as_whole(tmp_path, name, codec, options):
    data = save_track(tmp_path / name, codec, options=options).read_bytes()
    with warnings.catch_warnings(action="error"), pytest.raises(Exception, match=r"damaged|cut off"):
        read_samples(data[: len(data) // 2])


@pytest.mark.parametrize(("name", "options"), [("a.mkv", {}), ("a.m4a", {"movflags": "faststart"})])
def test_a_container_with_a_damaged_end_gives_what_is_there(tmp_path, name, options):
    data = save_track(tmp_path / name, "aac", options=options, sound=np.tile(SWEEP, 5)).read_bytes()
    kept = len(data) * 95 // 100
    for damaged in (data[:kept], data[:kept] + b"\xff" * (len(data) - kept)):
        with pytest.warns(coremill.CoremillWarning, match="damaged at|cut off"):
            assert 10 * RATE < len(read_samples(damaged)) < 15 * RATE


def save_two_tracks(path, languages):
    with av.open(path, "w") as container:
        tracks = [container.add_stream("pcm_s16le", RATE, layout="mono") for _ in languages]
        for track, language in zip(tracks, languages, strict=True):
            track.metadata["language"] = language
        for track, sound in zip(tracks, (0 * SWEEP[:RATE], SWEEP), strict=True):
            frame = av.AudioFrame.from_ndarray(sound[None], "fltp", "mono")
            frame.rate, frame.pts = RATE, 0
            container.mux([*track.encode(frame), *track.encode()])
    return path


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_sound_tracks_are_mixed_unless_they_are_dubs(tmp_path, whisper_bundle):
    screen = save_two_tracks(tmp_path / "screen.mkv", ["eng", "und"])
    np.testing.assert_allclose(read_samples(screen), SWEEP / 2, atol=1e-4)
    asked = (
        "transcribe",
        whisper_bundle,
        save_two_tracks(tmp_path / "film.mkv", ["eng", "dan"]),
        "--max-tokens=1",
    )
    assert_refused(run(*asked), "1 (eng), 2 (dan)", "--track")
    assert [run(*asked, "--track", n, "--no-fallback", "--json").json[0]["duration"] for n in (1, 2)] == [
        1,
        3,
    ]


@pytest.mark.parametrize("before", [b"\xef\xbb\xbf", b"\r\n"])
def test_a_pdf_may_have_bytes_before_its_header(tmp_path, before):
    Image.new("RGB", (100, 50), "red").save(path := tmp_path / "a.pdf", resolution=200)
    assert read_page(before + path.read_bytes()).picture == read_page(path).picture


def test_a_playlist_opens_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (
            save_track(tmp_path / "a.aac", "aac"),
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.aac",
        ):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST\n".encode()
            for tag in (b"", b"ID3\3\0\0\0\0\0\0"):  # with a tag, it gets as far as FFmpeg
                with pytest.raises(coremill.CoremillError, match="damaged"):
                    read_samples(tag + playlist)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_heic_is_turned_upright():
    picture = np.asarray(read_page(HEIC).picture).astype(int)
    assert picture.shape == (96, 64, 3)
    assert np.abs(picture[:40, 40:] - (200, 30, 30)).max() < 12 and picture[:, :24].min() > 245
    with pytest.raises(coremill.CoremillError, match=r"damaged|not an image"):
        read_page(HEIC.read_bytes()[:-200])


def test_each_page_of_a_pdf_is_read(tmp_path, qwen_bundle, monkeypatch):
    first, second = Image.new("RGB", (100, 50), "red"), Image.new("RGB", (50, 100), "blue")
    first.save(path := tmp_path / "a.pdf", save_all=True, append_images=[second], resolution=200)
    pages = list(read_pages(path))
    assert [page.name for page in pages] == [f"{path}, page {n}" for n in (1, 2)]
    for page, drawn in zip(pages, (first, second), strict=True):
        np.testing.assert_allclose(np.asarray(page.picture, int), np.asarray(drawn), atol=3)
    assert [
        page["page"] for page in run("ocr", qwen_bundle, path, "--prompt=Hi", "--max-tokens=1", "--json").json
    ] == [1, 2]
    monkeypatch.setattr(images, "MAX_PIXELS", 2000)  # a poster is drawn smaller
    assert all(0 < page.picture.width * page.picture.height <= 2000 for page in read_pages(path))


def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch):
    memo = save_track(tmp_path / "a.m4a", "aac")
    for name in ("av", "pi_heif", "pypdfium2"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("containers", "pdf"):
        monkeypatch.delitem(sys.modules, f"coremill.media.{name}", raising=False)
    for read, source in ((read_samples, memo), (read_page, HEIC), (read_page, b"%PDF-1.7")):
        with pytest.raises(coremill.UnsupportedError, match=r"coremill\[media\]"):
            read(source)

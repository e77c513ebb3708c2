"""The adapters for files and buffers, compiled against a stand-in for AVFAudio whose files are at 48 kHz."""

import json
from functools import partial

import pytest

from tests.swift.conftest import ROOT

HERE, LIBRARY = ROOT / "tests/swift/audio", ROOT / "swift/Sources/CoreMill"
FRAMES, END_OF_FILE = 480_000, -39


@pytest.fixture(scope="module")
def read(execute, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    names = "Media/AudioFile", "Media/AudioBuffer", "Transcription/AudioAdapters", "CoreMillError"
    sources = HERE / "main.swift", *(LIBRARY / f"{name}.swift" for name in names)
    for arguments in (
        ("-emit-module", "-emit-library", "-static", "-module-name", "AVFAudio", HERE / "AVFAudio.swift"),
        ("-I.", "-L.", "-lAVFAudio", "-o", "read", *sources),
    ):
        built = execute("swiftc", "-swift-version", 6, "-warnings-as-errors", *arguments, cwd=folder)
        assert built.status == 0, built.err
    return partial(execute, folder / "read")


@pytest.mark.parametrize(
    ("claimed", "error"),
    [(FRAMES, None), (FRAMES, 0), (FRAMES + 2000, 0), (FRAMES // 2, 0), (2 * FRAMES, END_OF_FILE)],
)
def test_a_file_is_read_in_pieces_to_its_real_end(read, claimed, error):
    found = json.loads(read(claimed, FRAMES, error).out)
    assert (found["count"], found["in_order"]) == (FRAMES // 3, True)
    assert found["buffered"] < FRAMES // 10


def test_a_failure_well_before_the_end_is_no_end(read):
    finished = read(2 * FRAMES, FRAMES, 0)
    assert finished.status == 2 and "Cannot read /sound.mp3" in finished.out


def test_a_file_is_transcribed_by_its_url(read):
    assert read("/sound.mp3").out == "16000\n" and "Cannot read /other.mp3" in read("/other.mp3").out


def test_a_buffer_is_mixed_down_and_keeps_its_rate(read):
    assert list(map(json.loads, read("buffers").out.splitlines())) == [[[0.5, -0.25], 44100]] * 2

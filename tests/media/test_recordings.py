"""Sound files of every kind, and where long ones are cut."""

import shutil
import subprocess
import warnings

import numpy as np
import pytest
import soundfile
import soxr

import coremill
from coremill.media.audio import open_recording, read_samples, split_at_pauses
from coremill.media.log_mel import log_mel
from coremill.pipelines.qwen3_asr.recipe import FEATURES
from tests.support.speech import RATE, clip

FORMS = [
    ("wav", "PCM_U8", 22050, 1),
    ("wav", "PCM_16", 44100, 2),
    ("wav", "PCM_24", 96000, 6),
    ("wav", "FLOAT", 16000, 1),
    ("flac", "PCM_16", 48000, 2),
    ("ogg", "VORBIS", 44100, 2),
    ("ogg", "OPUS", 48000, 1),
    ("mp3", "MPEG_LAYER_III", 44100, 2),
    ("mp3", "MPEG_LAYER_III", 22050, 1),
    ("wav", "PCM_16", 8000, 1),
]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_the_same_speech_gives_nearly_the_same_features_in_every_form(tmp_path):
    sentence = "The keeper climbed the stairs every evening, and wrote the wind and the weather in a log."
    subprocess.run(["espeak-ng", "-w", tmp_path / "said.wav", sentence], check=True)
    speech, own_rate = soundfile.read(tmp_path / "said.wav")
    expected = log_mel(soxr.resample(speech, own_rate, RATE), 128, FEATURES)
    for suffix, subtype, rate, channels in FORMS:
        path = tmp_path / f"{subtype}-{rate}.{suffix}"
        soundfile.write(
            path, np.tile(soxr.resample(speech, own_rate, rate)[:, None], channels), rate, subtype
        )
        features = log_mel(read_samples(path), 128, FEATURES)
        assert features.shape == expected.shape
        heard = expected > expected.max() - 1  # the top 40 dB: lossy codecs and 8 bits put noise under that
        heard[90:] &= rate >= RATE  # 8 kHz holds only the lower bands
        assert np.abs(features - expected)[heard].mean() < 0.025, path.name  # 1 dB


def test_an_mp3_read_in_blocks_equals_one_read_whole(tmp_path):
    soundfile.write(tmp_path / "a.mp3", clip(20) / 2, RATE, bitrate_mode="VARIABLE", compression_level=0.8)
    whole = soundfile.read(tmp_path / "a.mp3", dtype="float32")[0]
    np.testing.assert_allclose(
        read_samples((tmp_path / "a.mp3").rename(tmp_path / "a.raw")), whole, atol=1e-6
    )


def test_channels_are_mixed_and_resampled_without_seams(tmp_path):
    left = clip(20)
    soundfile.write(tmp_path / "a.wav", np.stack([left, np.zeros_like(left)], 1), 44100, "FLOAT")
    np.testing.assert_allclose(
        read_samples(tmp_path / "a.wav"), soxr.resample(left / 2, 44100, RATE), atol=1e-5
    )


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "RF64", "W64", "AU", "FLAC", "MP3"])
def test_a_file_that_was_cut_off_gives_what_is_there_and_a_warning(tmp_path, kind):
    soundfile.write(tmp_path / "a", clip(20) / 2, RATE, format=kind)
    data = (tmp_path / "a").read_bytes()
    with warnings.catch_warnings(action="error"):
        whole = read_samples(data)
    with pytest.warns(coremill.CoremillWarning, match=r"ends after 1[89]\.\d s"):
        part = read_samples(data[: len(data) * 95 // 100])
    assert len(part) > 18 * RATE and np.array_equal(part, whole[: len(part)])


@pytest.mark.parametrize("scale", [3, 32768])
def test_floats_that_pass_1_are_scaled_by_their_peak(tmp_path, scale):
    samples = clip(5) / np.abs(clip(5)).max()
    soundfile.write(tmp_path / "a.wav", samples * scale, RATE, "FLOAT")
    for source in (tmp_path / "a.wav", samples * scale):
        np.testing.assert_allclose(read_samples(source), samples, atol=1e-6)


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg"])
def test_a_stream_that_the_decoder_leaves_half_read_is_never_passed_off_as_whole(name, tmp_path):
    path, parts = tmp_path / name, []
    for seconds in (7, 6):
        soundfile.write(path, clip(seconds) / 2, RATE)
        parts.append(path.read_bytes())
    with warnings.catch_warnings(action="error"):
        assert len(read_samples(path)) == 6 * RATE
    path.write_bytes(b"".join(parts))
    with pytest.raises(coremill.UnsupportedError, match=r"goes on past 7\.0 s"):
        read_samples(path)
    path.write_bytes(parts[0][: len(parts[0]) * 2 // 3])
    with pytest.warns(coremill.CoremillWarning, match="may be cut off"):
        read_samples(path)


@pytest.mark.parametrize(
    "samples", [np.zeros(0), np.zeros((2, 900)), np.zeros(900, np.int16), np.full(9, np.nan)]
)
def test_bad_arrays_are_refused(samples):
    with pytest.raises(coremill.CoremillError, match="The audio"):
        read_samples(samples)


def test_cuts_fall_in_pauses_and_lose_nothing():
    samples = clip(30.2)
    for pause in (7.3, 15.0, 22.6):
        samples[round(pause * RATE) : round((pause + 0.15) * RATE)] = 0
    pieces = list(split_at_pauses(np.array_split(samples, 23), 10 * RATE))
    assert np.array_equal(np.concatenate(pieces), samples)
    np.testing.assert_allclose(
        np.cumsum([len(piece) for piece in pieces]) / RATE, [7.4, 15.1, 22.7, 30.2], atol=0.01
    )


@pytest.mark.parametrize("length", [RATE, RATE + 1, RATE + 7999, RATE + 8000, 5 * RATE + 1])
def test_no_piece_is_too_long_or_a_scrap(length):
    lengths = [len(piece) for piece in split_at_pauses([np.zeros(length, np.float32)], RATE)]
    assert sum(lengths) == length and max(lengths) <= RATE and min(lengths) >= RATE // 4


def test_a_file_is_read_no_further_than_the_piece_in_hand(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(120 * RATE), RATE)
    with open_recording(tmp_path / "a.wav") as recording:
        next(split_at_pauses(recording.blocks, 10 * RATE))
        assert sum(map(len, recording.blocks)) >= 105 * RATE


@pytest.mark.parametrize("stated", [0, 1])
def test_a_wav_that_goes_on_past_its_header_is_refused_and_one_with_tags_is_not(tmp_path, stated):
    soundfile.write(path := tmp_path / "a.wav", clip(10) / 2, RATE)
    data, size = path.read_bytes(), 2 * RATE * stated
    with pytest.raises(coremill.UnsupportedError, match=rf"past {stated}\.0 s, where its header"):
        read_samples(
            b"RIFF" + (36 + size).to_bytes(4, "little") + data[8:40] + size.to_bytes(4, "little") + data[44:]
        )
    assert len(read_samples(data + b"id3 " + (9000).to_bytes(4, "little") + b"cover art" * 1000)) == 10 * RATE


def test_channels_that_cancel_give_one_of_them(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.stack([clip(5) * -0.95, clip(5)], 1), RATE, "FLOAT")
    with pytest.warns(coremill.CoremillWarning, match="cancel each other, so channel 2") as caught:
        np.testing.assert_array_equal(read_samples(path), clip(5))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_a_short_ogg_is_whole(tmp_path, subtype):
    soundfile.write(tmp_path / "a.ogg", clip(1) / 2, RATE, subtype)
    assert len(read_samples(tmp_path / "a.ogg")) == RATE

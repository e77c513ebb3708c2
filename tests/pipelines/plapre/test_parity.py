"""The saved codec, vocoder and speaker encoder, against what upstream's own modules gave. See `upstream/`."""

from pathlib import Path

import numpy as np
import pytest
import torch

import coremill
from coremill.builder.layers.encoder_block import EncoderAttention
from coremill.bundle import open_runner
from coremill.pipelines.plapre.build.mel_decoder import LocalAttention
from coremill.pipelines.plapre.check.reference import Hift, Kanade, load_wavlm
from coremill.pipelines.plapre.run import sound
from coremill.pipelines.plapre.run.sound import SoundMaker
from tests.support.apple import assert_apple_agrees
from tests.support.converting import convert_plain
from tests.support.parity import worst_error
from tests.support.sound import (
    TRUE,
    kept_bands,
    kept_samples,
    recording,
    save_sound,
    some_codes,
    some_mel,
    some_voice,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*shows little of a voice")

UPSTREAM = {name: dict(np.load(Path(__file__).parent / f"upstream/{name}.npz")) for name in ("tiny", "true")}
# One index, a full window and one more, the usual most, and more than the largest window.
CODES, FRAMES, SAMPLES = (1, 64, 65, 500, 1100), (2, 96, 98, 1000), (300, 122880, 122881, 250000)


def maker(bundle, engine="portable"):
    return SoundMaker(open_runner(bundle, engine), seed=0)


def mel_errors(maker, count, sizes="tiny"):
    """Over the whole spectrogram, and in its worst frame."""
    ours, expected = kept_bands(maker.mel(some_codes(count), some_voice())), UPSTREAM[sizes][f"mel_{count}"]
    return worst_error(ours[None], expected[None].astype(float)), worst_error(ours, expected.astype(float))


def likeness(samples, key, sizes="tiny"):
    return np.corrcoef(kept_samples(samples), UPSTREAM[sizes][key])[0, 1]


def vocoded(maker, frames):
    return maker.samples(mel := some_mel(frames), maker.source(maker.pitch(mel)))


def voice_error(bundle, length, sizes="tiny"):
    return worst_error(bundle.encode_voice(recording(length))[None], UPSTREAM[sizes][f"voice_{length}"][None])


@pytest.fixture(scope="module")
def exact_bundle(plapre, sound_sources, tmp_path_factory):
    path = tmp_path_factory.mktemp("exact") / "bundle"
    convert_plain(plapre[0], path, layout="plapre", context=16, precision="fp32", **sound_sources)
    return path


@pytest.mark.slow
def test_every_frame_and_sample_is_upstream_s_in_fp32(exact_bundle):
    """The recorded arrays are fp16, which is most of what is left."""
    exact, bundle = maker(exact_bundle), coremill.load(exact_bundle)
    assert max(mel_errors(exact, count)[1] for count in CODES) < 0.001
    for frames in FRAMES[:3]:  # past these, upstream's own phase in fp32 is the coarser
        expected = UPSTREAM["tiny"][f"sound_{frames}"]
        assert np.abs(kept_samples(vocoded(exact, frames)) - expected).max() < 0.003 * expected.std()
    for count in CODES[:4]:
        samples = bundle.synthesize(some_codes(count), speaker=some_voice(), seed=0)
        assert (samples.dtype, samples.shape) == (np.float32, (960 * count,))
        assert likeness(samples, f"spoken_{count}") > 0.9999
    assert max(voice_error(bundle, length) for length in SAMPLES) < 1e-4


@pytest.mark.parametrize("engine", ["portable", "ane-sim"])
def test_each_component_follows_upstream_in_fp16(sound_bundle, engine):
    rounded, bundle = maker(sound_bundle, engine), coremill.load(sound_bundle, engine)
    assert max(mel_errors(rounded, count)[0] for count in CODES) < 0.01
    assert min(likeness(vocoded(rounded, frames), f"sound_{frames}") for frames in FRAMES[:3]) > 0.999
    assert max(voice_error(bundle, length) for length in SAMPLES[:3]) < 0.01


@pytest.mark.slow
def test_from_indices_fp16_changes_only_the_phase(sound_bundle, exact_bundle):
    """The phase is the pitch's sum, so it drifts with any rounding of the mel that the pitch is read from."""
    rounded, exact = maker(sound_bundle, "fp16"), maker(exact_bundle)
    mel, true_mel = (each.mel(some_codes(65), some_voice()) for each in (rounded, exact))
    pitch = exact.pitch(true_mel)
    assert np.linalg.norm(rounded.pitch(mel) - pitch) < 0.01 * np.linalg.norm(pitch)
    assert likeness(rounded.samples(mel, exact.source(pitch)), "spoken_65") > 0.999


@pytest.mark.slow
def test_the_phase_holds_for_twenty_seconds_as_the_pitch_stays_in_fp32(sound_bundle):
    assert likeness(vocoded(maker(sound_bundle, "fp16"), 1000), "sound_1000") > 0.999


@pytest.mark.slow
def test_a_wrong_rotary_pairing_is_noticed(plapre, sound_sources, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalAttention, "rotated", EncoderAttention.rotated)
    convert_plain(plapre[0], tmp_path / "out", layout="plapre", context=16, **sound_sources)
    assert mel_errors(maker(tmp_path / "out"), 65)[0] > 0.1


@pytest.mark.slow
def test_an_unmasked_pad_is_noticed(sound_bundle, monkeypatch):
    def unmasked(runner, name, size, inputs, result, run=sound.run_window):
        return run(runner, name, size, inputs | {"valid": np.ones_like(inputs["valid"])}, result)

    monkeypatch.setattr(sound, "run_window", unmasked)
    assert mel_errors(maker(sound_bundle), 65)[0] > 0.1
    assert likeness(vocoded(maker(sound_bundle), 2), "sound_2") < 0.99


@pytest.mark.slow
def test_a_reset_phase_is_noticed(sound_bundle):
    ours, mel = maker(sound_bundle), some_mel(1000)
    sources = [ours.source(block) for block in np.split(ours.pitch(mel), range(96, 1000, 96))]
    assert likeness(ours.samples(mel, np.concatenate(sources)), "sound_1000") < 0.9


@pytest.mark.slow
def test_verify_s_reference_is_upstream_s_too(sound_sources):
    codec, vocoder = Kanade(sound_sources["codec"]), Hift(sound_sources["vocoder"])
    mel = codec.mel(torch.from_numpy(some_codes(65)), torch.from_numpy(some_voice()))
    assert worst_error(mel.numpy(), UPSTREAM["tiny"]["mel_65"].astype(float)) < 0.001
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal(130 * 480)).float()
    assert (
        likeness(vocoder.sound(mel, vocoder.source(vocoder.pitch(mel), noise)).numpy(), "spoken_65") > 0.9999
    )
    voice = codec.voice(load_wavlm(sound_sources["speaker_encoder"]), torch.from_numpy(recording(250000)))
    np.testing.assert_allclose(voice, UPSTREAM["tiny"]["voice_250000"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["codec", "pitch", "vocoder", "voice"])
def test_coremltools_reloads_each_package(sound_bundle, name, tmp_path):
    assert_apple_agrees(sound_bundle / f"{name}.mlpackage", tmp_path)


@pytest.mark.slow
def test_at_the_true_shapes(plapre, tmp_path):
    sources = save_sound(tmp_path, TRUE)
    convert_plain(plapre[0], tmp_path / "out", context=16, **sources)
    ours, bundle = maker(tmp_path / "out"), coremill.load(tmp_path / "out")
    assert max(mel_errors(ours, count, "true")[1] for count in CODES[:4]) < 0.01
    assert min(likeness(vocoded(ours, frames), f"sound_{frames}", "true") for frames in FRAMES[:3]) > 0.999
    assert max(voice_error(bundle, length, "true") for length in SAMPLES[:2]) < 0.01

    del sources["speaker_encoder"]
    convert_plain(plapre[0], tmp_path / "out", context=16, precision="fp32", force=True, **sources)
    for count in (1, 65, 500):
        samples = coremill.load(tmp_path / "out").synthesize(some_codes(count), speaker=some_voice(), seed=0)
        assert likeness(samples, f"spoken_{count}", "true") > 0.999

"""The components that make Plapre's sound. Each gets the reference's own inputs, so a fault stays where it is."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coremill.checks.metrics import Comparison, compare
from coremill.checks.verification.reference.hift import Hift
from coremill.checks.verification.reference.kanade import Kanade, load_wavlm
from coremill.checks.verification.reference.model import Reference
from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import CODEC, SPEAKER_ENCODER, VOCODER
from coremill.formats.models.plapre import CODEC_CONFIG, VOCODER_FILE
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner
from coremill.tasks.speak.recorded_voice import voice_of
from coremill.tasks.speak.sound import SoundMaker
from coremill.tasks.speak.voices import speaker_recipe
from coremill.utils.hub import locate

_CODES = 55  # they leave padding in every component, and fill more than one of the vocoder's windows
_SECONDS = 2.01
_LOADERS: dict[str, tuple[Callable[[Path], Any], list[str]]] = {
    CODEC: (Kanade, [CODEC_CONFIG, "model*.safetensors*"]),
    VOCODER: (Hift, [VOCODER_FILE]),
    SPEAKER_ENCODER: (load_wavlm, ["config.json", "model*.safetensors*", "pytorch_model.bin"]),
}


def _component(reference: Reference, manifest: Manifest, name: str) -> Any:
    """It joins the reference's model, so that it is given a compressed bundle's weights along with that."""
    if not hasattr(reference.model, name):
        (load, files), cure = _LOADERS[name], f"Name its checkpoint in `sources`, as {name}=SOURCE."
        if (source := manifest.source.components.get(name)) is None:
            raise CoremillError(f"This bundle does not say what its {name} was made from. {cure}")
        try:
            reference.model.add_module(
                name, load(locate(source.model, source.revision, files, ["*/*"]).folder)
            )
        except Exception as error:  # torch and transformers raise many kinds
            raise CoremillError(
                f"The {name}'s source cannot be had: {str(error).rstrip('.')}. {cure}"
            ) from error
    return getattr(reference.model, name)


def _hum(rate: int) -> Array:
    """A buzz whose pitch and loudness waver, with some breath in it."""
    time = np.arange(round(_SECONDS * rate)) / rate
    buzz = (140 * time + 2 * np.sin(6 * time)) % 1 - 0.5
    breath = np.random.default_rng(0).standard_normal(len(time))
    return np.asarray(0.2 * buzz * (1.1 + np.sin(11 * time)) + 0.003 * breath, np.float32)


@dataclass(frozen=True)
class SoundCase:
    codes: Array
    voice: Array
    mel: Array
    pitch: Array
    sound: Array
    recording: Array
    recorded_voice: Array | None

    @staticmethod
    def of(reference: Reference, manifest: Manifest, voice: Array) -> "SoundCase | None":
        settings = manifest.settings
        if not (settings.codec and settings.vocoder):
            return None
        codec, vocoder = (_component(reference, manifest, name) for name in (CODEC, VOCODER))
        wavlm = _component(reference, manifest, SPEAKER_ENCODER) if settings.voice else None
        codes = np.random.default_rng(0).integers(math.prod(settings.codec.levels), size=_CODES)
        recording = _hum(speaker_recipe(manifest).prompt.sample_rate)
        try:
            mel = codec.mel(torch.from_numpy(codes), torch.from_numpy(voice))
            pitch = vocoder.pitch(mel)
            noise = np.random.default_rng(0).standard_normal(len(mel) * settings.vocoder.hop)
            sound = vocoder.sound(mel, vocoder.source(pitch, torch.from_numpy(noise).float()))
            heard = codec.voice(wavlm, torch.from_numpy(recording)).numpy() if wavlm else None
        except (LookupError, RuntimeError, TypeError) as error:
            raise CoremillError(
                f"The sources of this bundle's sound do not run together ({error!r}). Name them in `sources`."
            ) from error
        return SoundCase(codes, voice, mel.numpy(), pitch.numpy(), sound.numpy(), recording, heard)

    def measure(self, runner: Runner, limit: float | None) -> list[Comparison]:
        maker = SoundMaker(runner, seed=0)
        pitch = maker.pitch(self.mel)
        found = [
            compare("mel", maker.mel(self.codes, self.voice), self.mel, limit),
            compare("pitch", pitch, self.pitch, limit),
            compare(
                "sound",
                maker.samples(self.mel, maker.source(pitch)),
                self.sound.reshape(len(pitch), -1),
                limit,
            ),
        ]
        if self.recorded_voice is not None:
            found.append(compare("voice", voice_of(runner, self.recording), self.recorded_voice[None], limit))
        return [replace(comparison, is_apart=True) for comparison in found]

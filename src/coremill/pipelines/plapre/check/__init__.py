"""Verify Plapre: the logits of a prompt that starts with a voice, and each stage that makes sound."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coremill.checks.metrics import Comparison, compare
from coremill.checks.verification.cases import Measured, SequenceCase
from coremill.checks.verification.family import Family, Inputs, LoneContract, MakeCase, sample_prompt
from coremill.checks.verification.reference.model import Reference
from coremill.errors import CoremillError
from coremill.formats.contracts import DeclaredFunction
from coremill.formats.manifest import Manifest
from coremill.formats.tensors import Array
from coremill.pipelines.plapre.check.reference import Hift, Kanade, load_wavlm
from coremill.pipelines.plapre.recipe import (
    CODEC,
    CODEC_CONFIG,
    PROJECTION_FILE,
    PROMPT,
    SPEAKER_ENCODER,
    VOCODER,
    VOCODER_FILE,
    VOICES_FILE,
    PlapreRecipe,
    decoder_inputs,
    read_voices,
)
from coremill.pipelines.plapre.run.sound import SoundMaker
from coremill.pipelines.plapre.run.synthesizer import prompt_ids
from coremill.pipelines.plapre.run.voices import voice_of, with_speaker
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens
from coremill.utils.hub import locate

_CODES = 55  # they leave padding in every component, and fill more than one of the vocoder's windows
_SECONDS = 2.01
_LOADERS: dict[str, tuple[Callable[[Path], Any], list[str]]] = {
    CODEC: (Kanade, [CODEC_CONFIG, "model*.safetensors*"]),
    VOCODER: (Hift, [VOCODER_FILE]),
    SPEAKER_ENCODER: (load_wavlm, ["config.json", "model*.safetensors*", "pytorch_model.bin"]),
}

_SAMPLE = (
    "Fyret på den nordlige odde blev bygget, efter at tre skibe var gået ned på en enkelt vinter. Hver aften "
    "gik fyrpasseren op ad trappen for at tænde lampen, og bagefter skrev han vind og vejr ind i en bog. "
    "I dag ligger bøgerne på museet, hvor alle kan læse om de værste storme."
)
_VOICE_LENGTH = 13.7  # that of Plapre's own


def _component(reference: Reference, manifest: Manifest, name: str) -> Any:
    """Load a sound component's reference. It joins the reference model, and so gets a bundle's compressed weights."""
    if not hasattr(reference.model, name):
        load, files = _LOADERS[name]
        cure = f"Name its checkpoint in `sources`, as {name}=SOURCE."
        source = manifest.source.components.get(name)
        if source is None:
            raise CoremillError(f"This bundle does not say what its {name} was made from. {cure}")
        try:
            folder = locate(source.model, source.revision, files, ["*/*"]).folder
            reference.model.add_module(name, load(folder))
        except Exception as error:  # torch and transformers raise many kinds
            raise CoremillError(
                f"The {name}'s source cannot be had: {str(error).rstrip('.')}. {cure}"
            ) from error
    return getattr(reference.model, name)


def _hum(rate: int) -> Array:
    """Return a buzz whose pitch and loudness waver, with some breath in it."""
    time = np.arange(round(_SECONDS * rate)) / rate
    buzz = (140 * time + 2 * np.sin(6 * time)) % 1 - 0.5
    breath = np.random.default_rng(0).standard_normal(len(time))
    return np.asarray(0.2 * buzz * (1.1 + np.sin(11 * time)) + 0.003 * breath, np.float32)


@dataclass(frozen=True)
class SoundCase:
    """Random codes and a made-up recording, with what the reference makes of them at each stage."""

    codes: Array
    voice: Array
    mel: Array
    pitch: Array
    sound: Array
    recording: Array
    recorded_voice: Array | None

    @staticmethod
    def of(reference: Reference, manifest: Manifest, voice: Array) -> "SoundCase | None":
        """Run the reference's codec, vocoder and speaker encoder. Returns None if the bundle makes no sound."""
        settings = manifest.recipe
        if not (settings.codec and settings.vocoder):
            return None
        codec, vocoder = (_component(reference, manifest, name) for name in (CODEC, VOCODER))
        wavlm = _component(reference, manifest, SPEAKER_ENCODER) if settings.voice else None
        codes = np.random.default_rng(0).integers(math.prod(settings.codec.levels), size=_CODES)
        recording = _hum(manifest.recipe.prompt.sample_rate)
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
        """Compare each of the bundle's stages with the reference's."""
        maker = SoundMaker(runner, seed=0)
        pitch = maker.pitch(self.mel)
        mel = maker.mel(self.codes, self.voice)
        sound = maker.samples(self.mel, maker.source(pitch))
        found = [
            compare("mel", mel, self.mel, limit),
            compare("pitch", pitch, self.pitch, limit),
            compare("sound", sound, self.sound.reshape(len(pitch), -1), limit),
        ]
        if self.recorded_voice is not None:
            found.append(compare("voice", voice_of(runner, self.recording), self.recorded_voice[None], limit))
        return [replace(comparison, is_apart=True) for comparison in found]


@dataclass(frozen=True)
class _SpokenCase:
    """A prompt with a voice. Each stage projects the voice itself, in a package or within the decoder."""

    voice: Array
    sequence: SequenceCase
    sound: SoundCase | None

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        prompt = with_speaker(runner, Tokens.of(self.sequence.prompt.ids), self.voice)
        measured = replace(self.sequence, prompt=prompt).measure(runner, limit)
        heard = self.sound.measure(runner, limit) if self.sound else []
        return replace(measured, comparisons=[*measured.comparisons, *heard])


def _expected_speaker_vector(reference: Reference, voice: Array) -> Array:
    path = reference.location.folder / PROJECTION_FILE
    try:
        state = torch.load(path, "cpu", weights_only=True)
        projected = state["weight"].float() @ torch.tensor(voice) + state["bias"].float()
        return np.asarray(projected.detach().numpy())
    except Exception as error:  # torch raises many kinds
        raise CoremillError(
            f"torch cannot use {path}: {error}. Name the Plapre checkpoint with `against`."
        ) from error


def _voice(runner: Runner) -> Array:
    """Return the bundle's first voice, or else a made-up one."""
    width, presets = runner.manifest.recipe.width, runner.folder / VOICES_FILE
    drawn = np.random.default_rng(0).standard_normal(width, np.float32)
    voices = read_voices(presets, width) if presets.exists() else {}
    return next(iter(voices.values()), drawn * np.float32(_VOICE_LENGTH / np.linalg.norm(drawn)))


def _prompt(runner: Runner, text: str | None) -> Tokens:
    manifest = runner.manifest
    if text is None and manifest.text.tokenizer is None:
        return sample_prompt(runner)
    ids = prompt_ids(manifest.recipe.prompt, runner.tokenizer, _SAMPLE if text is None else text)
    if text is None:
        return Tokens.of(ids[:-1][: manifest.context // 2] + ids[-1:])
    if len(ids) > manifest.context:
        raise CoremillError(f"The prompt has {len(ids)} tokens, and this bundle takes {manifest.context}.")
    return Tokens.of(ids)


def _rotary_tables(context: int, reference: Reference) -> dict[str, tuple[str, Array]]:
    cos, sin = reference.model.get_decoder().rotary_emb(torch.zeros(1), torch.arange(context)[None])
    return {"cos": ("cos", cos[0].numpy()), "sin": ("sin", sin[0].numpy())}


class PlapreFamily(Family):
    """Verifies Plapre, as a bundle or as its lone published package."""

    source_files = (PROJECTION_FILE,)

    def is_source(self, folder: Path, model_type: str) -> bool:
        """Whether the checkpoint is a Llama with a speaker projection."""
        return model_type == "llama" and (folder / PROJECTION_FILE).exists()

    def own_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Drop a nested `rope_theta` beside a top-level one, which is all that Plapre's runtime reads."""
        if config.get("rope_theta") is not None:
            for key in ("rope_parameters", "rope_scaling"):
                (config.get(key) or {}).pop("rope_theta", None)
        return config

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of the case."""
        voice, prompt = _voice(runner), _prompt(runner, inputs.text)

        def make(reference: Reference) -> _SpokenCase:
            spoken = prompt.with_vectors(0, _expected_speaker_vector(reference, voice))
            sound = SoundCase.of(reference, runner.manifest, voice)
            return _SpokenCase(voice, SequenceCase.of(reference, spoken, runner.manifest.context), sound)

        return make

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        """Yield a note on where the sound's reference comes from."""
        if manifest.recipe.codec:
            yield (
                "transformers has no class for the codec or the vocoder, so their reference is coremill's own, in "
                "torch. The pitch and the sound start from the reference's mel."
            )

    def lone_contract(self, declared: DeclaredFunction) -> LoneContract | None:
        """Return how to run a lone package, if it has Plapre's speaker input."""
        if not declared.has_input("speaker_embedding"):
            return None
        context, dim, width = (
            declared.shape(name)[-1] for name in ("causal_mask", "cos", "speaker_embedding")
        )
        inputs = declared.inputs(decoder_inputs(context, dim, width))
        return LoneContract("plapre", inputs, partial(_rotary_tables, context), PlapreRecipe(width, PROMPT))


FAMILIES = (PlapreFamily(),)

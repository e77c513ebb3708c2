"""Plapre, whose prompt starts with a voice."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from coremill.checks.verification.cases import Measured, SequenceCase
from coremill.checks.verification.families.kanade import SoundCase
from coremill.checks.verification.families.text import Family, Inputs, LoneContract, MakeCase, sample_prompt
from coremill.checks.verification.reference.model import Reference
from coremill.errors import CoremillError
from coremill.formats.contracts import DeclaredFunction
from coremill.formats.manifest import Manifest, Settings
from coremill.formats.manifest.recipes import SpeakerRecipe
from coremill.formats.models.plapre import PROJECTION_FILE, PROMPT, decoder_inputs
from coremill.formats.tensors import Array
from coremill.formats.voices import VOICES_FILE, read_voices
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens
from coremill.tasks.speak.synthesizer import prompt_ids
from coremill.tasks.speak.voices import speaker_recipe, with_speaker

_SAMPLE = (
    "Fyret på den nordlige odde blev bygget, efter at tre skibe var gået ned på en enkelt vinter. Hver aften "
    "gik fyrpasseren op ad trappen for at tænde lampen, og bagefter skrev han vind og vejr ind i en bog. "
    "I dag ligger bøgerne på museet, hvor alle kan læse om de værste storme."
)
_VOICE_LENGTH = 13.7  # that of Plapre's own


@dataclass(frozen=True)
class _SpokenCase:
    """Each stage projects the voice itself, in a package or within the decoder."""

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
    reference.location.fetch([PROJECTION_FILE])
    try:
        state = torch.load(path, "cpu", weights_only=True)
        return np.asarray(
            (state["weight"].float() @ torch.tensor(voice) + state["bias"].float()).detach().numpy()
        )
    except Exception as error:  # torch raises many kinds
        raise CoremillError(
            f"torch cannot use {path}: {error}. Name the Plapre checkpoint with `against`."
        ) from error


def _voice(runner: Runner) -> Array:
    """The first of the bundle's, or else a made-up one."""
    width, presets = speaker_recipe(runner.manifest).width, runner.folder / VOICES_FILE
    drawn = np.random.default_rng(0).standard_normal(width, np.float32)
    voices = read_voices(presets, width) if presets.exists() else {}
    return next(iter(voices.values()), drawn * np.float32(_VOICE_LENGTH / np.linalg.norm(drawn)))


def _prompt(runner: Runner, text: str | None) -> Tokens:
    manifest = runner.manifest
    if text is None and manifest.text.tokenizer is None:
        return sample_prompt(runner)
    ids = prompt_ids(speaker_recipe(manifest).prompt, runner.tokenizer, _SAMPLE if text is None else text)
    if text is None:
        return Tokens.of(ids[:-1][: manifest.context // 2] + ids[-1:])
    if len(ids) > manifest.context:
        raise CoremillError(f"The prompt has {len(ids)} tokens, and this bundle takes {manifest.context}.")
    return Tokens.of(ids)


def _rotary_tables(context: int, reference: Reference) -> dict[str, tuple[str, Array]]:
    cos, sin = reference.model.get_decoder().rotary_emb(torch.zeros(1), torch.arange(context)[None])
    return {"cos": ("cos", cos[0].numpy()), "sin": ("sin", sin[0].numpy())}


class PlapreFamily(Family):
    def is_bundle(self, manifest: Manifest) -> bool:
        return manifest.settings.speaker is not None

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        voice, prompt = _voice(runner), _prompt(runner, inputs.text)

        def make(reference: Reference) -> _SpokenCase:
            spoken = prompt.with_vectors(0, _expected_speaker_vector(reference, voice))
            sound = SoundCase.of(reference, runner.manifest, voice)
            return _SpokenCase(voice, SequenceCase.of(reference, spoken, runner.manifest.context), sound)

        return make

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        if manifest.settings.codec:
            yield (
                "transformers has no class for the codec or the vocoder, so their reference is coremill's own, in "
                "torch. The pitch and the sound start from the reference's mel."
            )

    def lone_contract(self, declared: DeclaredFunction) -> LoneContract | None:
        if not declared.has_input("speaker_embedding"):
            return None
        context, dim, width = (
            declared.shape(name)[-1] for name in ("causal_mask", "cos", "speaker_embedding")
        )
        inputs, settings = (
            declared.inputs(decoder_inputs(context, dim, width)),
            Settings(speaker=SpeakerRecipe(width, PROMPT)),
        )
        return LoneContract("plapre", inputs, partial(_rotary_tables, context), settings)

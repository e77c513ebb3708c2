"""The voices, utterances and codes on which Plapre and its codec are measured."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from coremill.builder.layers.network import Component, Windowed
from coremill.conversion.calibration.samples import CallInputs, Samples
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import SPEAKER
from coremill.formats.tensors import Array
from coremill.pipelines.plapre.recipe import CodecRecipe
from coremill.pipelines.plapre.run.sound import digits
from coremill.pipelines.plapre.run.synthesizer import codes_by_id, prompt_ids
from coremill.runtime.step import Step, Tokens
from coremill.runtime.tokenizer import Tokenizer

_VOICE_RMS = 1.21  # of the numbers in Plapre's own voices
_CODES = 256


def _as_utterances(steps: Sequence[Step], tokenizer: Tokenizer, manifest: Manifest) -> Iterator[Step]:
    """Make the first quarter of each window of text a prompt, and the rest a reply of random audio tokens."""
    *opening, closing = prompt_ids(manifest.recipe.prompt, tokenizer, "")
    audio = list(codes_by_id(manifest.recipe.prompt, tokenizer))
    random = np.random.default_rng(0)
    for step in steps:
        prompt = [*opening, *step.tokens.ids[1 : step.width // 4], closing]
        ids = np.array([*prompt, *random.choice(audio, step.width - len(prompt))])
        yield Step(Tokens.of(np.where(ids < manifest.vocabulary, ids, 0)), step.valid)


class PlapreSamples(Samples):
    """Four random voices, each with a run of random indices, as the codec uses nearly all of its codes."""

    first_place = 0

    def __init__(self, folder: Path, manifest: Manifest, texts: Sequence[Path], most: int) -> None:
        super().__init__(folder, manifest, texts, most)
        if manifest.text.tokenizer is not None:
            self.steps = list(_as_utterances(self.steps, Tokenizer(folder, manifest), manifest))
            self.range_steps = self.steps[:2]

    def calls(self, component: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]] | None:
        """Return the inputs of the projection and the codec. The rest keep 8 bits or more, and are not rescaled."""
        random = np.random.default_rng(0)
        voices = random.normal(0, _VOICE_RMS, (4, self.manifest.recipe.width)).astype(np.float32)
        if component.name == SPEAKER:
            return component, [{SPEAKER: voice} for voice in voices]
        if not (isinstance(component, Windowed) and isinstance(component.recipe, CodecRecipe)):
            return None
        size = component.recipe.window_for(_CODES)
        recipe = msgspec.structs.replace(component.recipe, windows=(size,), reach=0)
        runs = np.random.default_rng(0).integers(math.prod(recipe.levels), size=(4, size))
        return replace(component, recipe=recipe), [
            {"digits": digits(recipe, codes), "valid": np.ones(size, np.float32), SPEAKER: voice}
            for codes, voice in zip(runs, voices, strict=True)
        ]

    def add_results(self, component: Component, results: Sequence[Array]) -> None:
        """Start some windows with a voice."""
        if component.name == SPEAKER:
            super().add_results(component, results)

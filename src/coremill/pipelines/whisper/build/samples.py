"""The sound and the transcripts on which Whisper is calibrated."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from coremill.builder.layers.network import Component
from coremill.conversion.calibration.samples import CallInputs, Samples
from coremill.conversion.calibration.sounds import sound_clips
from coremill.formats.manifest.recipes import ENCODED
from coremill.formats.tensors import Array
from coremill.pipelines.whisper.recipe import WhisperRecipe
from coremill.pipelines.whisper.run.decoding import padded_inputs
from coremill.runtime.step import Step, Tokens

_MOST_HEARD = 16  # windows, each of which also projects the encoder's whole output
_SEGMENT = 24  # tokens


def _with_sound(
    steps: Sequence[Step], recipe: WhisperRecipe, encoded: Sequence[Array], context: int
) -> list[Step]:
    """Turn some text steps into transcripts that cross-attend to `encoded` in turn. Half have timestamps."""
    width, heard = min(steps[0].width, context), []
    language = recipe.language or ("en" if "en" in recipe.languages else min(recipe.languages))
    places = np.linspace(0, len(steps) - 1, min(_MOST_HEARD, max(len(steps), len(encoded)))).astype(int)
    for number, place in enumerate(places):
        has_times, ids = bool(number % 2), steps[place].tokens.ids.copy()
        if has_times:
            times = recipe.tokens.first_time + np.arange(len(ids)) * recipe.vectors // len(ids)
            ids[::_SEGMENT] = times[::_SEGMENT]
            ids[1::_SEGMENT] = times[:-1:_SEGMENT]
        opening = recipe.opening(language, False, has_times)
        tokens = Tokens.of([*opening, *ids[1:].tolist(), recipe.tokens.end][:width])
        heard.append(Step(replace(tokens, given={ENCODED: encoded[number % len(encoded)]}), width))
    return heard


class WhisperSamples(Samples):
    """The user's recordings, or else babble that mostly ends early, as a short clip does."""

    medium = "audio"

    def calls(self, component: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]]:
        """Return the encoder, and its inputs for some windows."""
        recipe: WhisperRecipe = self.manifest.recipe
        length = recipe.window_samples
        clips = sound_clips(files, length, [length // part for part in range(1, 5)])
        return component, [padded_inputs(recipe, clip[:length]) for clip in clips]

    def add_results(self, component: Component, results: Sequence[Array]) -> None:
        """Make the windows of text attend over the encoder's outputs."""
        self.steps = _with_sound(self.steps, self.manifest.recipe, results, self.manifest.context)
        self.range_steps = self.steps[:2]

"""The sound on which Qwen3-ASR's encoder is calibrated."""

from collections.abc import Sequence
from pathlib import Path

from coremill.builder.layers.network import Component
from coremill.conversion.calibration.samples import CallInputs, Samples
from coremill.conversion.calibration.sounds import sound_clips
from coremill.pipelines.qwen3_asr.recipe import AudioRecipe
from coremill.pipelines.qwen3_asr.run.encoding import window_inputs


class Qwen3AsrSamples(Samples):
    """The user's recordings, or else babble."""

    medium = "audio"

    def calls(self, component: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]]:
        """Return the encoder, and its inputs for some windows."""
        recipe: AudioRecipe = self.manifest.recipe
        length = recipe.window_frames * recipe.features.hop
        clips = sound_clips(files, length, [length] * 4)
        return component, [next(window_inputs(recipe, clip)) for clip in clips]

"""Run the voice detector: the probability that someone speaks, for each frame of 32 ms."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from coremill.errors import CoremillError
from coremill.formats.manifest.recipes import DETECTOR
from coremill.formats.opening import open_bundle
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step
from coremill.transcription.detector import CONTEXT, FRAME, STATE_WIDTH

SHIPPED = Path(__file__).with_name("shipped")  # a bundle that holds nothing else


class VoiceDetector:
    """Follows one recording, a block at a time. It runs the bundle's package, or else the library's copy."""

    def __init__(self, runner: Runner) -> None:
        has_own = DETECTOR in runner.manifest.plans
        self._runner = runner if has_own else Runner(*open_bundle(SHIPPED), runner.engine)
        self._context = np.zeros(CONTEXT, np.float32)
        self._state = np.zeros(2 * STATE_WIDTH, np.float32)

    def __call__(self, block: Array) -> Array:
        """Return the probability of speech in each frame of the next block."""
        samples = np.concatenate([self._context, block])
        given = {"samples": sliding_window_view(samples, CONTEXT + FRAME)[::FRAME], "recurrent": self._state}
        outcome = self._runner.run(DETECTOR, Step.of_inputs(given))
        speech = outcome.result("speech").reshape(-1)
        if not np.isfinite(speech).all():
            raise CoremillError("The voice detector's result is not finite. `vad=False` does without it.")
        self._context, self._state = samples[-CONTEXT:], outcome.result("recurrent")
        return speech

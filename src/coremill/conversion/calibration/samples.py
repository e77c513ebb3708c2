"""The calibration samples: windows of text on which a model is run while it is converted."""

from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from itertools import cycle
from pathlib import Path

import numpy as np

from coremill.builder.layers.network import Component
from coremill.errors import CoremillError, UnsupportedError, warn
from coremill.formats.manifest import Manifest
from coremill.formats.tensors import Array
from coremill.registry import find_pipeline
from coremill.runtime.step import Step, Tokens
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils.files import read_text
from coremill.utils.units import format_bytes

WINDOW = 256  # tokens
CallInputs = Mapping[str, Array]  # the inputs of one call
MOST_CALLS = 8  # of a component, as every call's activations are held at once
MOST_WINDOWS = 128
Frame = tuple[int, list[list[int]], list[int]]  # a window's width, its possible openings, and its ending
MAX_TEXT_BYTES = 100_000_000
_STRETCH = 4096  # characters, which hold a window in any language
_RANDOM_SHARE = 0.2
_FEWEST_TOKENS = 16
_ENOUGH_TOKENS = 2048


def most_windows(hidden_size: int) -> int:
    """Return how many windows to use. A narrow model needs few, and a very wide one has room for few."""
    return min(MOST_WINDOWS, MOST_WINDOWS * 2048 // hidden_size, max(hidden_size // 8, 16))


def built_in_text() -> str:
    """Return the calibration text that ships with coremill."""
    return resources.files(__package__).joinpath("text.txt").read_text("utf-8")


def read_samples(files: Sequence[Path]) -> str:
    """Read the calibration text. A long one is sampled evenly, as tokenizing takes over 100 bytes a character."""
    if (size := sum(file.stat().st_size for file in files)) > MAX_TEXT_BYTES:
        raise CoremillError(
            f"The calibration text has {format_bytes(size)}, and the limit is {format_bytes(MAX_TEXT_BYTES)}. "
            f"Give a part of it: only {MOST_WINDOWS * WINDOW} tokens are used."
        )
    text = "\n\n".join(read_text(file).strip() for file in files)
    if len(text) <= MOST_WINDOWS * _STRETCH:
        return text
    starts = np.linspace(0, len(text) - _STRETCH, MOST_WINDOWS).astype(int)
    return "\n\n".join(text[start : start + _STRETCH] for start in starts)


def _openings(tokenizer: Tokenizer, manifest: Manifest) -> list[list[int]]:
    """Return each way in which a prompt can start. Windows need them, as a first token has outsized activations."""
    openings = [tokenizer.encode_raw("")]
    if manifest.text.chat_template is not None:
        try:
            openings.insert(0, tokenizer.encode_chat([{"role": "user", "content": "Go on."}])[: WINDOW // 4])
        except CoremillError:  # some templates take only the messages of their own task
            return openings
    return openings


def text_steps(
    folder: Path, manifest: Manifest, text: str | None, most: int, frame: Callable[[Tokenizer], Frame]
) -> list[Step]:
    """Cut `text`, or the built-in text, into windows. Without a tokenizer, the latter becomes seeded random ids."""
    if manifest.text.tokenizer is None and text is None:
        drawn = np.random.default_rng(0).integers(manifest.vocabulary, size=(8, WINDOW))
        return [Step(Tokens.of(ids), WINDOW) for ids in drawn]
    tokenizer = Tokenizer(folder, manifest)
    ids = tokenizer.encode_as_text(built_in_text() if text is None else text)
    if len(ids) < _FEWEST_TOKENS:
        raise CoremillError(
            f"The calibration text has only {len(ids)} tokens. Give at least {_ENOUGH_TOKENS}."
        )
    if len(ids) < _ENOUGH_TOKENS:
        warn(
            f"The calibration text has only {len(ids)} tokens; {_ENOUGH_TOKENS} or more give a better model."
        )
    width, openings, ending = frame(tokenizer)
    width = min(width, len(ids))
    count = min(-(-len(ids) // width), most)  # a longer text is sampled evenly from end to end
    steps = []
    for number, start in enumerate(np.linspace(0, len(ids) - width, count).astype(int)):
        opening = openings[0] if number % 4 == 0 else openings[-1]
        window = np.array([*opening, *ids[start : start + width]][: width - len(ending)] + ending)
        steps.append(Step(Tokens.of(np.where(window < manifest.vocabulary, window, 0)), width))
    return steps


def with_random_tokens(steps: list[Step], vocabulary: int, most: int) -> list[Step]:
    """Return `steps`, and copies in which some tokens are drawn from the whole vocabulary.

    A short text never shows most tokens, and palettes fitted to it alone would neglect what those need.
    """
    random, copies = np.random.default_rng(0), []
    # Odd and even windows check each other's drift, so a copy is of the same kind as its original.
    for step in steps[len(steps) % 2 :][: most - len(steps)]:
        replaced = (random.random(step.width) < _RANDOM_SHARE) & (np.arange(step.width) > 0)
        ids = np.where(replaced, random.integers(vocabulary, size=step.width), step.tokens.ids)
        copies.append(Step(Tokens.of(ids), step.valid))
    return steps + copies


class Samples:
    """What a model is calibrated on. These are windows of text, and a pipeline's subclass feeds its components.

    Attributes:
        steps: The windows for fitting palettes.
        range_steps: The few of them on which ranges are measured.
    """

    medium: str | None = None  # "image" or "audio": the files that it takes beside text
    first_place = 4  # of a component's vectors in a window. A first token behaves unlike any other

    def __init__(self, folder: Path, manifest: Manifest, texts: Sequence[Path], most: int) -> None:
        self.manifest = manifest
        steps = text_steps(folder, manifest, read_samples(texts) if texts else None, most, self.frame)
        self.range_steps = steps[:2]
        self.steps = steps if texts else with_random_tokens(steps, manifest.vocabulary, most)

    def frame(self, tokenizer: Tokenizer) -> Frame:
        """Return the width of a window, the ways in which one starts, and its ending."""
        return WINDOW, _openings(tokenizer, self.manifest), []

    def calls(self, component: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]] | None:
        """Return a component, perhaps at another size, with inputs for it. None leaves it unmeasured."""
        raise UnsupportedError(f"There are no samples on which to measure this model's {component.name}.")

    def add_results(self, component: Component, results: Sequence[Array]) -> None:
        """Add a window for each of a component's results. A quarter of it stays text, as the reply would be."""
        shown = []
        for step, vectors in zip(cycle(self.steps), results, strict=False):
            rows = vectors[0, :, 0].T[: step.width * 3 // 4 - self.first_place]
            shown.append(Step(step.tokens.with_vectors(self.first_place, rows), step.valid))
        self.steps = self.steps + shown
        self.range_steps = [self.range_steps[0], *shown[:2]]


def samples_class(manifest: Manifest) -> type[Samples]:
    """Return the class of the samples that suit a bundle's pipeline."""
    pipeline = find_pipeline(manifest.pipeline)
    kind: type[Samples] = pipeline.load(pipeline.samples) or Samples
    return kind

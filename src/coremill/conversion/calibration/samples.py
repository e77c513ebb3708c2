"""What a model is run on while it is converted."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np

from coremill.errors import CoremillError, warn
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import ENCODED, AttendedRecipe
from coremill.formats.tensors import Array
from coremill.runtime.step import Step, Tokens
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils.files import read_text
from coremill.utils.units import format_bytes

WINDOW = 256  # tokens
_EMBEDDING_WINDOW = 128
MOST_WINDOWS = 128
MAX_TEXT_BYTES = 100_000_000
_STRETCH = 4096  # characters, which hold a window in any language
_RANDOM_SHARE = 0.2
_FEWEST_TOKENS = 16
_ENOUGH_TOKENS = 2048
_MOST_HEARD = 16  # windows, each of which also projects the encoder's whole output
_SEGMENT = 24  # tokens


def most_windows(hidden_size: int) -> int:
    """Every window's activations are held at once, so a wide model gets fewer. A narrow one needs fewer."""
    return min(MOST_WINDOWS, MOST_WINDOWS * 2048 // hidden_size, max(hidden_size // 4, 16))


def built_in_text() -> str:
    return resources.files(__package__).joinpath("text.txt").read_text("utf-8")


def read_samples(files: Sequence[Path]) -> str:
    """Of a long text, even stretches from end to end. Tokenizing takes over 100 bytes for each character."""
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
    """A first token has outsized activations, so the windows start in each way that prompts do."""
    openings = [tokenizer.encode_raw("")]
    if manifest.text.chat_template is not None:
        try:
            openings.insert(0, tokenizer.encode_chat([{"role": "user", "content": "Go on."}])[: WINDOW // 4])
        except CoremillError:  # some templates take only the messages of their own task
            return openings
    return openings


def text_steps(folder: Path, manifest: Manifest, text: str | None, most: int) -> list[Step]:
    """Windows over `text`, or over the built-in one. Without a tokenizer, that becomes seeded random ids."""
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
    width, openings, ending = min(WINDOW, len(ids)), _openings(tokenizer, manifest), list[int]()
    if recipe := manifest.settings.embed:  # its texts are short, and its added tokens stand out
        width = min(width, _EMBEDDING_WINDOW, manifest.context)
        openings, ending = [list(recipe.leading_ids)], list(recipe.trailing_ids)
    count = min(-(-len(ids) // width), most)  # a longer text is sampled evenly from end to end
    steps = []
    for number, start in enumerate(np.linspace(0, len(ids) - width, count).astype(int)):
        opening = openings[0] if number % 4 == 0 else openings[-1]
        window = np.array([*opening, *ids[start : start + width]][: width - len(ending)] + ending)
        steps.append(Step(Tokens.of(np.where(window < manifest.vocabulary, window, 0)), width))
    return steps


def with_random_tokens(steps: list[Step], vocabulary: int, most: int) -> list[Step]:
    """`steps`, and copies in which some tokens are drawn from the whole vocabulary.

    A short text never shows most tokens, and palettes fitted to it alone would neglect what those need.
    """
    random, copies = np.random.default_rng(0), []
    # Odd and even windows check each other's drift, so a copy is of the same kind as its original.
    for step in steps[len(steps) % 2 :][: most - len(steps)]:
        replaced = (random.random(step.width) < _RANDOM_SHARE) & (np.arange(step.width) > 0)
        ids = np.where(replaced, random.integers(vocabulary, size=step.width), step.tokens.ids)
        copies.append(Step(Tokens.of(ids), step.valid))
    return steps + copies


def with_sound(
    steps: Sequence[Step], recipe: AttendedRecipe, encoded: Sequence[Array], context: int
) -> list[Step]:
    """Some of `steps`, as transcripts that attend over the encoder's outputs in turn. Every other one has times."""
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

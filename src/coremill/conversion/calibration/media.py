"""Samples for encoders. Each kind of encoder has one entry in `MEDIA`."""

import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from coremill.builder.layers.network import Component, Windowed
from coremill.conversion.calibration import sounds
from coremill.conversion.calibration.samples import built_in_text
from coremill.errors import CoremillWarning
from coremill.formats.manifest.recipes import (
    AUDIO,
    CODEC,
    PITCH,
    SPEAKER,
    VISION,
    VOCODER,
    VOICE,
    AttendedRecipe,
    AudioRecipe,
    CodecRecipe,
    GridRecipe,
    SpeakerRecipe,
    TileRecipe,
)
from coremill.formats.tensors import Array
from coremill.media.images import Page, read_pages
from coremill.pipelines.plapre.build.mel_decoder import MelDecoder
from coremill.pipelines.vision.build.towers import GridEncoder
from coremill.pipelines.vision.run.views import view_of
from coremill.runtime.tables import Tables

CallInputs = Mapping[str, Array]  # the inputs of one call

MOST_CALLS = 8  # every call's activations are held at once
_PATCHES = 1024  # the weights are the same at any size, and attention's cost is not
_PAGE_SIDE = 512
_CODES = 256


@dataclass(frozen=True)
class Medium:
    """`samples` gets the user's files, or none for built-in ones. It may give the encoder another size."""

    suffixes: Callable[[], Sequence[str]]
    samples: Callable[[Component, Sequence[Path]], tuple[Component, list[CallInputs]]]
    first_place: int | None = 4  # of its vectors in a prompt, if any; a first token behaves unlike any other


def _drawn_page(number: int) -> Page:
    """Text of several sizes on tinted paper, with rules, and a patch of noise in place of a photograph."""
    random = np.random.default_rng(number)
    picture = Image.new("RGB", (_PAGE_SIDE, _PAGE_SIDE), (255, 255 - 10 * number, 255 - 20 * number))
    noise = Image.fromarray(random.integers(256, size=(6 << number, 6 << number, 3), dtype=np.uint8))
    picture.paste(noise.resize((200, 140), Image.Resampling.BICUBIC), (290, 360))
    draw, size = ImageDraw.Draw(picture), 12 + 4 * number
    lines = textwrap.wrap(built_in_text()[1500 * number :][:1500], 900 // size)[: 320 // (size + 4)]
    draw.multiline_text((20, 20), "\n".join(lines), fill="black", font_size=size)
    for row in range(4):
        draw.rectangle((20, 360 + 35 * row, 260, 395 + 35 * row), outline="black")
    return Page(picture=picture, name="a built-in page")


def _image_samples(encoder: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]]:
    if isinstance(encoder, GridEncoder):
        encoder = encoder.with_recipe(patches=min(_PATCHES, encoder.recipe.patches))
    assert isinstance(encoder.recipe, GridRecipe | TileRecipe)
    tables = Tables({table.name: table.rows for table in encoder.tables})
    pages = (page for file in files for page in read_pages(file)) if files else map(_drawn_page, range(4))
    with warnings.catch_warnings(action="ignore", category=CoremillWarning):  # scaling down does no harm here
        views = [view_of(page, encoder.recipe) for page in islice(pages, MOST_CALLS)]
    calls = [list(view.inputs(tables)) for view in views]
    # A tiled picture's last call is the whole of it, so the calls are taken from the end.
    return encoder, [given for each in calls for given in each[-(MOST_CALLS // len(calls)) :]]


def _audio_samples(encoder: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]]:
    if isinstance(encoder.recipe, AttendedRecipe):
        return encoder, [*sounds.window_calls(encoder.recipe, files, MOST_CALLS)]
    assert isinstance(encoder.recipe, AudioRecipe)
    return encoder, [*sounds.audio_calls(encoder.recipe, files, MOST_CALLS)]


def _speaker_samples(encoder: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]]:
    assert isinstance(encoder.recipe, SpeakerRecipe)
    return encoder, [*sounds.speaker_calls(encoder.recipe.width)]


def _codec_samples(decoder: Component, files: Sequence[Path]) -> tuple[Component, list[CallInputs]]:
    assert isinstance(decoder, Windowed) and isinstance(decoder.build, MelDecoder)
    assert isinstance(decoder.recipe, CodecRecipe)
    recipe = msgspec.structs.replace(decoder.recipe, windows=(decoder.recipe.window_for(_CODES),), reach=0)
    return replace(decoder, recipe=recipe), [*sounds.codec_calls(recipe, decoder.build.voice_width)]


# These keep at least 8 bits, which need no samples, and their activations are not rescaled.
UNMEASURED = (PITCH, VOCODER, VOICE)
MEDIA = {
    VISION: Medium(lambda: list(Image.registered_extensions()), _image_samples),
    AUDIO: Medium(lambda: sounds.SUFFIXES, _audio_samples),
    SPEAKER: Medium(lambda: (), _speaker_samples, first_place=0),
    CODEC: Medium(lambda: (), _codec_samples, first_place=None),
}

"""Choose a voice, and put it at the start of a prompt."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from coremill.errors import CoremillError, OptionError, UnsupportedError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import SPEAKER, SpeakerRecipe
from coremill.formats.tensors import Array
from coremill.formats.voices import VOICES_FILE, read_voices, speaker_vector
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens
from coremill.utils.files import PathLike, open_input, read_json, user_path

_LARGEST_VECTOR_FILE = 1 << 20
SpeakerSource = PathLike | Sequence[float] | Array

# Also those that the reader refuses by name. An MP3 frame's start is not UTF-16's mark, which is FF FE.
_RECORDING = re.compile(
    rb"RIF[FX]|RF64|riff|fLaC|OggS|ID3|FORM|caff|\.snd|\xff[\xe2-\xfd]|....ftyp|\x1aE\xdf\xa3|0&\xb2u|#!AMR",
    re.DOTALL,
)


def speaker_recipe(manifest: Manifest) -> SpeakerRecipe:
    if manifest.settings.speaker is None:
        raise manifest.cannot("speak")
    return manifest.settings.speaker


def _by_name(voices: Mapping[str, Array], name: str | None, path: Path) -> Array:
    if not voices:
        raise CoremillError(
            f"{path.name} is missing or lists no voice. Give a speaker vector with `speaker`."
        )
    if name is not None and name not in voices:
        raise OptionError(
            f"There is no voice {name!r} in {path.name}. Choose from: {', '.join(voices)}.", "voice"
        )
    return voices[next(iter(voices)) if name is None else name]


def _from_file(runner: Runner, path: Path, name: str | None, width: int) -> Array:
    with open_input(path) as file:
        data = file.read(_LARGEST_VECTOR_FILE)
    if _RECORDING.match(data):
        from coremill.tasks.speak.recorded_voice import voice_of  # it loads the sound libraries

        return voice_of(runner, path)
    if data.startswith(b"PK"):
        raise UnsupportedError(
            f"{path} is an archive, such as .pt or .npz. Save the vector as .json or .npy."
        )
    if data.startswith(b"\x93NUMPY"):
        try:
            return speaker_vector(np.load(io.BytesIO(data), allow_pickle=False), width, path)
        except (ValueError, EOFError) as error:
            raise CoremillError(
                f"{path} is not a readable .npy file of numbers ({error}). Save it again."
            ) from None
    values = read_json(path)
    if isinstance(values, dict):
        return _by_name(read_voices(path, width), name, path)
    return speaker_vector(values, width, path)


def choose_voice(runner: Runner, name: str | None, speaker: SpeakerSource | None) -> Array:
    """`speaker` is a vector, its file or a recording, and wins over `name`. With neither, the first voice."""
    width, presets = speaker_recipe(runner.manifest).width, runner.folder / VOICES_FILE
    if speaker is None:
        return _by_name(read_voices(presets, width) if presets.exists() else {}, name, presets)
    if isinstance(speaker, str | os.PathLike):
        return _from_file(runner, user_path(speaker), name, width)
    try:
        return speaker_vector(speaker, width, "The speaker vector")
    except CoremillError as error:
        raise OptionError(str(error), "speaker") from None


def with_speaker(runner: Runner, tokens: Tokens, voice: Array) -> Tokens:
    """The voice takes the place of the first token."""
    given = {SPEAKER: voice}
    if SPEAKER not in runner.manifest.plans:  # the decoder projects it itself
        return replace(tokens, given={**tokens.given, **given})
    return tokens.with_vectors(0, runner.run(SPEAKER, Step.of_inputs(given)).result("vectors"))

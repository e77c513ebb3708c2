"""Choose a voice or take one from a recording, and put it at the start of a prompt."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import soxr

from coremill.errors import CoremillError, OptionError, UnsupportedError, WrongTaskError, warn
from coremill.formats.manifest.recipes import SPEAKER
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, AudioSource, checked_samples, open_recording
from coremill.pipelines.plapre.recipe import VOICE, VOICES_FILE, VoiceRecipe, read_voices, speaker_vector
from coremill.runtime.runner import Runner, run_window, window_of
from coremill.runtime.step import Step, Tokens
from coremill.utils.files import PathLike, open_input, read_json, user_path

_LARGEST_VECTOR_FILE = 1 << 20
SpeakerSource = PathLike | Sequence[float] | Array

# The first bytes of sound files. An MP3 frame's are not UTF-16's byte order mark, which is FF FE.
_RECORDING = re.compile(
    rb"RIF[FX]|RF64|riff|fLaC|OggS|ID3|FORM|caff|\.snd|\xff[\xe2-\xfd]|....ftyp|\x1aE\xdf\xa3|0&\xb2u|#!AMR",
    re.DOTALL,
)

_SHORTEST_SECONDS = 1


def _by_name(voices: Mapping[str, Array], name: str | None, path: Path) -> Array:
    if not voices:
        raise CoremillError(
            f"{path.name} is missing or lists no voice. Give a speaker vector with `speaker`, "
            "or convert again with `voices`."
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
    """Return a speaker vector: from `speaker` (a vector, its file or a recording), by `name`, or the first."""
    width, presets = runner.manifest.recipe.width, runner.folder / VOICES_FILE
    if speaker is None:
        with runner.reading():
            return _by_name(read_voices(presets, width) if presets.exists() else {}, name, presets)
    if isinstance(speaker, str | os.PathLike):
        return _from_file(runner, user_path(speaker), name, width)
    try:
        return speaker_vector(speaker, width, "The speaker vector")
    except CoremillError as error:
        raise OptionError(str(error), "speaker") from None


def with_speaker(runner: Runner, tokens: Tokens, voice: Array) -> Tokens:
    """Put a voice in the place of the first token."""
    given = {SPEAKER: voice}
    if SPEAKER not in runner.manifest.plans:  # the decoder projects it itself
        return replace(tokens, given={**tokens.given, **given})
    return tokens.with_vectors(0, runner.run(SPEAKER, Step.of_inputs(given)).result("vectors"))


def _start_of(recording: AudioSource, rate: int, wanted: int) -> Array:
    """Return a recording's samples at `rate`. A file is read only until it has given more than `wanted`."""
    if not isinstance(recording, str | bytes | os.PathLike):
        if np.ndim(recording) != 1 or np.asarray(recording).dtype.kind != "f":
            raise CoremillError(f"A recording is a file, or a flat array of floats at {rate} Hz.")
        return checked_samples(recording)
    blocks: list[Array] = []
    with open_recording(recording) as stream:
        for block in stream.blocks:
            blocks.append(block)
            if sum(map(len, blocks)) > (wanted / rate + 1) * RATE:
                break
    return np.asarray(soxr.resample(np.concatenate(blocks), RATE, rate))


def _encode(runner: Runner, recipe: VoiceRecipe, samples: Array, rate: int) -> Array:
    frames, margin = recipe.framing(len(samples), rate)
    hop = recipe.hop * rate // recipe.inner_rate
    size = recipe.window_for(frames)
    padded = window_of(samples, -margin - recipe.lead, size * hop + recipe.row)
    rows = np.lib.stride_tricks.sliding_window_view(padded, recipe.row)[::hop]
    return run_window(runner, VOICE, size, {"samples": rows, "valid": np.arange(size) < frames}, "vector")


def voice_of(runner: Runner, recording: AudioSource) -> Array:
    """Return the speaker vector of a recording, from the bundle's speaker encoder."""
    speaker, recipe = runner.manifest.recipe, runner.manifest.recipe.voice
    name = os.fspath(recording) if isinstance(recording, str | os.PathLike) else "The audio"
    if recipe is None:
        raise WrongTaskError(
            f"{name} is a recording, and this bundle has no speaker encoder. Convert it again with "
            "`speaker_encoder`, or give the voice's vector."
        )
    rate = speaker.prompt.sample_rate
    most = max(recipe.windows) * recipe.hop * rate // recipe.inner_rate
    samples = _start_of(recording, rate, most)
    if not samples[:most].any():
        raise CoremillError(
            f"{name} is silent{' at its start' * (len(samples) > most)}, so it gives no voice."
        )
    if len(samples) > most:
        warn(
            f"{name} is longer than the speaker encoder takes, so its first {most / rate:.1f} s give the voice."
        )
    elif len(samples) < _SHORTEST_SECONDS * rate:
        warn(
            f"{name} lasts {len(samples) / rate:.2f} s, which shows little of a voice. Give several seconds."
        )
    vector = _encode(runner, recipe, samples[:most], rate)
    return speaker_vector(vector, speaker.width, f"The voice from {name}")

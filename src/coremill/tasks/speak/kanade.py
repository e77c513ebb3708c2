"""Run the published Kanade decoder and vocoder, which turn codec indices into sound."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from coremill.engines.base import Engine
from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.utils import progress
from coremill.utils.files import PathLike, user_path

_WHERE_TO_GET = (
    "the folder that holds KanadeDecoder.mlpackage and Vocoder.mlpackage, from 42futures/plapre-pico-coreml"
)
_FADE = 128  # samples


class _Package:
    def __init__(self, folder: Path, stem: str, inputs: Sequence[str], output: str, engine: Engine) -> None:
        found = [
            path for suffix in (".mlpackage", ".mlmodelc") if (path := folder / (stem + suffix)).exists()
        ]
        if not found:
            raise CoremillError(f"{folder} has no {stem}.mlpackage. As `codec`, give {_WHERE_TO_GET}.")
        self._path, self._output, self._executable = found[0], output, engine.load(found[0], None)
        function = self._executable.function
        self.shapes = {
            port.name: function.flexible[port.name].default
            if port.name in function.flexible
            else port.type.static_shape
            for port in function.inputs
        }
        outputs = [port.name for port in function.outputs]
        if set(self.shapes) != set(inputs) or output not in outputs:
            raise CoremillError(
                f"{self._path} must take {', '.join(inputs)} and give {output}, but it takes "
                f"{', '.join(self.shapes)} and gives {', '.join(outputs)}. As `codec`, give {_WHERE_TO_GET}."
            )

    def __call__(self, inputs: Mapping[str, Array]) -> Array:
        for name, values in inputs.items():
            if values.size != math.prod(self.shapes[name]):
                raise CoremillError(
                    f"{self._path} takes {name} as {list(self.shapes[name])}, but it is {list(values.shape)}. "
                    "Use packages of one release."
                )
        shaped = {name: values.reshape(self.shapes[name]) for name, values in inputs.items()}
        return self._executable.run(shaped)[self._output]


class Codec:
    """Another tool's packages, which take blocks of a fixed size."""

    def __init__(self, folder: PathLike, engine: Engine) -> None:
        self._folder = path = user_path(folder)
        self._decoder = _Package(path, "KanadeDecoder", ["token_indices", "speaker_embedding"], "mel", engine)
        self._vocoder = _Package(path, "Vocoder", ["mel"], "waveform", engine)
        self._block = math.prod(self._decoder.shapes["token_indices"])

    def _decode_block(self, codes: Sequence[int], voice: Array) -> Array:
        """[codes, samples of each]. A short block is filled with its last index."""
        indices = np.pad(np.array(codes, np.int32), (0, self._block - len(codes)), "edge")
        mel = self._decoder({"token_indices": indices, "speaker_embedding": voice})
        waveform = self._vocoder({"mel": mel}).reshape(-1)
        if len(waveform) < self._block or not np.isfinite(waveform).all():
            raise CoremillError(
                f'The packages in {self._folder} gave no usable sound. Try `engine="portable"`.'
            )
        return np.asarray(waveform[: len(waveform) // self._block * len(codes)].reshape(len(codes), -1))

    def decode(self, codes: Sequence[int], voice: Array) -> Array:
        """Neighbouring blocks share one index and cross-fade inside it, so that no time is lost."""
        shared = min(1, self._block - 1)
        pieces: list[Array] = []
        for start in progress.track(
            "Making sound", range(0, max(1, len(codes) - shared), self._block - shared)
        ):
            rows = self._decode_block(codes[start : start + self._block], voice)
            if pieces and shared:
                fade = min(_FADE, rows.shape[1])
                ending, rising = pieces[-1][-1, -fade:], np.linspace(0, 1, fade + 2)[1:-1]
                ending += rising * (rows[0, -fade:] - ending)
                rows = rows[1:]
            pieces.append(rows)
        return np.concatenate(pieces).reshape(-1)

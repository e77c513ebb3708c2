"""What a Plapre bundle's manifest holds, the files of its release, and the ports of its published package."""

import math
import reprlib
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from coremill.errors import CoremillError
from coremill.formats.manifest import Port, roles
from coremill.formats.manifest.recipes import Count, Margin, Recipe, Side, WindowedRecipe, old_recipe
from coremill.formats.tensors import Array
from coremill.formats.tensors.casting import FP16_MAX
from coremill.utils.files import read_json_object

CODEC, PITCH, VOCODER, VOICE = "codec", "pitch", "vocoder", "voice"  # these have a plan for each window
SPEAKER_ENCODER = "speaker_encoder"  # the source of the component VOICE

PROJECTION_FILE = "speaker_proj.pt"
CODEC_CONFIG, VOCODER_FILE = "config.yaml", "hift.pt"
PUBLISHED_SOUND = {CODEC: "frothywater/kanade-25hz-clean", VOCODER: "FunAudioLLM/CosyVoice2-0.5B"}

VOICES_FILE = "speakers.json"
PUBLISHED_VOICES = "syvai/plapre-pico"  # a repository that has that file


class SpeechPrompt(msgspec.Struct, frozen=True):
    """Plapre's prompt, which follows the voice, and the tokens that name codec indices in its reply."""

    template: str  # has {text}
    code_token: str  # has {code}, which counts from 0
    end_tokens: tuple[str, ...]
    language: str  # in which numbers are spelled out
    decimal_word: str
    sample_rate: Count


class OverlappingRecipe(WindowedRecipe, frozen=True):
    """A recipe whose windows overlap by twice `reach`, as a result's row depends on so many on either side."""

    reach: Margin

    def __post_init__(self) -> None:
        if max(self.windows) <= 2 * self.reach:
            raise ValueError("the largest of windows must be more than twice reach")


class CodecRecipe(OverlappingRecipe, frozen=True, tag="fsq"):
    """The codec's finite scalar quantizer (FSQ) and its frame rate.

    An index has a digit for each of `levels`, the lowest first. It goes in as digit / (level // 2) - 1.
    """

    levels: tuple[Annotated[int, msgspec.Meta(ge=2, le=1024)], ...]
    frames_per_code: Side


class PitchRecipe(OverlappingRecipe, frozen=True, tag="harmonics"):
    """How the host makes the vocoder's source: tanh(bias + the sum of `harmonics` times their signals).

    Harmonic h is amplitude * sin(h * phase) where the pitch is over `voiced_above`, plus its own normal noise.
    """

    harmonics: tuple[float, ...]
    bias: float
    voiced_above: float
    amplitude: float
    voiced_noise: float
    unvoiced_noise: float


class VocoderRecipe(WindowedRecipe, frozen=True, tag="source_filter"):
    """The vocoder's framing: `context` more frames on either side of a window, and `hop` samples for each inside.

    The source is mirrored for `reflection` samples past each end of the utterance.
    """

    hop: Side
    context: Margin
    reflection: Margin


class VoiceRecipe(WindowedRecipe, frozen=True, tag="recording"):
    """The speaker encoder's framing: at `inner_rate`, its frames are `span` samples long and `hop` apart.

    The recording is centred among zeros so that it fills whole frames. Each of the input's rows has `row` samples
    of that, and starts `lead` before a frame. A window of N frames has N + 1 rows.
    """

    inner_rate: Count
    hop: Side
    span: Side
    lead: Margin
    row: Side

    def framing(self, samples: int, rate: int) -> tuple[int, int]:
        """Return the number of frames for so many samples, and the zeros to add on either side.

        It is computed in float64 and in this order, as in the model's own code: the rounding adds a zero at one
        length in 25, and that moves the result.
        """
        frames = math.ceil(samples / rate * self.inner_rate / self.hop)
        needed = ((frames - 1) * self.hop + self.span) / self.inner_rate * rate
        return frames, math.ceil((needed - samples) / 2)


class PlapreRecipe(Recipe, frozen=True, tag="codec_tokens", omit_defaults=True):
    """What a host needs to run Plapre. A speaker vector of `width` numbers takes the place of the first token.

    A bundle that makes sound has `codec`, `pitch` and `vocoder`. One that takes voices from recordings has `voice`.
    """

    pipeline: ClassVar[str] = "plapre"

    width: Count
    prompt: SpeechPrompt
    codec: CodecRecipe | None = None
    pitch: PitchRecipe | None = None
    vocoder: VocoderRecipe | None = None
    voice: VoiceRecipe | None = None


PROMPT = SpeechPrompt(
    template="<text>{text}<audio>",
    code_token="<audio_{code}>",
    end_tokens=("<eos>", "</audio>"),
    language="da",
    decimal_word="komma",
    sample_rate=24000,
)


def decoder_inputs(context: int, rotary_dim: int, speaker_width: int) -> tuple[Port, ...]:
    """Return the input ports of Plapre's published package, in order."""
    return (
        Port("input_ids", "int32", (1, 1), roles.TokenIds()),
        Port("causal_mask", "fp16", (1, 1, 1, context), roles.Mask("cache")),
        Port("cos", "fp16", (1, 1, 1, rotary_dim), roles.RotaryRows("cos")),
        Port("sin", "fp16", (1, 1, 1, rotary_dim), roles.RotaryRows("sin")),
        Port("update_mask", "fp16", (1, 1, context, 1), roles.WriteMask()),
        Port("speaker_embedding", "fp16", (1, speaker_width), roles.Speaker(speaker_width)),
        Port("is_speaker_step", "fp16", (1,), roles.SpeakerStep()),
    )


def speaker_vector(values: Any, width: int, name: object) -> Array:
    """Check a speaker vector, and return it as float32 [width]. Axes of size 1 are dropped."""
    try:
        vector = np.asarray(values)
    except ValueError:  # rows of different lengths
        vector = np.asarray(None)
    if vector.dtype.kind not in "fiu":
        items = values if isinstance(values, list) else [values]
        odd = next((item for item in items if type(item) not in (int, float)), values)
        raise CoremillError(
            f"{name} holds {reprlib.repr(odd)}, which is not a number. Give a list of {width} numbers."
        )
    if vector.size != width or width not in vector.shape:
        raise CoremillError(
            f"{name} has shape {list(vector.shape)}, but this model's speaker vectors have {width} numbers."
        )
    if not (np.abs(vector) <= FP16_MAX).all():
        raise CoremillError(f"{name} holds NaN, infinity or a number past fp16's range. Check its encoder.")
    return vector.reshape(width).astype(np.float32)


def read_voices(path: Path, width: int) -> dict[str, Array]:
    """Read a JSON file of speaker vectors by name, in the file's order."""
    listed = read_json_object(path).items()
    return {name: speaker_vector(values, width, f"Voice {name!r} of {path}") for name, values in listed}


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of format 1 or 2 up to date. The first release left the prompt to the host."""
    recipe = old_recipe(values, "speaker")
    if recipe is None:
        return values
    parts = {name: old_recipe(values, name) for name in (CODEC, PITCH, VOCODER, VOICE)}
    implied = {"kind": "codec_tokens", "prompt": msgspec.to_builtins(PROMPT)}
    return values | {"pipeline": "plapre", "recipe": implied | recipe | parts}

"""What a host needs to know for each task, beyond the ports' roles.

Each recipe is tagged with a `kind`. A host implements a few kinds, and holds no constant of any model.
In a template, `<...>` is a token and `{name}` a place for a value. A user's text in such a place stays text.
"""

import math
import re
from typing import Annotated, Literal

import msgspec

# Each names a recipe, and the component's plan and package.
VISION, AUDIO, SPEAKER = "vision", "audio", "speaker"
CODEC, PITCH, VOCODER, VOICE = "codec", "pitch", "vocoder", "voice"  # these have a plan for each window
ROUTER = "router"  # and so has this
SPEAKER_ENCODER = "speaker_encoder"  # the source of the component VOICE
POSITION_TABLE = "patch_positions"
POOL_WEIGHTS, VECTOR = "pool_weights", "vector"  # an embedding plan's `given` input, and its result
ENCODED = "encoded"  # an encoder's output, for a decoder that projects it
ALIGNMENT = "alignment"  # starts the key of each result that holds alignment heads' attention

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 18)]
Side = Annotated[int, msgspec.Meta(ge=1, le=1 << 14)]
Margin = Annotated[int, msgspec.Meta(ge=0, le=1 << 14)]
Id = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Folder = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]+$")]
Pooling = Literal["mean", "first", "last"]
Colour = tuple[float, float, float]


class Recipe(msgspec.Struct, frozen=True, tag_field="kind"):
    pass


class Pixels(msgspec.Struct, frozen=True):
    """A value from 0 to 255 becomes (value * rescale - mean) / std. `resample` is Pillow's filter."""

    rescale: float
    mean: Colour
    std: Colour
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)]


class OcrPrompt(msgspec.Struct, frozen=True):
    instruction: str
    max_tokens: Count | None = None


class OcrPrompts(msgspec.Struct, frozen=True):
    """What the model is asked about a picture: by default, and for each named task."""

    default: OcrPrompt
    tasks: dict[str, OcrPrompt]


class _VisionRecipe(Recipe, frozen=True):
    """Each square of `merge` by `merge` patches gives one vector, which replaces one `image_id`."""

    image_id: int
    pixels: Pixels
    patch: Side
    merge: Side
    ocr: OcrPrompts


class GridRecipe(_VisionRecipe, frozen=True, tag="grid"):
    """The whole picture in one call, in any shape of up to `patches`, or stretched to `fixed_size`."""

    start_id: int
    end_id: int
    frames: Side  # a still picture is given this many times
    min_pixels: int
    max_pixels: int
    head_dim: Side = msgspec.field(name="head_width")
    rope_theta: float
    patches: Count
    turn: str  # around the user's {content}, for a model with no chat template
    fixed_size: tuple[Side, Side] | None = None  # height, width


class TileMarkup(msgspec.Struct, frozen=True):
    """What stands in a prompt for a picture. {image} is one tile's placeholders."""

    tile: str  # also has {row} and {column}, counted from 1
    row_end: str
    tiles_end: str  # left out when the picture is not split
    whole: str


class TileRecipe(_VisionRecipe, frozen=True, tag="tiles"):
    """One call for each square tile of the picture, if it is `split`, and one for the whole of it."""

    tile: Side
    longest_edge: Side | None
    split: bool
    markup: TileMarkup


VisionRecipe = GridRecipe | TileRecipe


class LogMel(msgspec.Struct, frozen=True, omit_defaults=True):
    """Slaney mel bands of a centred STFT's power, with a periodic Hann window, and without the `last_frame`.

    A value is (log10(max(power, floor)) + offset) / scale. The logarithm is first raised to within
    `decades`, if given, of the clip's largest. A clip is padded with silence to `min_samples`.
    """

    sample_rate: Literal[16000]
    window: Side
    hop: Side
    min_samples: Count
    floor: Positive
    decades: Positive | None
    offset: float
    scale: Positive
    last_frame: bool = False  # true keeps it

    def frame_count(self, samples: int) -> int:
        return max(samples, self.min_samples) // self.hop + self.last_frame


class TranscriptPrompt(msgspec.Struct, frozen=True):
    """The reply is `language_label`, a language's name, `marker`, and the transcript."""

    before_audio: str  # has {context}
    after_audio: str
    language_label: str
    marker: str
    no_language: str  # the name that stands for no speech
    end_tokens: tuple[str, ...]
    languages: dict[str, str]  # names, by code
    max_seconds: Count


class AudioRecipe(Recipe, frozen=True, tag="prompted"):
    """The encoder's vectors replace `audio_id` in a prompt. It takes one window of `window_chunks` chunks."""

    audio_id: int
    mel_bands: Side
    chunk_frames: Side
    window_chunks: Side
    frames_per_vector: Side
    features: LogMel
    prompt: TranscriptPrompt

    @property
    def window_frames(self) -> int:
        return self.window_chunks * self.chunk_frames

    def vectors_of_frames(self, frames: int) -> int:
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * -(-self.chunk_frames // self.frames_per_vector) + -(-rest // self.frames_per_vector)

    def vectors_of_samples(self, samples: int) -> int:
        return self.vectors_of_frames(self.features.frame_count(samples))


class Language(msgspec.Struct, frozen=True):
    name: str
    id: Id | None = None  # a model with one language has no token for it


class WindowTokens(msgspec.Struct, frozen=True):
    """The ids below `end` are text. `first_time` is 0 s, and each later id is one vector later."""

    start: Id
    end: Id
    previous: Id  # opens the earlier text, before `start`
    no_speech: Id
    no_times: Id
    first_time: Id
    transcribe: Id | None
    translate: Id | None


class Fallback(msgspec.Struct, frozen=True):
    """A window is decoded again at each of `temperatures`, while its text's zlib ratio is above
    `compression_ratio` or its mean log-probability below `mean_logprob`.

    With such a mean, and a probability of no speech above `no_speech`, it is silent. Text that took more than
    `prompt_temperature` does not prompt the next window.
    """

    temperatures: tuple[Positive, ...]
    compression_ratio: float
    mean_logprob: float
    no_speech: float
    prompt_temperature: float


class AttendedRecipe(Recipe, frozen=True, tag="windowed"):
    """The encoder takes one window, padded with silence. Each of its results is given to the decoder by its key.

    `languages` are by code, and `language` is the one that the model was tuned for.
    """

    mel_bands: Side
    window_frames: Side
    frames_per_vector: Side
    features: LogMel
    tokens: WindowTokens
    languages: Annotated[dict[str, Language], msgspec.Meta(min_length=1)]
    suppressed: tuple[Id, ...]
    suppressed_first: tuple[Id, ...]  # for the first token of a reply
    latest_first_time: Id  # in vectors
    fallback: Fallback
    median_vectors: Side  # the width of the filter on alignment heads' attention
    language: str | None = None
    translates: bool = False  # by default

    @property
    def vectors(self) -> int:
        return self.window_frames // self.frames_per_vector

    @property
    def window_samples(self) -> int:
        return self.window_frames * self.features.hop

    @property
    def vector_seconds(self) -> float:
        return self.frames_per_vector * self.features.hop / self.features.sample_rate

    def opening(self, language: str, translate: bool, has_times: bool) -> list[int]:
        """The prompt, from the start token on."""
        tokens = self.tokens
        ids = [
            tokens.start,
            self.languages[language].id if language in self.languages else None,
            tokens.translate if translate else tokens.transcribe,
        ]
        return [id for id in (*ids, None if has_times else tokens.no_times) if id is not None]


class SpeechPrompt(msgspec.Struct, frozen=True):
    """The prompt follows the voice, and the reply's tokens name a codec's indices."""

    template: str  # has {text}
    code_token: str  # has {code}, which counts from 0
    end_tokens: tuple[str, ...]
    language: str  # in which numbers are spelled out
    decimal_word: str
    sample_rate: Count


class SpeakerRecipe(Recipe, frozen=True, tag="codec_tokens"):
    """A voice's vector of `width` numbers takes the place of the first token."""

    width: Count
    prompt: SpeechPrompt


class WindowedRecipe(Recipe, frozen=True):
    """Its component has a plan for each of `windows`, and an input `valid` that is 0 in padding."""

    windows: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]

    def window_for(self, length: int) -> int:
        """The smallest that holds `length`, or else the largest."""
        return min((size for size in self.windows if size >= length), default=max(self.windows))


def window_plan(component: str, size: int) -> str:
    return f"{component}_{size}"


class OverlappingRecipe(WindowedRecipe, frozen=True):
    """A row of the result depends on `reach` rows on either side, so windows overlap by twice that."""

    reach: Margin

    def __post_init__(self) -> None:
        if max(self.windows) <= 2 * self.reach:
            raise ValueError("the largest of windows must be more than twice reach")


class CodecRecipe(OverlappingRecipe, frozen=True, tag="fsq"):
    """An index has a digit for each of `levels`, the lowest first. It goes in as digit / (level // 2) - 1."""

    levels: tuple[Annotated[int, msgspec.Meta(ge=2, le=1024)], ...]
    frames_per_code: Side


class PitchRecipe(OverlappingRecipe, frozen=True, tag="harmonics"):
    """The vocoder's source is tanh(bias + the sum of `harmonics` times their signals).

    Harmonic h is amplitude * sin(h * phase) where the pitch is over `voiced_above`, plus its own normal noise.
    """

    harmonics: tuple[float, ...]
    bias: float
    voiced_above: float
    amplitude: float
    voiced_noise: float
    unvoiced_noise: float


class VocoderRecipe(WindowedRecipe, frozen=True, tag="source_filter"):
    """It takes `context` more frames on either side of a window, and gives `hop` samples for each frame inside.

    The source is mirrored for `reflection` samples past each end of the utterance.
    """

    hop: Side
    context: Margin
    reflection: Margin


class VoiceRecipe(WindowedRecipe, frozen=True, tag="recording"):
    """The encoder resamples to `inner_rate`, at which its frames are `span` samples long and `hop` apart.

    The recording is centred among zeros so that it fills whole frames. Each of the input's rows has `row` samples
    of that, and starts `lead` before a frame. A window of N frames has N + 1 rows.
    """

    inner_rate: Count
    hop: Side
    span: Side
    lead: Margin
    row: Side

    def framing(self, samples: int, rate: int) -> tuple[int, int]:
        """The frames, and the zeros on either side. In float64 and in this order, as the model's own code has it:
        the rounding adds a zero at one length in 25, and that moves the result."""
        frames = math.ceil(samples / rate * self.inner_rate / self.hop)
        return frames, math.ceil(
            (((frames - 1) * self.hop + self.span) / self.inner_rate * rate - samples) / 2
        )


class RouterRecipe(WindowedRecipe, frozen=True, tag="threshold"):
    """Each of `routes` is a folder with a whole bundle. From a probability of `threshold` up, the second is taken.

    A window is in log-mel frames. A longer recording is cut into pieces that fill the largest, and their
    probabilities are averaged by length.
    """

    mel_bands: Side
    features: LogMel
    routes: tuple[Folder, Folder]
    threshold: float

    def __post_init__(self) -> None:
        if self.features.frame_count(0) >= max(self.windows):
            raise ValueError("the largest of windows must hold more than min_samples")

    @property
    def piece_samples(self) -> int:
        return (max(self.windows) - 1) * self.features.hop


class DecideRecipe(Recipe, frozen=True, tag="pointer"):
    """A document and its questions share one row. A token sees the document and its own question."""

    leading_ids: tuple[int, ...]
    delimiter_ids: tuple[int, int, int, int, int]  # state, question, option open, option close, decide
    pad_id: int
    escaped_tokens: tuple[str, ...]
    temperature: Positive
    use_case_temperatures: dict[str, Positive]
    default_model: str  # what a response calls the model, unless the request names one
    max_questions: Count = 1
    max_options: Count = 1


class EmbedRecipe(Recipe, frozen=True, tag="pooled"):
    """A prompt and a text, between the leading and trailing ids, go through the shortest plan that holds them.

    The longest plan sets where a text is cut. `pooling` says which tokens share the input `pool_weights`.
    """

    plans: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    width: Count
    leading_ids: tuple[int, ...]
    trailing_ids: tuple[int, ...]
    pooling: Pooling
    pools_prompt: bool  # if not, a prompt's tokens and the leading ids get no weight
    normalize: bool  # the host scales the vector to length 1
    prompts: dict[str, str]
    default_prompt: str | None  # a key of `prompts`


def filled(template: str, **values: object) -> str:
    """Braces in the values, and others in the template, are left as they are."""
    return re.sub(r"\{(\w+)\}", lambda place: str(values.get(place[1], place[0])), template)

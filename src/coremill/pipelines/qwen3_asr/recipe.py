"""What the manifests of Qwen3-ASR, its aligner and Mega-ASR's router hold, and their releases' constants."""

from typing import Annotated, Any, ClassVar

import msgspec

from coremill.formats.manifest.recipes import (
    Count,
    Id,
    LogMel,
    Positive,
    Recipe,
    Side,
    SpeechRules,
    WindowedRecipe,
    old_recipe,
)

TIME_CLASSES = "time_classes"  # the aligner's result
ROUTER = "router"  # the router's package, which has a plan for each window

FRAMES_PER_VECTOR = 8  # three convolutions of stride 2
FEATURES = LogMel(16000, window=400, hop=160, min_samples=8000, floor=1e-10, decades=8, offset=4, scale=4)

_LANGUAGES = """ar:Arabic yue:Cantonese zh:Chinese cs:Czech da:Danish nl:Dutch en:English fil:Filipino fi:Finnish
    fr:French de:German el:Greek hi:Hindi hu:Hungarian id:Indonesian it:Italian ja:Japanese ko:Korean
    mk:Macedonian ms:Malay fa:Persian pl:Polish pt:Portuguese ro:Romanian ru:Russian es:Spanish sv:Swedish
    th:Thai tr:Turkish vi:Vietnamese"""

ROUTER_FILE = "audio_quality_router/best_acc_model.safetensors"
BASE_FOLDER, ADAPTER_FOLDER = "Qwen3-ASR-1.7B", "mega-asr-merged"  # despite its name, the second is a LoRA
ROUTES = ("base", "adapted")  # for clean sound, and for degraded
THRESHOLD = 0.5
ROUTER_HEADS = 4  # the one size that no tensor shows
ROUTER_FEATURES = LogMel(
    16000, window=400, hop=160, min_samples=400, floor=1e-10, decades=None, offset=4, scale=4, last_frame=True
)


class TranscriptPrompt(msgspec.Struct, frozen=True):
    """Qwen3-ASR's prompt, and the form of its reply.

    The reply is `language_label`, a language's name, `marker`, and the transcript.
    """

    before_audio: str  # has {context}
    after_audio: str
    language_label: str
    marker: str
    no_language: str  # the name that stands for no speech
    end_tokens: tuple[str, ...]
    languages: dict[str, str]  # names, by code
    max_seconds: Count


class AudioRecipe(Recipe, frozen=True):
    """What a host needs to run the audio encoder of Qwen3-ASR or of its aligner.

    The encoder's vectors replace `audio_id` in a prompt. It takes one window of `window_chunks` chunks.
    """

    pipeline: ClassVar[str] = "qwen3_asr"

    audio_id: int
    mel_bands: Side
    chunk_frames: Side
    window_chunks: Side
    frames_per_vector: Side
    features: LogMel

    @property
    def window_frames(self) -> int:
        """The length of a window, in log-mel frames."""
        return self.window_chunks * self.chunk_frames

    def vectors_of_frames(self, frames: int) -> int:
        """Return how many embeddings the encoder gives for so many log-mel frames."""
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * -(-self.chunk_frames // self.frames_per_vector) + -(-rest // self.frames_per_vector)

    def vectors_of_samples(self, samples: int) -> int:
        """Return how many embeddings the encoder gives for so many samples."""
        return self.vectors_of_frames(self.features.frame_count(samples))


class Qwen3AsrRecipe(AudioRecipe, frozen=True, tag="prompted"):
    """What a host needs to run Qwen3-ASR."""

    prompt: TranscriptPrompt
    speech: SpeechRules = msgspec.field(default_factory=SpeechRules)  # earlier formats lack it


class AlignerRecipe(AudioRecipe, frozen=True, tag="aligner"):
    """What a host needs to time words with Qwen3's forced aligner.

    The prompt is the audio between its two ids, and then each word with `time_id` twice. It goes through the
    shortest of `plans` that holds it. The best class at a `time_id` is a start or an end, in `class_milliseconds`.
    """

    audio_start_id: Id
    audio_end_id: Id
    time_id: Id
    class_milliseconds: Positive
    plans: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]


class RouterRecipe(WindowedRecipe, frozen=True, tag="threshold"):
    """Chooses between the manifest's two `routes`. From a probability of `threshold` up, the second is taken.

    A window is in log-mel frames. A longer recording is cut into pieces that fill the largest, and their
    probabilities are averaged by length.
    """

    pipeline: ClassVar[str] = "qwen3_asr"

    mel_bands: Side
    features: LogMel
    threshold: float

    def __post_init__(self) -> None:
        if self.features.frame_count(0) >= max(self.windows):
            raise ValueError("the largest of windows must hold more than min_samples")

    @property
    def piece_samples(self) -> int:
        """The most samples that the largest window holds."""
        return (max(self.windows) - 1) * self.features.hop


PROMPT = TranscriptPrompt(
    before_audio="<|im_start|>system\n{context}<|im_end|>\n<|im_start|>user\n<|audio_start|>",
    after_audio="<|audio_end|><|im_end|>\n<|im_start|>assistant\n",
    language_label="language ",
    marker="<asr_text>",
    no_language="None",
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    languages=dict(pair.split(":") for pair in _LANGUAGES.split()),
    max_seconds=1200,
)


AnyRecipe = Qwen3AsrRecipe | AlignerRecipe | RouterRecipe


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of format 1 or 2 up to date. The first release left the features and prompt to the host."""
    if (router := old_recipe(values, "router")) is not None:
        return values | {"pipeline": "qwen3_asr", "recipe": router, "routes": router.get("routes")}
    recipe = old_recipe(values, "audio")
    if recipe is None or recipe.get("kind") == "windowed":
        return values
    implied = {
        "kind": "prompted",
        "frames_per_vector": FRAMES_PER_VECTOR,
        "features": FEATURES,
        "prompt": PROMPT,
    }
    return values | {"pipeline": "qwen3_asr", "recipe": msgspec.to_builtins(implied) | recipe}

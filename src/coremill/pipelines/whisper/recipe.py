"""What a Whisper bundle's manifest holds, and the constants that all Whisper models share."""

from typing import Annotated, Any, ClassVar

import msgspec

from coremill.formats.manifest.recipes import (
    Id,
    LogMel,
    Positive,
    Recipe,
    Side,
    SpeechRules,
    old_recipe,
)

FRAMES_PER_VECTOR = 2  # the second convolution's stride
MEDIAN_VECTORS = 7
FEATURES = LogMel(16000, window=400, hop=160, min_samples=400, floor=1e-10, decades=8, offset=4, scale=4)

_LANGUAGES = """af:Afrikaans am:Amharic ar:Arabic as:Assamese az:Azerbaijani ba:Bashkir be:Belarusian bg:Bulgarian
    bn:Bengali bo:Tibetan br:Breton bs:Bosnian ca:Catalan cs:Czech cy:Welsh da:Danish de:German el:Greek en:English
    es:Spanish et:Estonian eu:Basque fa:Persian fi:Finnish fo:Faroese fr:French gl:Galician gu:Gujarati ha:Hausa
    haw:Hawaiian he:Hebrew hi:Hindi hr:Croatian ht:Haitian_Creole hu:Hungarian hy:Armenian id:Indonesian
    is:Icelandic it:Italian ja:Japanese jw:Javanese ka:Georgian kk:Kazakh km:Khmer kn:Kannada ko:Korean la:Latin
    lb:Luxembourgish ln:Lingala lo:Lao lt:Lithuanian lv:Latvian mg:Malagasy mi:Maori mk:Macedonian ml:Malayalam
    mn:Mongolian mr:Marathi ms:Malay mt:Maltese my:Myanmar ne:Nepali nl:Dutch nn:Nynorsk no:Norwegian oc:Occitan
    pa:Punjabi pl:Polish ps:Pashto pt:Portuguese ro:Romanian ru:Russian sa:Sanskrit sd:Sindhi si:Sinhala sk:Slovak
    sl:Slovenian sn:Shona so:Somali sq:Albanian sr:Serbian su:Sundanese sv:Swedish sw:Swahili ta:Tamil te:Telugu
    tg:Tajik th:Thai tk:Turkmen tl:Tagalog tr:Turkish tt:Tatar uk:Ukrainian ur:Urdu uz:Uzbek vi:Vietnamese
    yi:Yiddish yo:Yoruba yue:Cantonese zh:Chinese"""
_OTHER_NAMES = """burmese:my valencian:ca flemish:nl haitian:ht letzeburgesch:lb pushto:ps panjabi:pa moldavian:ro
    moldovan:ro sinhalese:si castilian:es mandarin:zh"""
# The codes of further names, in lower case.
OTHER_NAMES = dict(pair.split(":") for pair in _OTHER_NAMES.split())
LANGUAGES = dict(pair.replace("_", " ").split(":") for pair in _LANGUAGES.split())


class Language(msgspec.Struct, frozen=True):
    """A language's English name and its token id."""

    name: str
    id: Id | None = None  # a model with one language has no token for it


class WhisperTokens(msgspec.Struct, frozen=True):
    """Whisper's special token ids. Those below `end` are text. Timestamps count vectors from `first_time`."""

    start: Id
    end: Id
    previous: Id  # opens the earlier text, before `start`
    no_speech: Id
    no_times: Id
    first_time: Id
    transcribe: Id | None
    translate: Id | None


class Fallback(msgspec.Struct, frozen=True):
    """The thresholds of temperature fallback.

    A window is decoded again at each of `temperatures`, while its text's zlib ratio is above `compression_ratio`
    or its mean log-probability below `mean_logprob`. With such a mean, and a probability of no speech above
    `no_speech`, it is silent. Text that took more than `prompt_temperature` does not prompt the next window.
    """

    temperatures: tuple[Positive, ...]
    compression_ratio: float
    mean_logprob: float
    no_speech: float
    prompt_temperature: float


class WhisperRecipe(Recipe, frozen=True, tag="windowed"):
    """What a host needs to run Whisper.

    The encoder takes one window, padded with silence. Each of its results is given to the decoder by its key.

    `languages` are by code, and `language` is the one that the model was tuned for.
    """

    pipeline: ClassVar[str] = "whisper"

    mel_bands: Side
    window_frames: Side
    frames_per_vector: Side
    features: LogMel
    tokens: WhisperTokens
    languages: Annotated[dict[str, Language], msgspec.Meta(min_length=1)]
    suppressed: tuple[Id, ...]
    suppressed_first: tuple[Id, ...]  # for the first token of a reply
    latest_first_time: Id  # in vectors
    fallback: Fallback
    median_vectors: Side  # the width of the filter on alignment heads' attention
    speech: SpeechRules = msgspec.field(default_factory=SpeechRules)  # earlier formats lack it
    language: str | None = None
    translates: bool = False  # by default

    @property
    def vectors(self) -> int:
        """How many vectors the encoder gives for a window."""
        return self.window_frames // self.frames_per_vector

    @property
    def window_samples(self) -> int:
        """The length of a window, in samples."""
        return self.window_frames * self.features.hop

    @property
    def vector_samples(self) -> int:
        """The samples that one encoder vector spans."""
        return self.frames_per_vector * self.features.hop

    @property
    def vector_seconds(self) -> float:
        """The time that one encoder vector spans, which is also the step between timestamps."""
        return self.vector_samples / self.features.sample_rate

    def opening(self, language: str, translate: bool, has_times: bool) -> list[int]:
        """Return the prompt's token ids: the start, the language, the task, and "no timestamps" if so."""
        tokens = self.tokens
        language_id = self.languages[language].id if language in self.languages else None
        task = tokens.translate if translate else tokens.transcribe
        ids = tokens.start, language_id, task, None if has_times else tokens.no_times
        return [id for id in ids if id is not None]


WHISPERKIT_SLOTS = 224  # that host resets and uses this many, whatever the model declares
FALLBACK = Fallback(
    temperatures=(0.2, 0.4, 0.6, 0.8, 1.0),
    compression_ratio=2.4,
    mean_logprob=-1.0,
    no_speech=0.6,
    prompt_temperature=0.5,
)


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of format 2 up to date."""
    recipe = old_recipe(values, "audio")
    if not recipe or recipe.get("kind") != "windowed":
        return values
    return values | {"pipeline": "whisper", "recipe": recipe}

"""A bundle, opened on an engine: the way in for Python callers."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from coremill.engines.select import select_engine
from coremill.errors import OptionError, WrongTaskError
from coremill.formats.opening import open_bundle
from coremill.formats.tensors import Array
from coremill.pipelines.d1a.run.decider import Decider
from coremill.pipelines.embed.run import Embedder, Text, as_texts
from coremill.pipelines.plapre.run.sound import SoundMaker, speaker_recipe
from coremill.pipelines.plapre.run.voices import SpeakerSource, choose_voice, with_speaker
from coremill.pipelines.text.run.chat import Chat
from coremill.pipelines.text.run.generation import Generation, TextStream
from coremill.pipelines.text.run.logprobs import MOST_ALTERNATIVES, Logprob, score_ids
from coremill.pipelines.text.run.prompts import PromptSource, template_variables
from coremill.pipelines.text.run.responder import Responder
from coremill.pipelines.text.run.settings import GREEDY, ReplyOptions, ReplySettings
from coremill.runtime.messages import Tool
from coremill.runtime.prefix_cache import PrefixCache
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.self_test import SelfTestResult, replay
from coremill.runtime.session import Session
from coremill.runtime.step import Embeds, Tokens
from coremill.runtime.turn_end import with_turn_end
from coremill.utils.files import PathLike
from coremill.utils.keywords import switch, whole, wrong

if TYPE_CHECKING:  # Pillow and the sound libraries are loaded only for those who use them
    from coremill.media.audio import AudioSource
    from coremill.media.images import ImageSource
    from coremill.pipelines.plapre.run.synthesizer import Speech, Synthesizer, Utterance
    from coremill.pipelines.qwen3_asr.run import Router
    from coremill.pipelines.vision.run.ocr import OcrPages, OcrResult
    from coremill.transcription.transcript import Transcript


class GenerateOptions(ReplyOptions, total=False):
    max_tokens: int | None
    raw: bool
    system: str | None
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None
    end_ids: Collection[int] | None
    embeds: Embeds | None


class Bundle:
    """Only `coremill.load` makes one. Threads can share it."""

    def __init__(self, runner: Runner, prefix_caches: int = 1) -> None:
        self._runner = runner
        self._cache = PrefixCache(runner, whole("prefix_caches", prefix_caches, 0) or 0)

    @cached_property
    def _responder(self) -> Responder:
        return Responder(self._runner)

    @property
    def engine(self) -> str:
        return self._runner.engine.name

    @property
    def folder(self) -> Path:
        """The folder that holds the bundle's files."""
        return self._runner.folder

    @property
    def context(self) -> int:
        return self._runner.manifest.context

    def stream(
        self,
        prompt: PromptSource,
        *,
        max_tokens: int | None = None,
        raw: bool = False,
        system: str | None = None,
        temperature: float = GREEDY,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        end_ids: Collection[int] | None = None,
        embeds: Embeds | None = None,
        **options: Unpack[ReplyOptions],
    ) -> TextStream:
        """Yields the reply's text. `prompt` is a user's message, messages, a text to continue (`raw`), or ids."""
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        given = {"max_tokens": max_tokens, "end_ids": end_ids, **sampling, **options}
        responder, settings = self._responder, ReplySettings.of(given, self._runner.manifest.text)
        read = responder.prompter.read(prompt, raw, system, settings.variables)
        return responder.start(read, settings, self._cache, embeds=embeds)

    def generate(self, prompt: PromptSource, **options: Unpack[GenerateOptions]) -> Generation:
        """The whole reply. The options are those of `stream`."""
        return self.stream(prompt, **options).result()

    def chat(self, *, system: str | None = None, when_full: str = "drop", **options: Any) -> Chat:
        """A conversation that keeps its history and its cache. The options are those of `stream`."""
        return Chat(self._responder, system, when_full, options)

    def encode(
        self,
        prompt: PromptSource,
        *,
        raw: bool = False,
        system: str | None = None,
        tools: Sequence[Tool] | None = None,
        template_vars: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> list[int]:
        """The ids that `generate` would feed, or `embed`, whose keyword `prompt_name` is."""
        if self._runner.manifest.settings.embed or prompt_name is not None:
            embedder = self._embedder
            if not isinstance(prompt, str) or system or tools or template_vars:
                raise wrong("prompt", "a plain text, as this bundle embeds", prompt)
            return embedder.encode(prompt, embedder.choose_prompt(None, prompt_name), truncate)
        variables = template_variables(tools, template_vars)
        return self._responder.prompter.read(prompt, raw, system, variables).ids

    def decode(self, ids: Sequence[int]) -> str:
        """With the text of special tokens."""
        Session(self._runner).check_ids(tokens := Tokens.of(ids))
        return self._runner.tokenizer.decode(tokens.ids.tolist(), keep_special=True)

    def logprobs(self, ids: Sequence[int], top: int = 0) -> list[Logprob]:
        """For each id after the first, with the `top` best tokens at its place."""
        count = whole("top", top, 0, MOST_ALTERNATIVES) or 0
        return list(score_ids(Session(self._runner), Tokens.of(ids).ids.tolist(), count))

    def logits(
        self,
        ids: Sequence[int] | Array,
        start: int = 0,
        image: "ImageSource | None" = None,
        audio: "AudioSource | None" = None,
        speaker: SpeakerSource | None = None,
        embeds: Embeds | None = None,
    ) -> Array:
        """float32 [len(ids) - start, rows of the head]: row i holds the scores after `ids[start + i]`.

        `ids[:start]` go through prefill, and the rest through decode. With `image` or `audio`, `ids` already
        hold one placeholder for each of its vectors; Whisper has none. A `speaker` takes the place of the first id.
        """
        tokens = Tokens.of(ids)
        if image is not None:
            from coremill.media import images as image_files
            from coremill.pipelines.vision.run import views

            view = views.view_of(image_files.read_page(image), views.vision_recipe(self._runner.manifest))
            tokens = views.with_image(tokens, view, views.image_vectors(self._runner, view))
        if audio is not None:
            from coremill.media import audio as recordings
            from coremill.pipelines.qwen3_asr import run

            tokens = run.with_audio(self._runner, tokens, recordings.read_samples(audio))
        if speaker is not None:
            voice = choose_voice(self._runner, None, speaker)
            tokens = with_speaker(self._runner, tokens, voice)
        return Session(self._runner).logits(tokens.with_embeds(embeds), start)

    def ocr(
        self,
        image: "ImageSource",
        *,
        prompt: str | None = None,
        task: str | None = None,
        max_tokens: int | None = None,
    ) -> "OcrResult":
        """The text of a Pillow image, or of every page of a file. `task` is page, block, layout or table."""
        from coremill.pipelines.vision.run.ocr import OcrResult

        pages = self.stream_ocr(image, prompt=prompt, task=task, max_tokens=max_tokens)
        return OcrResult.of([page.result() for page in pages])

    def stream_ocr(
        self,
        *images: "ImageSource",
        prompt: str | None = None,
        task: str | None = None,
        max_tokens: int | None = None,
    ) -> "OcrPages":
        """As `ocr`, for any number of images: a stream of text for each page."""
        from coremill.pipelines.vision.run.ocr import OcrPages, OcrTask

        return OcrPages(OcrTask(self._runner, prompt, task, max_tokens), images)

    def transcribe(
        self,
        audio: "AudioSource",
        *,
        language: str | None = None,
        context_text: str | None = None,
        max_tokens: int | None = None,
        translate: bool | None = None,
        timestamps: bool = True,
        word_times: bool = False,
        temperature: float = 0.0,
        fallback: bool = True,
        carry_text: bool = False,
        route: str | None = None,
        track: int | None = None,
    ) -> "Transcript":
        """The speech in a file, its bytes, or 16 kHz float samples. `max_tokens` is for each window or segment.

        In a bundle with a router, `route` names the model to use in place of its choice.
        """
        from coremill.pipelines.qwen3_asr.run import transcribe
        from coremill.transcription.transcript import TranscribeOptions

        options = TranscribeOptions(
            language,
            context_text,
            max_tokens,
            translate,
            timestamps,
            word_times,
            temperature,
            fallback,
            carry_text,
            track,
        )
        if self._router:
            return self._router.transcribe(audio, options, route)
        if route is not None:
            raise OptionError("This bundle has one model, and no router. Leave out `route`.", "route")
        return transcribe(self._runner, audio, options)

    @cached_property
    def _router(self) -> "Router | None":
        if (recipe := self._runner.manifest.settings.router) is None:
            return None
        from coremill.pipelines.qwen3_asr.run import Router

        return Router(self._runner, recipe)

    def speak(
        self,
        text: str,
        *,
        voice: str | None = None,
        speaker: SpeakerSource | None = None,
        split_sentences: bool = True,
        max_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = 50,
        top_p: float | None = 0.95,
        seed: int | None = None,
        sound: bool = True,
    ) -> "Speech":
        """The codec's indices, and their sound if the bundle can make it.

        `speaker` is a vector, its file or a recording. With `sound=False`, only the indices are made.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        synthesizer = self._synthesizer(voice, speaker, sampling, max_tokens)
        is_heard = sound and self.makes_sound
        return synthesizer.speak(
            text, split_sentences, SoundMaker(self._runner, seed).decode if is_heard else None
        )

    def stream_speech(
        self,
        text: str,
        *,
        voice: str | None = None,
        speaker: SpeakerSource | None = None,
        max_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = 50,
        top_p: float | None = 0.95,
        seed: int | None = None,
    ) -> "Iterator[Utterance]":
        """Yields each sentence with its sound, before the next is begun. The options are those of `speak`."""
        sampling, decode = Sampling(temperature, top_k, top_p, seed), SoundMaker(self._runner, seed).decode
        return self._synthesizer(voice, speaker, sampling, max_tokens).stream(text, True, decode)

    def synthesize(
        self,
        codes: Sequence[int] | Array,
        *,
        voice: str | None = None,
        speaker: SpeakerSource | None = None,
        seed: int | None = None,
    ) -> Array:
        """The float32 samples of the codec's indices. `seed` decides the vocoder's noise."""
        return SoundMaker(self._runner, seed).decode(codes, choose_voice(self._runner, voice, speaker))

    def encode_voice(self, recording: "AudioSource") -> Array:
        """The vector for `speaker`, from a sound file or from float samples at `sample_rate`."""
        from coremill.pipelines.plapre.run.voices import voice_of

        return voice_of(self._runner, recording)

    @property
    def makes_sound(self) -> bool:
        """Whether it holds a codec and a vocoder."""
        return self._runner.manifest.settings.codec is not None

    @property
    def sample_rate(self) -> int:
        """Of its speech."""
        return speaker_recipe(self._runner.manifest).prompt.sample_rate

    def _synthesizer(
        self, voice: str | None, speaker: SpeakerSource | None, sampling: Sampling, max_tokens: int
    ) -> "Synthesizer":
        from coremill.pipelines.plapre.run.synthesizer import Synthesizer

        runner, vector = self._runner, choose_voice(self._runner, voice, speaker)
        return Synthesizer(runner, vector, Sampler(runner.tokenizer.has_token, sampling), max_tokens)

    def self_test(self) -> SelfTestResult:
        """Replay the probe that `convert(self_test=True)` stored, on this bundle's engine."""
        if self._router:  # the worse of its models
            results = [Bundle(self._router.open(route)).self_test() for route in self._runner.manifest.routes]
            return max(results, key=lambda result: (not result.passed, result.worst / result.tolerance))
        if (test := self._runner.manifest.self_test) is None:
            raise WrongTaskError(
                "This bundle has no self-test. Convert with `self_test=True`, or run `doctor()`."
            )
        return replay(self._runner, test)

    @cached_property
    def _decider(self) -> Decider:
        return Decider(self._runner)

    def decide(self, request: dict[str, Any], *, truncate: bool = False) -> dict[str, Any]:
        """Answer closed questions. With `truncate`, a document that is too long is cut, not refused."""
        return self._decider.decide(request, truncate)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._runner)

    def stream_embeddings(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> Iterator[Array]:
        """The rows of `embed`, one at a time."""
        embedder = self._embedder
        start, width = embedder.choose_prompt(prompt, prompt_name), embedder.width(dimensions)
        return embedder.vectors(as_texts(texts), start, width, normalize, switch("truncate", truncate))

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> Array:
        """float32 [texts, width], pooled and normalised as the model says. A long text is read in windows.

        `prompt` goes before each text, and `prompt_name` picks one of the model's own.
        """
        vectors = np.empty((len(listed := as_texts(texts)), self._embedder.width(dimensions)), np.float32)
        rows = self.stream_embeddings(
            listed,
            prompt=prompt,
            prompt_name=prompt_name,
            dimensions=dimensions,
            normalize=normalize,
            truncate=truncate,
        )
        for index, row in enumerate(rows):
            vectors[index] = row
        return vectors


def open_runner(
    path: PathLike,
    engine: str = "auto",
    compute_units: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Runner:
    folder, manifest = open_bundle(path, revision, subfolder)
    if not manifest.source.model:  # another tool's, whose end ids are only those of its configs
        manifest = with_turn_end(folder, manifest)
    return Runner(folder, manifest, select_engine(engine, compute_units))


def load(
    path: PathLike,
    engine: str = "auto",
    compute_units: str | None = None,
    *,
    prefix_caches: int = 1,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Bundle:
    """Open a bundle: a folder, a zip of one, or a hub id. It keeps the caches of that many finished replies."""
    return Bundle(open_runner(path, engine, compute_units, revision, subfolder), prefix_caches)

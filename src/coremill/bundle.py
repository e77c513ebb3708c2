"""Open a bundle on an engine. Each pipeline adds its methods in a subclass of `Bundle`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from coremill.engines.select import select_engine
from coremill.errors import WrongTaskError
from coremill.formats.manifest.storage import described
from coremill.formats.opening import open_bundle
from coremill.formats.tensors import Array
from coremill.registry import all_pipelines, find_pipeline
from coremill.runtime.prefix_cache import PrefixCache
from coremill.runtime.prompt_test import prompt_faults
from coremill.runtime.runner import Runner
from coremill.runtime.self_test import SelfTestResult, replay
from coremill.runtime.session import Session
from coremill.runtime.step import Embeds, Tokens
from coremill.utils.files import PathLike
from coremill.utils.keywords import check_int

if TYPE_CHECKING:  # Pillow and the sound libraries are loaded only for those who use them
    from coremill.media.audio import AudioSource
    from coremill.media.images import ImageSource


class Bundle:
    """A loaded model. Create it with `coremill.load`, which returns the subclass for its task. Thread-safe.

    A method of another task's subclass raises `WrongTaskError`.
    """

    def __init__(self, runner: Runner, prefix_caches: int = 1) -> None:
        self._runner = runner
        self._cache = PrefixCache(runner, check_int("prefix_caches", prefix_caches, 0) or 0)

    def __getattr__(self, name: str) -> Any:
        purposes = [each.methods[name] for each in all_pipelines().values() if name in each.methods]
        if not purposes:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def refuse(*arguments: object, **keywords: object) -> NoReturn:
            raise self._runner.manifest.cannot(purposes[0])

        return refuse

    @property
    def engine(self) -> str:
        """The name of the engine that runs it."""
        return self._runner.engine.name

    @property
    def folder(self) -> Path:
        """The folder that holds the bundle's files."""
        return self._runner.folder

    @property
    def context(self) -> int:
        """The most tokens that a sequence can have."""
        return self._runner.manifest.context

    @property
    def makes_sound(self) -> bool:
        """Whether it can turn text into sound."""
        return False

    @property
    def sample_rate(self) -> int:
        """The sample rate of its speech, in hertz."""
        raise self._runner.manifest.cannot("speak")

    def self_test(self) -> SelfTestResult:
        """Replay the probes that were stored at conversion: the prompts' ids, and the logits on this bundle's engine.

        A bundle that holds several models gives the worst of their results.

        Raises:
            WrongTaskError: No probe was stored.
        """
        manifest = self._runner.manifest
        if manifest.routes:
            results = [Bundle(self._runner.open_route(route)).self_test() for route in manifest.routes]
            return max(results, key=lambda result: (not result.passed, result.worst / result.tolerance))
        prompts = manifest.text.prompt_test
        if manifest.self_test is None and prompts is None:
            raise WrongTaskError(
                "This bundle has no self-test. Convert with `self_test=True`, or run `doctor()`."
            )
        result = SelfTestResult((), math.inf)
        if manifest.self_test:
            result = replay(self._runner, manifest.self_test)
        faults = prompt_faults(self._runner.tokenizer, prompts) if prompts else ()
        return replace(result, prompt_faults=faults)


class DecoderBundle(Bundle):
    """A bundle with a decoder, which gives logits. A subclass overrides the hook of each input that it takes."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, special tokens included."""
        tokens = Tokens.of(ids)
        Session(self._runner).check_ids(tokens)
        return self._runner.tokenizer.decode(tokens.ids.tolist(), keep_special=True)

    def logits(
        self,
        ids: Sequence[int] | Array,
        start: int = 0,
        image: "ImageSource | None" = None,
        audio: "AudioSource | None" = None,
        speaker: Any = None,
        embeds: Embeds | None = None,
    ) -> Array:
        """Return the logits after each id from `start` on, as float32 [len(ids) - start, vocabulary].

        Args:
            ids: Token ids. They already hold a placeholder for each vector that an encoder puts in the prompt.
            start: How many of them go through prefill. The rest go through decode.
            image: A picture, for a model that reads them.
            audio: A recording, for a model that transcribes.
            speaker: A voice, which takes the place of the first id.
            embeds: Input embeddings to use in place of tokens, by the index at which they start.
        """
        tokens = Tokens.of(ids)
        for value, add in (
            (image, self._with_image),
            (audio, self._with_audio),
            (speaker, self._with_speaker),
        ):
            if value is not None:
                tokens = add(tokens, value)
        return Session(self._runner).logits(tokens.with_embeds(embeds), start)

    def text_prompt(self, source: Any, raw: bool, system: str | None) -> Tokens:
        """Return the decoder's input for a text or messages, as `record` and `diagnose` need it."""
        raise self._runner.manifest.cannot("continue a text")

    def audio_prompt(self, samples: Array, language: str | None) -> Tokens:
        """Return the decoder's input for one window of sound, as `record` and `diagnose` need it."""
        raise self._runner.manifest.cannot("hear audio")

    def _with_image(self, tokens: Tokens, image: Any) -> Tokens:
        raise self._runner.manifest.cannot("read images")

    def _with_audio(self, tokens: Tokens, audio: Any) -> Tokens:
        raise self._runner.manifest.cannot("hear audio")

    def _with_speaker(self, tokens: Tokens, speaker: Any) -> Tokens:
        raise self._runner.manifest.cannot("speak")


def bundle_on(runner: Runner, prefix_caches: int = 1) -> Bundle:
    """Wrap a runner in the subclass of `Bundle` that its manifest calls for."""
    pipeline = find_pipeline(runner.manifest.pipeline)
    bundle: Bundle = pipeline.load(pipeline.bundle)(runner, prefix_caches)
    return bundle


def open_runner(
    path: PathLike,
    engine: str = "auto",
    compute_units: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Runner:
    """Open a bundle for running its plans. The arguments are those of `load`."""
    folder, manifest = open_bundle(path, revision, subfolder)
    if not manifest.source.model:  # another tool's, of which nothing was worked out at conversion
        manifest = described(folder, manifest)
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
    """Open a bundle, and return the subclass of `Bundle` for its task.

    Args:
        path: A folder, a zip of one, or a hub id.
        engine: One of `ENGINE_NAMES`. "auto" is Core ML where that can run, and else the interpreter.
        compute_units: One of `COMPUTE_UNITS`, for Core ML.
        prefix_caches: How many finished replies keep their KV cache, for later prompts that start alike.
        revision: A branch, tag or commit on the hub.
        subfolder: The bundle's folder within `path`.

    Raises:
        CoremillError: The path is no bundle, or the bundle is damaged.
    """
    return bundle_on(open_runner(path, engine, compute_units, revision, subfolder), prefix_caches)

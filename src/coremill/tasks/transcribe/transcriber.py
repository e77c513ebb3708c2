"""Transcribe a recording of any length, a segment at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from coremill.errors import ContextFullError, OptionError, warn
from coremill.formats.manifest.recipes import AttendedRecipe
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, AudioSource, cut_at_pause, open_recording, split_at_pauses
from coremill.pipelines.whisper.run.windows import WindowListener
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.session import Session, check_fit
from coremill.runtime.step import Tokens
from coremill.tasks.text.generation import TextStream
from coremill.tasks.transcribe import prompts
from coremill.tasks.transcribe.encoding import audio_recipe, with_audio
from coremill.transcription.transcript import Segment, TranscribeOptions, Transcript
from coremill.utils import progress

_REPLY_TOKENS_PER_SECOND = 8  # the room that a segment leaves; brisk English takes about half
_SHORTEST_HALVED = 10 * RATE
_HEADING_TOKENS = 4  # language, its name, the marker, and the end


class PromptListener:
    """For a model that has the sound in its prompt. It writes no times, so a segment runs from cut to cut."""

    def __init__(self, runner: Runner, options: TranscribeOptions) -> None:
        manifest = runner.manifest
        self._runner, self._recipe, self._options = runner, audio_recipe(manifest), options
        for name, purpose in (("translate", "translate"), ("word_times", "time its words")):
            if getattr(options, name):
                raise OptionError(f"This model cannot {purpose}. Whisper can: it takes `{name}`.", name)
        tokenizer, prompt, asked = runner.tokenizer, self._recipe.prompt, options.language
        names = prompt.languages
        self._language = None if asked is None else names[prompts.language_code(names, asked)]
        self._before, self._after = prompts.prompt_around(
            prompt, tokenizer, options.context_text or "", self._language
        )
        ends = (tokenizer.find(token) for token in prompt.end_tokens)
        self._end_ids = {*manifest.text.end_ids, *(id for id in ends if id is not None)}

        fixed = len(self._before) + len(self._after) + _HEADING_TOKENS
        per_second = self._recipe.vectors_of_samples(RATE) + _REPLY_TOKENS_PER_SECOND
        self._longest = RATE * min((manifest.context - fixed) // per_second, prompt.max_seconds)
        if self._longest < RATE:
            raise ContextFullError(
                f"The prompt and one second of audio need {fixed + per_second} tokens, but this bundle's context is "
                f"{manifest.context}. Shorten `context_text`, or convert again with a larger `context`."
            )

    def prompt(self, samples: Array) -> Tokens:
        placeholders = [self._recipe.audio_id] * self._recipe.vectors_of_samples(len(samples))
        check_fit(len(ids := [*self._before, *placeholders, *self._after]), self._runner.manifest.context)
        return with_audio(self._runner, Tokens.of(ids), samples)

    def _segment(self, samples: Array, start: int) -> Segment:
        runner, options, prompt = self._runner, self._options, self.prompt(samples)
        sampler = Sampler(runner.tokenizer.has_token, Sampling(options.temperature, seed=0))
        reply = TextStream(Session(runner), prompt, sampler, options.max_tokens, self._end_ids).result()
        language, text = prompts.read_reply(
            self._recipe.prompt, runner.tokenizer, [id for id in reply.tokens if id not in self._end_ids]
        )
        times = start / RATE, (start + len(samples)) / RATE
        return Segment(*times, text, self._language or language, reply.tokens, reply.stop_reason)

    def _whole_segments(self, samples: Array, start: int) -> Iterator[Segment]:
        """Transcribe a piece, in halves if its text has no room in the context, as that of fast speech may not."""
        segment = self._segment(samples, start)
        if segment.stop_reason != "context" or len(samples) < _SHORTEST_HALVED:
            yield segment
            return
        first, second = cut_at_pause(samples, len(samples) * 2 // 3)
        yield from self._whole_segments(first, start)
        yield from self._whole_segments(second, start + len(first))

    def segments(self, blocks: Iterator[Array], reached: Callable[[int], None]) -> Iterator[Segment]:
        done = 0
        for samples in split_at_pauses(blocks, self._longest):
            reached(done)
            yield from self._whole_segments(samples, done)
            done += len(samples)


def _warn_of_cuts(name: str, cut: Sequence[Segment], count: int) -> None:
    cure = (
        "Convert again with a larger `context`" if cut[0].stop_reason == "context" else "Raise `max_tokens`"
    )
    warn(
        f"{name}: the text of {len(cut)} of {count} segments was cut short, first that "
        f"from {cut[0].start:.1f} to {cut[0].end:.1f} s. {cure}, or give shorter clips."
    )


def listener_for(runner: Runner, options: TranscribeOptions) -> PromptListener | WindowListener:
    if isinstance(recipe := runner.manifest.settings.audio, AttendedRecipe):
        return WindowListener(runner, recipe, options)
    return PromptListener(runner, options)


def transcribe(runner: Runner, audio: AudioSource, options: TranscribeOptions) -> Transcript:
    listener, length = listener_for(runner, options), 0
    with open_recording(audio, options.track) as recording:
        activity, total = f"Transcribing {recording.name}", math.ceil(recording.seconds) + 1

        def counted() -> Iterator[Array]:
            nonlocal length
            for block in recording.blocks:
                length += len(block)
                yield block

        def reached(sample: int) -> None:
            progress.report(activity, min(sample // RATE, total - 1), total)

        try:
            segments = tuple(listener.segments(counted(), reached))
        finally:
            progress.report(activity, total, total)
    if cut := [segment for segment in segments if segment.stop_reason != "eos"]:
        _warn_of_cuts(recording.name, cut, len(segments))
    spoken = Counter[str | None]({None: 0})
    for segment in filter(lambda each: each.language, segments):
        spoken[segment.language] += 1 + round((segment.end - segment.start) * RATE)
    return Transcript(
        prompts.joined(segment.text for segment in segments),
        spoken.most_common(1)[0][0],
        cut[0].stop_reason if cut else "eos",
        runner.engine.name,
        segments,
        length / RATE,
    )

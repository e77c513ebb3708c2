"""Decode one window of sound: the prompt, the timestamp rules, and temperature fallback."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.manifest.recipes import AUDIO, ENCODED
from coremill.formats.tensors import Array
from coremill.media.log_mel import log_mel
from coremill.pipelines.whisper.recipe import WhisperRecipe
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler, Sampling, check_finite
from coremill.runtime.session import Session, StopReason
from coremill.runtime.step import Tokens, require_finite_embeddings
from coremill.transcription.languages import Guess
from coremill.transcription.transcript import TranscribeOptions, compression_ratio

Encoded = Mapping[str, Array]  # the encoder's results, which the decoder is given
_REPLY_TOKENS = 224  # Whisper's limit for a window. A shorter context keeps half for the prompt


def padded_inputs(recipe: WhisperRecipe, samples: Array) -> dict[str, Array]:
    """Pad samples to one window, and return both inputs that an encoder may take: `features` and `samples`."""
    if len(samples) > recipe.window_samples:
        rate = recipe.features.sample_rate
        raise CoremillError(
            f"The audio is {len(samples) / rate:.1f} s long, and one window holds {recipe.window_samples / rate:g}."
        )
    padded = np.pad(samples, (0, recipe.window_samples - len(samples)))
    return {"samples": padded, "features": log_mel(padded, recipe.mel_bands, recipe.features)}


def encode_window(runner: Runner, recipe: WhisperRecipe, samples: Array) -> dict[str, Array]:
    """Run the encoder on up to one window of samples, and return what the decoder attends to."""
    results = runner.run_encoder(AUDIO, padded_inputs(recipe, samples))
    require_finite_embeddings(next(iter(results.values())), "audio", AUDIO)  # all are made from one tensor
    return results


def without_spans(recipe: WhisperRecipe, encoded: Encoded, spans: Iterable[tuple[int, int]]) -> Encoded:
    """Return the encoder's results with those for some spans of samples left out. The rest repeat to fill the gap."""
    is_kept = np.ones(recipe.vectors, bool)
    for start, stop in spans:
        is_kept[start // recipe.vector_samples : stop // recipe.vector_samples] = False
    kept = np.resize(np.flatnonzero(is_kept), recipe.vectors)
    return {key: values.take(kept, -1 if key == ENCODED else -2) for key, values in encoded.items()}


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


class WindowRules:
    """Whisper's token suppression and timestamp rules, as a sampler's constraint.

    It also sums the chosen tokens' log-probabilities among those that were allowed.
    """

    def __init__(self, recipe: WhisperRecipe, has_times: bool, opens_text: bool = True) -> None:
        self._recipe = recipe
        self._suppressed_first = recipe.suppressed_first if opens_text else ()
        self._has_times = has_times
        self._scores = np.empty(0)
        self.ids: list[int] = []
        self.total_logprob = 0.0

    def _apply_timestamp_rules(self, scores: Array) -> None:
        tokens, ids = self._recipe.tokens, self.ids
        first_time = tokens.first_time
        scores[tokens.no_times] = -np.inf
        if not ids:
            scores[:first_time] = scores[first_time + self._recipe.latest_first_time + 1 :] = -np.inf
            return
        ends_text = ids[-1] >= first_time and len(ids) > 1 and ids[-2] < first_time
        if ends_text:
            scores[: tokens.end] = -np.inf
        elif ids[-1] >= first_time:
            scores[first_time:] = -np.inf
        latest = next(id for id in reversed(ids) if id >= first_time)
        scores[first_time : latest + (not ends_text)] = -np.inf  # so no segment is empty
        shares = _softmax(scores)
        if shares[first_time:].sum() > shares[:first_time].max():
            scores[:first_time] = -np.inf

    def allowed(self, logits: Array) -> Array:
        """Return a boolean mask of the token ids that may come next."""
        self._scores = scores = logits.copy()
        scores[[*self._recipe.suppressed, *(() if self.ids else self._suppressed_first)]] = -np.inf
        if self._has_times:
            self._apply_timestamp_rules(scores)
        return np.asarray(scores > -np.inf)

    def accept(self, id: int) -> None:
        """Record the chosen token and its log-probability."""
        shifted = self._scores - self._scores.max()
        self.total_logprob += float(shifted[id] - np.log(np.exp(shifted).sum()))
        self.ids.append(id)


@dataclass(frozen=True)
class WindowPrompt:
    """All that a window's reply follows from."""

    encoded: Encoded
    earlier: Sequence[int]  # text from before the window
    language: str
    has_times: bool
    settled: Sequence[int] = ()  # the window's own first words, which the reply goes on from


@dataclass(frozen=True)
class WindowReply:
    """The tokens decoded for one window, with the figures that decide on fallback."""

    ids: list[int]  # without the end token
    stop_reason: StopReason
    temperature: float
    mean_logprob: float
    compression_ratio: float
    no_speech_probability: float


class WindowDecoder:
    """Decodes one window at a time, with temperature fallback."""

    def __init__(self, runner: Runner, recipe: WhisperRecipe, options: TranscribeOptions) -> None:
        self._runner = runner
        self._recipe = recipe
        self._options = options
        context = runner.manifest.context
        self._max_tokens = options.max_tokens or (_REPLY_TOKENS if context >= _REPLY_TOKENS else context // 2)
        self._any = np.ones(runner.manifest.vocabulary, bool)  # some tokenizers lack the times
        self._random = np.random.default_rng(0)  # a file gives the same text each time

    def _start(self, encoded: Encoded, earlier: Sequence[int]) -> tuple[Session, Array]:
        """Feed the earlier text and the start token, and return the session with its logits."""
        session, tokens = Session(self._runner), self._recipe.tokens
        ids = [tokens.previous, *earlier, tokens.start] if earlier else [tokens.start]
        logits = session.extend(replace(Tokens.of(ids), given=encoded))
        check_finite(logits)
        return session, logits

    def guess_language(self, encoded: Encoded) -> Guess:
        """Return the code of the most likely language, with its share among the languages."""
        languages = self._recipe.languages
        _, logits = self._start(encoded, [])
        shares = _softmax(logits[[each.id or 0 for each in languages.values()]])
        return Guess(list(languages)[shares.argmax()], float(shares.max()))

    def text_of(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, without timestamps and special tokens."""
        return self._runner.tokenizer.decode([id for id in ids if id < self._recipe.tokens.end])

    def attempt(self, prompt: WindowPrompt, temperature: float, most: int | None = None) -> WindowReply:
        """Decode a window once. `most` lowers the limit on its tokens."""
        recipe, encoded = self._recipe, prompt.encoded
        limit = min(self._max_tokens, most or self._max_tokens)
        session, logits = self._start(encoded, prompt.earlier)
        no_speech = float(_softmax(logits)[recipe.tokens.no_speech])
        if rest := recipe.opening(prompt.language, bool(self._options.translate), prompt.has_times)[1:]:
            logits = session.logits(replace(Tokens.of(rest), given=encoded), 0)[-1]  # too few for a block
        if prompt.settled:
            logits = session.extend(replace(Tokens.of(prompt.settled), given=encoded))
        rules = WindowRules(recipe, prompt.has_times, opens_text=not prompt.settled)
        sampler = Sampler(self._any, Sampling(temperature), constraint=rules, random=self._random)
        reason: StopReason = "context"
        for id, _ in session.generate(logits, sampler):
            if id == recipe.tokens.end or len(rules.ids) == limit:
                reason = "eos" if id == recipe.tokens.end else "max_tokens"
                break
        ids = rules.ids[:-1] if reason == "eos" else rules.ids
        text, mean = self.text_of(ids).strip(), rules.total_logprob / (len(ids) + 1)
        return WindowReply(ids, reason, temperature, mean, compression_ratio(text), no_speech)

    def decode(self, prompt: WindowPrompt) -> WindowReply | None:
        """Decode a window, or return None if nobody speaks.

        If every temperature fails, it returns the likeliest reply that does not loop.
        """
        limits, first = self._recipe.fallback, self._options.temperature
        higher = [each for each in limits.temperatures if each > first and self._options.fallback]
        failed = []
        for temperature in (first, *higher):
            reply = self.attempt(prompt, temperature)
            is_unsure = reply.mean_logprob < limits.mean_logprob
            if is_unsure and reply.no_speech_probability > limits.no_speech:
                return None
            if not is_unsure and reply.compression_ratio <= limits.compression_ratio:
                return reply
            failed.append(reply)
        return max(failed, key=lambda r: (r.compression_ratio <= limits.compression_ratio, r.mean_logprob))

"""Generate a reply one token at a time, and the types of its results."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from coremill.formats.tensors import Array
from coremill.pipelines.text.run.logprobs import Logprob, logprob_of
from coremill.pipelines.text.run.proposals import DraftModel, Proposals
from coremill.pipelines.text.run.reading import ReplyReader, ToolCall
from coremill.runtime.detokenizer import Detokenizer
from coremill.runtime.runner import UNKNOWN_LOGIT
from coremill.runtime.sampling import Sampler
from coremill.runtime.session import Session, StopReason
from coremill.runtime.step import Tokens
from coremill.utils.keywords import check_int, id_set


@dataclass(frozen=True)
class Generation:
    """A finished reply.

    Attributes:
        text: The answer, without thinking, tool calls or the end token.
        tokens: The generated token ids, with the end token if there was one, as in transformers.
        stop_reason: "eos", "max_tokens", "context", "stop", "tool_calls" or "cancelled".
        engine: The name of the engine that ran the model.
        prompt_tokens: The length of the prompt.
        prompt_seconds: The time that prefill took.
        decode_seconds: The time that the tokens after the first took.
        cached_tokens: How many of the prompt's tokens were already in the KV cache.
        reasoning: The model's thinking, if any.
        tool_calls: The calls that it made, in OpenAI's shape.
        logprobs: One entry for each token, if they were asked for.
        steps: The decode steps that it took: one for each token, less one for each proposal that was right.
    """

    text: str
    tokens: list[int]
    stop_reason: StopReason
    engine: str
    prompt_tokens: int
    prompt_seconds: float = field(compare=False)
    decode_seconds: float = field(compare=False)
    cached_tokens: int = field(default=0, compare=False)
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    steps: int = field(default=0, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to add to a conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: v for key, v in extras.items() if v}


@dataclass(frozen=True)
class Delta:
    """What one token adds to a reply, which may be nothing yet. The last has a `stop_reason`."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprob: Logprob | None
    stop_reason: StopReason | None


@dataclass(frozen=True)
class Candidate:
    """A candidate for a reply's first token: its id, its text, and its logit as `score`."""

    id: int
    text: str
    score: float


class TextStream:
    """A reply in progress. Iterate over it for the text as it comes, or call `result()` for the whole."""

    def __init__(
        self,
        session: Session,
        prompt: Tokens,
        sampler: Sampler | None = None,
        max_tokens: int | None = None,
        end_ids: Collection[int] | None = None,
        *,
        continues: bool = False,
        reader: ReplyReader | None = None,
        logprobs: int | None = None,
        on_end: Callable[[Generation], None] | None = None,
        speculate: bool = True,
        draft: DraftModel | None = None,
    ) -> None:
        runner = session.runner
        self._max_tokens = check_int("max_tokens", max_tokens, 1)
        self._manifest = runner.manifest
        self._tokenizer = runner.tokenizer
        self._engine = runner.engine.name
        self._prompt_tokens = len(prompt)
        self._sampler = sampler or Sampler(runner.tokenizer.has_token)
        self._reader = reader or ReplyReader()
        self._end_ids = id_set("end_ids", runner.manifest.text.end_ids if end_ids is None else end_ids)
        self._alternatives = logprobs
        self._on_end = on_end
        self._tokens: list[int] = []
        self._deltas: list[Delta] = []
        self._result: Generation | None = None
        self._decode_seconds = 0.0
        self._steps = 0
        started = time.perf_counter()
        self._first_logits = session.start(prompt)
        self._prompt_seconds = time.perf_counter() - started
        self._cached_tokens = session.cached
        shown = [id for mark in self._reader.marks if (id := self._tokenizer.find(mark)) is not None]
        self._detokenizer = Detokenizer(self._tokenizer, prompt.ids.tolist() if continues else (), shown)
        longest = len(prompt) + (self._max_tokens or session.context)
        self._proposals = Proposals(self._sampler, self._end_ids, longest, draft)
        steps = session.generate(self._first_logits, self._sampler, self._proposals if speculate else None)
        self._running: tuple[Session, Iterator[tuple[int, Array]]] | None = (session, steps)

    def _add(self, text: str, logprob: Logprob | None, reason: StopReason | None) -> None:
        text += self._detokenizer.finish() if reason else ""
        found = self._reader.read(text, is_last=bool(reason), is_cut=reason != "eos")
        if self._reader.stopped:
            reason = "stop"
        elif reason == "eos" and (found.tool_calls or any(delta.tool_calls for delta in self._deltas)):
            reason = "tool_calls"
        self._deltas.append(Delta(found.text, found.reasoning, found.tool_calls, logprob, reason))
        if reason:
            self._end(reason)

    def _end(self, reason: StopReason) -> None:
        deltas = self._deltas
        running, self._running = self._running, None
        self._result = Generation(
            "".join(delta.text for delta in deltas),
            self._tokens,
            reason,
            self._engine,
            self._prompt_tokens,
            self._prompt_seconds,
            self._decode_seconds,
            self._cached_tokens,
            "".join(delta.reasoning for delta in deltas) or None,
            [call for delta in deltas for call in delta.tool_calls],
            None if self._alternatives is None else [delta.logprob for delta in deltas if delta.logprob],
            self._steps,
        )
        if running:
            running[0].release()
            self._proposals.release()
        if self._on_end:
            self._on_end(self._result)

    def _step(self, session: Session, steps: Iterator[tuple[int, Array]]) -> None:
        started, before = time.perf_counter(), session.steps
        token, logits = next(steps)
        self._steps += session.steps - before if self._tokens else 1  # the first came with the prompt
        if self._tokens:
            self._decode_seconds += time.perf_counter() - started
        self._tokens.append(token)
        reason: StopReason | None = None
        if token in self._end_ids:
            reason = "eos"
        elif len(self._tokens) == self._max_tokens:
            reason = "max_tokens"
        elif not session.room:
            reason = "context"
        count = self._alternatives
        logprob = None if count is None else logprob_of(self._tokenizer, logits, token, count)
        self._add("" if reason == "eos" else self._detokenizer.add(token), logprob, reason)

    def deltas(self) -> Iterator[Delta]:
        """Yield a `Delta` for each remaining token, with thinking, tool calls and logprobs as well as text."""
        while self._running:
            try:
                self._step(*self._running)
            except BaseException:
                self._running = None  # its cache may hold half a step, so it is not released for reuse
                self.cancel()
                raise
            yield self._deltas[-1]

    def cancel(self) -> None:
        """End the reply here. `result()` then gives what there is."""
        if not self._result:
            self._add("", None, "cancelled")

    @property
    def first_logits(self) -> Array:
        """The logits from which the first token is chosen."""
        self._manifest.require_logits("Ranking the first token's candidates")
        return self._first_logits

    def candidate(self, id: int) -> Candidate:
        """Return a token id as a candidate for the first token, with its logit."""
        if self._first_logits[id] == UNKNOWN_LOGIT:
            self._manifest.require_logits(f"The score of token {id}")
        return Candidate(id, self._tokenizer.text_of(id), float(self._first_logits[id]))

    def best_candidates(self, count: int) -> list[Candidate]:
        """Return the `count` most likely first tokens, best first."""
        return [self.candidate(int(id)) for id in self._sampler.best(self.first_logits, count)]

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return next(delta.text for delta in self.deltas() if delta.text)

    def result(self) -> Generation:
        """Generate what is left, and return the whole reply."""
        for _ in self.deltas():
            pass
        assert self._result
        return self._result

"""A case is one input, run by the reference once and by the bundle in each stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Protocol

import numpy as np

from coremill.checks.metrics import Comparison, compare, compare_logits, joined, perplexity
from coremill.checks.report.results import GreedyRun
from coremill.checks.verification.reference.model import Expected, Reference
from coremill.formats.manifest import roles
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner
from coremill.runtime.session import Session, argmax
from coremill.runtime.step import Tokens, common_prefix

REPLY_TOKENS = 16


@dataclass(frozen=True)
class Measured:
    """A case's comparisons, and the `sequences` that the decoder ran, with this stage's own vectors in them."""

    comparisons: list[Comparison]
    sequences: list["SequenceCase"] = field(default_factory=list)


class Case(Protocol):
    """An input with the reference's results, on which a bundle can be measured."""

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        """Run the bundle and compare. `limit` is the stage's, on the worst relative error."""


@dataclass(frozen=True)
class SequenceCase:
    """A case whose prompt goes through prefill, and the reference's greedy reply through decode."""

    prompt: Tokens
    reply: list[int]
    expected: Expected

    @staticmethod
    def of(reference: Reference, prompt: Tokens, context: int) -> "SequenceCase":
        """Run the reference on a prompt and on its own greedy reply."""
        room = min(REPLY_TOKENS, context - len(prompt))
        reply = []
        if room > 0:
            reply = reference.greedy(prompt.ids, room, reference.embedded(prompt.ids, prompt.vectors))
        ids = np.append(prompt.ids, reply).astype(np.int64)
        return SequenceCase(prompt, reply, reference.run(ids, reference.embedded(ids, prompt.vectors)))

    def _recurrent_states(self, runner: Runner, limit: float | None) -> list[Comparison]:
        manifest = runner.manifest
        keys = [port.role.key for port in manifest.outputs("decode") if isinstance(port.role, roles.Memory)]
        if not (keys and self.expected.memory):
            return []
        session, comparisons = Session(runner), []
        session.logits(self.prompt, len(self.prompt))
        for key in keys:
            expected = self.expected.memory[key]
            ours = session.state.arrays[key] / manifest.settings.memory_scales.get(key, 1)
            if ours.ndim > expected.ndim:  # a convolution's inputs, held as rows
                ours = ours.swapaxes(-1, -2)
            comparisons.append(compare(key, ours, expected, limit))
        return comparisons

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        """Compare the logits at every position, and any recurrent states after the prompt."""
        states = self._recurrent_states(runner, limit)
        session, reply = Session(runner), replace(Tokens.of(self.reply), given=self.prompt.given)
        ours = np.concatenate([session.score(self.prompt, len(self.prompt)), session.logits(reply, 0)])
        comparisons = [compare_logits("logits", ours, self.expected.logits, limit)]
        if not self.prompt.vectors:
            own, theirs = (perplexity(logits, self.prompt.ids) for logits in (ours, self.expected.logits))
            comparisons = [replace(comparisons[0], perplexity=own, reference_perplexity=theirs)]
        plans = runner.manifest.plans
        if "prefill" in plans and "score" not in plans and self.reply:  # so far, only decode has run
            session = Session(runner)
            ours = np.vstack([session.extend(self.prompt), session.logits(reply, 0)])
            expected = self.expected.logits[-len(ours) :]
            comparisons.append(compare_logits("logits after prefill", ours, expected, limit))
        return Measured([*states, *comparisons], [self])

    def greedy_decode(self, runner: Runner) -> GreedyRun | None:
        """Let the bundle follow its own tokens, where `measure` feeds it the reference's."""
        if not self.reply:
            return None
        session = Session(runner)
        steps = session.generate(session.extend(self.prompt), argmax)
        tokens = [token for token, _ in islice(steps, len(self.reply))]
        texts = ["", ""]
        if runner.manifest.text.tokenizer:
            texts = [runner.tokenizer.decode(ids, keep_special=True) for ids in (tokens, self.reply)]
        return GreedyRun(common_prefix(tokens, self.reply), tokens, self.reply, *texts)


@dataclass(frozen=True)
class EncodedCase:
    """A prompt that holds an encoder's vectors: encode, compare, splice them in, and run the sequence."""

    name: str
    encode: Callable[[Runner], Array]
    expected: Array
    splice: Callable[[Array], Tokens]
    sequence: SequenceCase

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        """Compare the encoder's vectors, and then the logits that follow from them."""
        vectors = self.encode(runner)
        encoded = replace(compare(self.name, vectors, self.expected, limit), is_decoder_input=True)
        if not np.isfinite(vectors).all():
            return Measured([encoded])
        decoded = replace(self.sequence, prompt=self.splice(vectors)).measure(runner, limit)
        return replace(decoded, comparisons=[encoded, *decoded.comparisons])


@dataclass(frozen=True)
class WindowedCase:
    """A text or recording that is longer than the context, in windows that each start from an empty cache."""

    windows: Sequence[Case]

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        """Measure each window, and merge the comparisons of the same name."""
        parts = [window.measure(runner, limit) for window in self.windows]
        found = [comparison for part in parts for comparison in part.comparisons]
        by_name = [
            joined([c for c in found if c.name == name]) for name in dict.fromkeys(c.name for c in found)
        ]
        return Measured(by_name, [sequence for part in parts for sequence in part.sequences])

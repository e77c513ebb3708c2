"""Prefill and decode one sequence."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import numpy as np

from coremill.errors import ContextFullError, CoremillError, WrongTaskError
from coremill.formats.manifest import Manifest, roles
from coremill.formats.manifest.schema import MAX_CONTEXT
from coremill.formats.tensors import Array
from coremill.runtime.rewinding import Rewinding
from coremill.runtime.runner import HostState, Outcome, Runner
from coremill.runtime.step import Step, Tokens

StopReason = Literal["eos", "max_tokens", "context", "stop", "tool_calls", "cancelled"]
# From the ids so far and the most that fit a step, to a guess at those that follow.
Proposer = Callable[[Sequence[int], int], list[int]]


def argmax(logits: Array) -> int:
    """Choose the next token greedily."""
    return int(logits.argmax())


def check_fit(needed: int, context: int, subject: str = "The prompt") -> None:
    """Raise `ContextFullError` if `needed` tokens exceed the context."""
    if needed > context:
        larger = f", or convert again with `context` above {needed}" if needed < MAX_CONTEXT else ""
        raise ContextFullError(
            f"{subject} has {needed} tokens, but this bundle's context is {context}. Shorten it{larger}."
        )


def writable_slots(manifest: Manifest, plan: str) -> float:
    """Return the slot at which a step's rows must end. A state takes the padding too, and may have slack for it."""
    slots = [
        state.shape[-2] for call in manifest.plans[plan].calls for state in manifest.function(call).states
    ]
    return max(manifest.context_of(plan), min(slots, default=math.inf))


class Session:
    """One sequence and its KV cache. No token is ever fed twice, as a recurrent state would count it twice."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._manifest = runner.manifest
        if self._manifest.routes:
            raise self._manifest.cannot("generate tokens")
        if "decode" not in self._manifest.plans:
            raise WrongTaskError(f"A bundle in the {self._manifest.layout} layout generates no tokens.")
        self._ladders = {phase: self._manifest.plans_of(phase) for phase in ("decode", "prefill", "score")}
        self.rewinding = Rewinding.of(self._manifest)
        self.state = HostState()
        self.ids: list[int] = []
        self.cached = 0  # how many of the prompt's tokens `start` did not have to feed
        self.steps = 0  # how many times a decode plan has run
        self._written = (
            0  # the most tokens that the cache has held, as those that were taken back stay in a ring
        )
        self._next_position = 0
        self._given: Mapping[str, Array] = {}
        self._outcome = Outcome({})  # of the latest step

    @staticmethod
    def after(runner: Runner, prompt: Tokens, state: HostState) -> "Session":
        """Return a session that continues from a `state` that already holds `prompt`."""
        session = Session(runner)
        session.state = state
        session.ids = prompt.ids.tolist()
        session._next_position = int(prompt.positions.max()) + 1
        session._given = prompt.given
        return session

    @property
    def context(self) -> int:
        """The most tokens that the sequence can have."""
        return self._manifest.context_of("decode")

    @property
    def room(self) -> int:
        """How many more tokens fit in the context."""
        return self.context - len(self.ids)

    def start(self, prompt: Tokens) -> Array:
        """Feed a whole prompt, and return the logits after it."""
        return self.extend(prompt)

    def release(self) -> None:
        """Mark the session as finished. A reusable one goes back to its prefix cache."""

    def extend(self, tokens: Tokens) -> Array:
        """Feed `tokens` the fastest way, and return the logits after the last."""
        if not len(tokens):
            raise CoremillError("The prompt is empty. Give at least one token.")
        tokens = self._admit(tokens)
        prefill = self._manifest.plans.get("prefill")
        if prefill and prefill.whole_prompt and not self.ids and len(tokens) == prefill.tokens:
            *_, logits = self._steps("prefill", tokens)
        else:
            # The last token needs a decode step. What is left after whole blocks goes with it, if it fits.
            left = (len(tokens) - 1) % (prefill.tokens if prefill else 1) + 1
            cut = len(tokens) - (left if left <= self.rewinding.step else 1)
            *_, logits = (
                *self._steps("prefill", tokens.cut(0, cut)),
                *self._steps("decode", tokens.cut(cut, len(tokens))),
            )
        assert logits is not None
        return np.asarray(logits[-1])

    def can_take_back(self, count: int) -> bool:
        """Return whether the last `count` tokens can be taken back."""
        return not count or self.rewinding.allows(len(self.ids) - count, max(self._written, len(self.ids)))

    def take_back(self, count: int) -> None:
        """Forget the last `count` tokens. Their keys stay in the cache, masked, until others replace them."""
        if not (0 <= count <= len(self.ids) and self.can_take_back(count)):
            raise CoremillError(f"This sequence of {len(self.ids)} tokens cannot take {count} back.")
        self._written = max(self._written, len(self.ids))
        del self.ids[len(self.ids) - count :]
        self._next_position -= count

    def generate(
        self, logits: Array, choose: Callable[[Array], int], propose: Proposer | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield each next token with the logits that it was chosen from, until the context is full.

        A token is fed only when the next one is asked for, and proposed tokens ride in the same step. Every token
        still comes from `choose`: a proposal that equals it only saves a step, so it cannot change the reply.
        """
        can_propose = self.rewinding.why_no_proposals is None
        ahead: list[tuple[int, Array]] = []  # the proposals in the cache, each with the logits after it
        while True:
            token = choose(logits)
            yield token, logits
            if not self.room:
                return
            if ahead and ahead[0][0] == token:
                logits = ahead.pop(0)[1]
                self.ids.append(token)
                self._next_position += 1
                continue
            most = self._capacity(self._plan_for("decode", 1)) - 1
            proposed = propose([*self.ids, token], most)[:most] if propose and can_propose and most else []
            tokens = self._admit(replace(Tokens.of([token, *proposed]), given=self._given))
            (rows,) = self._steps("decode", tokens)
            assert rows is not None
            self.take_back(len(proposed))  # at once, as the caller may stop at any token
            logits, ahead = rows[0], list(zip(proposed, rows[1:], strict=True))

    def logits(self, tokens: Tokens, start: int) -> Array:
        """Prefill `tokens[:start]`, decode the rest, and return the logits after each decoded token."""
        if not 0 <= start <= len(tokens):
            raise CoremillError(f"start is {start}, but there are {len(tokens)} tokens.")
        self._manifest.require_logits("`logits()`")
        tokens = self._admit(tokens)
        self._prefill(tokens.cut(0, start))
        return self._decoded(tokens.cut(start, len(tokens)))

    def score(self, tokens: Tokens, start: int) -> Array:
        """Return the logits after every token: in blocks up to `start` where the bundle can, and then by decode."""
        self._manifest.require_logits("Scoring a text")
        tokens = self._admit(tokens)
        blocks = self._stacked(self._steps("score", tokens.cut(0, start)))
        return np.concatenate([blocks, self._decoded(tokens.cut(start, len(tokens)))])

    def results(self, tokens: Tokens, keys: Sequence[str]) -> list[Array]:
        """Feed `tokens`, and return the result that each key names, as [groups, tokens, width]."""
        steps, done = [], len(self.ids)
        for _ in self._steps("prefill", self._admit(tokens)):
            found = (np.array(self._outcome.result(key), ndmin=4)[0] for key in keys)
            steps.append([rows[:, : len(self.ids) - done] for rows in found])
            done = len(self.ids)
        return [np.concatenate(rows, axis=1) for rows in zip(*steps, strict=True)]

    def check_ids(self, tokens: Tokens) -> None:
        """Raise if a token id is outside the vocabulary."""
        rows = self._manifest.vocabulary
        outside = tokens.ids[(tokens.ids < 0) | (tokens.ids >= rows)]
        if len(outside):
            raise CoremillError(
                f"Token id {outside[0]} has no row in this model, which has {rows}. "
                "Check that the tokenizer belongs to the model."
            )

    def _admit(self, tokens: Tokens) -> Tokens:
        """Check `tokens`, and move their positions to follow what came before."""
        manifest = self._manifest
        check_fit(len(self.ids) + len(tokens), self.context)
        self.check_ids(tokens)
        if tokens.vectors and not any(port.role == roles.Embeddings() for port in manifest.inputs("decode")):
            raise CoremillError(
                f'The {manifest.layout} layout takes ids, not vectors. Use `layout="native"`.'
            )
        self._given = tokens.given
        return replace(tokens, positions=tokens.positions + self._next_position)

    def _prefill(self, tokens: Tokens) -> None:
        for _ in self._steps("prefill", tokens):
            pass

    def _decoded(self, tokens: Tokens) -> Array:
        """Return the logits after each token. Steps of one token alternate with full ones, as in a reply."""
        rounds = range(0, len(tokens), 1 + self.rewinding.step)
        bounds = [at for start in rounds for at in (start, start + 1)]
        parts = (tokens.cut(start, stop) for start, stop in pairwise([*bounds, len(tokens)]))
        return self._stacked(logits for part in parts for logits in self._steps("decode", part))

    def _steps(self, name: str, tokens: Tokens) -> Iterator[Array | None]:
        """Use plan `name` wherever it can run, and `decode` elsewhere. Yields each step's logits."""
        plans, done = self._manifest.plans, 0
        while done < len(tokens):
            chosen = self._plan_for(name, len(tokens) - done)
            width = plans[chosen].tokens
            part = tokens.cut(done, min(done + self._capacity(chosen), len(tokens)))
            self.steps += chosen in self._ladders["decode"]
            self._outcome = self.runner.run(chosen, Step.padded(part, width, len(self.ids)), self.state)
            logits = self._outcome.logits
            self.ids += part.ids.tolist()
            self._next_position = max(self._next_position, int(part.positions.max()) + 1)
            done += len(part)
            yield None if logits is None else logits[: len(part)]

    def _capacity(self, name: str) -> int:
        """Return the most real tokens for a plan's next step. A slot is decoded at one length, whatever is proposed."""
        if name not in self._ladders["decode"]:
            return self._manifest.plans[name].tokens
        return min(self.rewinding.step, self._manifest.context_of(name) - len(self.ids))

    def _plan_for(self, phase: str, waiting: int) -> str:
        """Return the plan for the next step. On a ladder, it is the shortest that holds the real tokens."""
        manifest, filled = self._manifest, len(self.ids)
        for name in self._ladders[phase] if phase != "decode" else ():
            if filled + min(waiting, manifest.plans[name].tokens) <= manifest.context_of(name):
                if self._can_run(name, waiting):
                    return name
                break
        return next(name for name in self._ladders["decode"] if filled < manifest.context_of(name))

    def _can_run(self, name: str, waiting: int) -> bool:
        plan = self._manifest.plans[name]
        if plan.whole_prompt:
            return not self.ids and waiting >= plan.tokens
        if plan.full_blocks and waiting < plan.tokens:
            return False
        return len(self.ids) + plan.tokens <= writable_slots(self._manifest, name)

    def _stacked(self, steps: Iterator[Array | None]) -> Array:
        empty = np.empty((0, self._manifest.vocabulary), np.float32)
        return np.concatenate([empty, *(logits for logits in steps if logits is not None)])

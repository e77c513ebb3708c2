"""Speculative decoding: propose tokens for a step to check, from a schema, from the text or from a draft model."""

from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np

from coremill.errors import OptionError
from coremill.formats.tensors import Array
from coremill.pipelines.text.run.lookup import Lookup
from coremill.runtime.prefix_cache import PrefixCache
from coremill.runtime.rewinding import Rewinding
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens, common_prefix

_LOOKUP_FIRST = 0.7  # from these odds on, lookup saves the draft its steps
_LEAST_CONFIDENCE = 0.2  # in all of a draft's proposals so far, for it to make another


class DraftModel:
    """A smaller model that proposes tokens for `target`, with its KV caches."""

    def __init__(self, runner: Runner, cache: PrefixCache, target: Runner) -> None:
        needs = Rewinding.of(target.manifest)
        if cause := needs.why_no_proposals:
            raise OptionError(
                f"`draft` cannot be used with {target.folder.name}, as {cause}."
                + " Convert it again, with `step=8`." * (not needs.recurrent),
                "draft",
            )
        if cause := Rewinding.of(runner.manifest).obstacle(needs.step - 1):
            raise OptionError(f"{runner.folder.name} cannot be a `draft`, as {cause}.", "draft")
        if runner.tokenizer.fingerprint != target.tokenizer.fingerprint:
            raise OptionError(
                f"The `draft` {runner.folder.name} has another tokenizer than {target.folder.name}. "
                "Use a smaller model of the same family.",
                "draft",
            )
        self.cache = cache
        self.context = runner.manifest.context_of("decode")
        self.rows = runner.manifest.vocabulary
        self.allowed = runner.tokenizer.has_token & (np.arange(self.rows) < target.manifest.vocabulary)


class Proposals:
    """The proposals of one reply. Call it as a session's `Proposer`, and `release` it at the end."""

    def __init__(
        self, sampler: Sampler, end_ids: Collection[int], longest: int, draft: DraftModel | None = None
    ) -> None:
        self._sampler = sampler
        self._end_ids = end_ids
        self._longest = longest  # of the prompt and the reply together
        self._lookup = Lookup()
        self._draft = draft
        self._session: Session | None = None

    def __call__(self, ids: Sequence[int], most: int) -> list[int]:
        most = min(most, self._longest - len(ids) - 1)
        if most < 1:
            return []
        self._lookup.follow(ids)
        proposed = self._sampler.forced()
        if not proposed and self._draft and self._lookup.odds() < _LOOKUP_FIRST:
            proposed = self._drafted(self._draft, ids, most)
        proposed = proposed or self._lookup.propose(most)
        return list(takewhile(lambda id: id not in self._end_ids, proposed[:most]))  # no token follows an end

    def _drafted(self, draft: DraftModel, ids: Sequence[int], most: int) -> list[int]:
        """Return the draft's own greedy tokens, up to the first at which it has become unsure."""
        if len(ids) > draft.context or max(ids) >= draft.rows:
            return []
        if (session := self._session) is None:
            session = self._session = draft.cache.take(Tokens.of(ids))
            logits = session.start(Tokens.of(ids))
        else:
            session.take_back(len(session.ids) - common_prefix(session.ids, ids[:-1]))
            logits = session.extend(Tokens.of(ids[len(session.ids) :]))

        def best(logits: Array) -> int:
            logits[~draft.allowed] = -np.inf
            return int(logits.argmax())

        proposed, confidence = [], 1.0
        for token, row in session.generate(logits, best):
            proposed.append(token)
            with np.errstate(all="ignore"):
                confidence /= float(np.exp(row - row[token]).sum(dtype=np.float64))
            if len(proposed) == most or token in self._end_ids or not confidence >= _LEAST_CONFIDENCE:
                break
        return proposed

    def release(self) -> None:
        """Give the draft's KV cache back, for a later reply."""
        session, self._session = self._session, None
        if session:
            session.release()

"""Log-probabilities of tokens, before any penalty, constraint or temperature."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from coremill.formats.tensors import Array
from coremill.runtime.sampling import check_finite, ranked
from coremill.runtime.session import Session, check_fit
from coremill.runtime.step import Tokens
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils import progress

MOST_ALTERNATIVES = 100


@dataclass(frozen=True)
class Logprob:
    """The log-probability of one token.

    Attributes:
        id: The token id.
        text: Its text.
        bytes: Its UTF-8 bytes, which are exact even if it holds only part of a character.
        logprob: The natural logarithm of its probability.
        top: The most likely tokens at its position, best first.
    """

    id: int
    text: str
    bytes: list[int]
    logprob: float
    top: list["Logprob"] = field(default_factory=list)


def logprob_of(tokenizer: Tokenizer, logits: Array, id: int, count: int) -> Logprob:
    """Return the log-probability of `id` under `logits`, with the `count` most likely tokens."""
    shifted = logits.astype(np.float64) - logits.max()
    total = np.log(np.exp(shifted).sum())

    def entry(id: int) -> Logprob:
        return Logprob(id, tokenizer.text_of(id), list(tokenizer.bytes_of(id)), float(shifted[id] - total))

    best = ranked(logits, tokenizer.has_token, count).tolist() if count else []
    return replace(entry(id), top=list(map(entry, best)))


def score_ids(session: Session, ids: list[int], count: int) -> Iterator[Logprob]:
    """Yield the log-probability of each id after the first. Only one block's logits are held at a time."""
    manifest = session.runner.manifest
    check_fit(len(ids), session.context)
    session.check_ids(Tokens.of(ids))
    width = manifest.plans.get("score", manifest.plans["decode"]).tokens
    for start in progress.track("Scoring", range(0, len(ids) - 1, width)):
        following = ids[start + 1 : start + 1 + width]
        block = session.score(Tokens.of(ids[start : start + len(following)]), len(following))
        check_finite(block)
        for logits, id in zip(block, following, strict=True):
            yield logprob_of(session.runner.tokenizer, logits, id, count)

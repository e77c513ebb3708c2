"""Sample the next token from logits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol, Self, runtime_checkable

import msgspec
import numpy as np

from coremill.errors import CoremillError, warn
from coremill.formats.tensors import Array
from coremill.utils.keywords import check_float, check_int, check_type, is_integer, is_number, option_error

_RANGES = {
    "temperature": (0, None),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_MOST_BIAS = 1e9


@dataclass(frozen=True)
class Sampling:
    """Sampling settings, checked on creation. None turns a setting off."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            check_float(name, getattr(self, name), *bounds)
        check_type(
            "top_p", self.top_p, Annotated[float, msgspec.Meta(gt=0, le=1)], "a number above 0 and at most 1"
        )
        object.__setattr__(self, "top_k", check_int("top_k", self.top_k, 1))
        object.__setattr__(self, "seed", check_int("seed", self.seed, 0))

    @property
    def needing_logits(self) -> list[str]:
        """The names of the settings that may choose another token than the best."""
        changes = {
            "temperature": self.temperature and self.top_k != 1,
            "repetition_penalty": self.repetition_penalty not in (None, 1),
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
        }
        return [name for name, is_set in changes.items() if is_set]

    def warn_of_idle(self) -> Self:
        """Warn of settings that do nothing at a temperature of 0, and return self."""
        idle = {"top_k": (None, 1), "top_p": (None, 1), "min_p": (None, 0)}
        for name, neutral in idle.items():
            if not self.temperature and getattr(self, name) not in neutral:
                warn(f"`{name}` does nothing at a temperature of 0. Add `temperature=0.8`, say, to sample.")
        return self


def _bias_row(biases: Mapping[int, float], rows: int) -> Array:
    if not isinstance(biases, Mapping):
        raise option_error("logit_bias", "a dict from token ids to numbers", biases)
    row = np.zeros(rows)
    for key, bias in biases.items():
        id = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key  # as JSON has it
        if not (is_integer(id) and 0 <= id < rows and (is_number(bias) or bias == -np.inf)):
            raise option_error("logit_bias", f"a dict from ids below {rows} to numbers", {key: bias})
        row[int(id)] = min(max(bias, -_MOST_BIAS), _MOST_BIAS)
    return row


def ranked(scores: Array, allowed: Array, count: int | None) -> Array:
    """Return the `count` best allowed token ids, best first. None means all."""
    ids = np.flatnonzero(allowed)
    if count is not None and count < len(ids):
        ids = np.sort(ids[np.argpartition(-scores[ids], count)[:count]])
    return ids[np.argsort(-scores[ids], kind="stable")]


def check_finite(logits: Array) -> None:
    """Raise if any logit is NaN or infinite."""
    if not np.isfinite(logits).all():
        raise CoremillError(
            "The model's logits are not finite, most likely from an fp16 overflow. "
            "`verify()` names the op; converting with `fit_range=True` usually cures it."
        )


class Constraint(Protocol):
    """A restriction on which tokens may come next, such as a grammar."""

    def allowed(self, logits: Array) -> Array:
        """Return a boolean mask of the token ids that may come next."""

    def accept(self, id: int) -> None:
        """Advance past the token that was chosen."""


@runtime_checkable
class ForcingConstraint(Protocol):
    """A constraint that can tell ahead where it leaves no choice."""

    def forced(self) -> list[int]:
        """Return the tokens that must come next, as far as they are known."""


class Sampler:
    """Chooses the tokens of one reply to `prompt`. `allowed` marks the ids that may ever be chosen."""

    def __init__(
        self,
        allowed: Array,
        sampling: Sampling | None = None,
        prompt: Sequence[int] = (),
        constraint: Constraint | None = None,
        random: np.random.Generator | None = None,
    ) -> None:
        self._allowed = allowed
        self._sampling = sampling or Sampling()
        self._constraint = constraint
        self._random = random or np.random.default_rng(self._sampling.seed)
        biases = self._sampling.logit_bias
        self._bias = None if biases is None else _bias_row(biases, len(allowed))
        self._prompt = set(prompt)
        self._chosen = Counter[int]()

    def best(self, logits: Array, count: int | None) -> Array:
        """Return the `count` most likely token ids that may be chosen, best first."""
        return ranked(logits, self._allowed, count)

    def forced(self) -> list[int]:
        """Return the tokens that the constraint leaves no choice in."""
        return self._constraint.forced() if isinstance(self._constraint, ForcingConstraint) else []

    def _adjusted(self, logits: Array) -> Array:
        """Return the logits with the bias and the penalties applied."""
        sampling, scores = self._sampling, logits.astype(np.float64)
        if self._bias is not None:
            scores += self._bias
        if penalty := sampling.repetition_penalty:
            seen = list(self._prompt.union(self._chosen))
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.array(list(self._chosen.values()))
            scores[list(self._chosen)] -= counts * (sampling.frequency_penalty or 0)
            scores[list(self._chosen)] -= sampling.presence_penalty or 0
        return scores

    def _draw(self, scores: Array, allowed: Array) -> int:
        sampling = self._sampling
        if not sampling.temperature:
            return int(np.where(allowed, scores, -np.inf).argmax())
        ids = ranked(scores, allowed, sampling.top_k)
        with np.errstate(over="ignore"):
            weights = np.exp((scores[ids] - scores[ids[0]]) / sampling.temperature)  # the best has 1
        totals = np.cumsum(weights)
        if sampling.top_p is not None:
            totals = totals[: np.searchsorted(totals, sampling.top_p * totals[-1]) + 1]
        if sampling.min_p:
            totals = totals[: np.count_nonzero(weights >= sampling.min_p)]
        return int(ids[np.searchsorted(totals, self._random.random() * totals[-1])])

    def __call__(self, logits: Array) -> int:
        check_finite(logits)
        allowed = self._allowed & self._constraint.allowed(logits) if self._constraint else self._allowed
        id = self._draw(self._adjusted(logits), allowed)
        self._chosen[id] += 1
        if self._constraint:
            self._constraint.accept(id)
        return id

"""Prefix caching: keep the KV caches of finished sequences, so that a shared prompt prefix is not fed again."""

import hashlib
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from coremill.formats.manifest import StateEntry
from coremill.formats.tensors import Array
from coremill.runtime.runner import HostState, Runner
from coremill.runtime.session import Session, check_fit
from coremill.runtime.step import Tokens, common_prefix
from coremill.utils import progress

_READING = "Reading the prompt"
_LONG_PROMPT = 256  # tokens; progress is reported from here on


def _identities(prompt: Tokens) -> list[object]:
    """Return a key for each token: its id, or the hash of its input embedding, as images share placeholder ids."""
    identities: list[object] = prompt.ids.tolist()
    for index, vector in prompt.vectors.items():
        identities[index] = hashlib.blake2b(vector.tobytes(), digest_size=16).digest()
    return identities


@dataclass(frozen=True)
class SnapshotRule:
    """Where a sequence keeps snapshots of the state that cannot be rewound.

    Swift has the same rule, and both are tested against `tests/vectors/snapshots.json`.

    Attributes:
        has_rings: Whether the model has rings. Their snapshots are larger, so fewer are kept.
        end_ids: The ids that end a turn.
        block: The tokens in a prefill block.
        is_whole_prompt: Whether that block can only open a sequence.
    """

    has_rings: bool
    end_ids: Collection[int]
    block: int
    is_whole_prompt: bool

    def positions(self, prompt: Sequence[int], shared: int, cached: int, held: Collection[int]) -> list[int]:
        """Return the lengths at which snapshots are kept once `prompt` has been fed, in order.

        First come the likely forks: after the first turn, after the last, where this prompt left the one before,
        and before the last token. Each spare place goes to the earlier snapshot or end of a block that is
        farthest from any.

        Args:
            prompt: The whole prompt.
            shared: The length of the prefix that it shares with the sequence before.
            cached: The length from which it is fed.
            held: The snapshots that there are, up to that length.
        """
        last = len(prompt) - 1
        opens_with_block = self.is_whole_prompt and not cached and len(prompt) >= self.block
        earliest = self.block if opens_with_block else max(cached, 1)
        turns = [index + 1 for index, token in enumerate(prompt) if token in self.end_ids]
        forks = (*turns[:1], *turns[-1:], shared, last)
        chosen = {at for at in forks if at in held or earliest <= at <= last}

        spare = list(held)
        step = 1 if self.is_whole_prompt else self.block
        for start, stop in pairwise([cached, *sorted(at for at in chosen if at > cached)]):
            spare += (at for at in range(start, stop, step) if at >= earliest)
        while spare and len(chosen) < (4 if self.has_rings else 8):
            distance, best = max((min(abs(at - other) for other in (0, *chosen)), at) for at in spare)
            if not distance:
                break
            chosen.add(best)
        return sorted(chosen)


@dataclass(frozen=True)
class _Saved:
    """A snapshot: arrays that the host keeps, and the rings that are in Core ML states."""

    arrays: dict[str, Array]
    rings: dict[tuple[tuple[StateEntry, ...], str], Array]
    written: int


class ReusableSession(Session):
    """A session that takes one whole prompt after another, and feeds only the part that it has not cached.

    Masks hide stale keys, so a KV cache can go back to any length. A recurrent state can only go back to a
    snapshot. The runner replaces those arrays and never writes into them, so a snapshot copies nothing.
    A ring that has wrapped needs one too, to go back further than its slack. That is a copy.
    """

    def __init__(self, runner: Runner, home: "PrefixCache") -> None:
        super().__init__(runner)
        self._home = weakref.ref(home)  # a cycle would keep the memory after the bundle is gone
        self._recurrent = self.rewinding.recurrent
        self._rings = self._manifest.rings
        self._prompt: list[object] = []
        self._snapshots: dict[int, _Saved] = {}
        self.fork = 0  # where the sequence parted from the next prompt, if it has gone back ahead of that
        self._goal = 0  # the prompt's length, while its progress is reported

    def _shared(self, identities: list[object]) -> int:
        """Return the length of the prefix shared with a prompt, less its last token, which is fed for its logits."""
        held = [*self._prompt[: len(self.ids)], *self.ids[len(self._prompt) :]]
        return common_prefix(held, identities[:-1])

    def _fork_from(self, identities: list[object]) -> int:
        shared = self._shared(identities)
        return max(shared, self.fork) if shared == len(self.ids) else shared

    def reusable(self, identities: list[object]) -> int:
        """Return how many tokens of a prompt need not be fed again."""
        shared = self._shared(identities)
        if self._needs_snapshot(shared):
            return max((length for length in self._snapshots if length <= shared), default=0)
        return shared

    def _needs_snapshot(self, length: int) -> bool:
        return not self.can_take_back(len(self.ids) - length)

    def start(self, prompt: Tokens) -> Array:
        """Rewind to the reusable prefix, feed the rest of `prompt`, and return the logits after it."""
        check_fit(len(prompt), self.context)
        identities = _identities(prompt)
        shared, self.fork = self._fork_from(identities), 0
        self.cached = self.reusable(identities)
        self._go_back(self.cached)
        self._prompt = identities
        wanted = self._snapshot_positions(prompt, shared)
        self._snapshots = {at: saved for at, saved in self._snapshots.items() if at in wanted}
        self._goal = len(prompt) if len(prompt) - self.cached >= _LONG_PROMPT else 0
        try:
            for stop in wanted:
                if stop > len(self.ids):
                    self._prefill(self._admit(self._next(prompt, stop)))
                if stop not in self._snapshots:
                    self._snapshots[stop] = self._snapshot()
            logits = self.extend(self._next(prompt, len(prompt)))
        finally:
            goal = self._goal
            self._goal = 0
            if goal:
                progress.report(_READING, goal, goal)
        self._next_position = int(prompt.positions.max()) + 1
        return logits

    def keep_prefix(self, prompt: Tokens) -> None:
        """Go back to the longest prefix of `prompt` that can be reused, and feed nothing."""
        identities = [*_identities(prompt), None]
        self.fork = self._fork_from(identities)
        self._go_back(self.reusable(identities))

    def resume(self, ids: list[int], fork: int, state: HostState, prompt: Tokens) -> None:
        """Become a saved sequence. As far as its ids are those of `prompt`, so are its pictures."""
        self.ids, self.fork, self.state = ids, fork, state
        self._prompt = _identities(prompt)[: common_prefix(ids, prompt.ids.tolist())]
        # Tokens that were taken back may have used up a ring's slack.
        self._written = len(ids) + (0 if self._recurrent else self.rewinding.ring_slack)

    def release(self) -> None:
        """Give the session back to its prefix cache."""
        self.state.functions = None
        if home := self._home():
            home.keep(self)

    def _next(self, prompt: Tokens, stop: int) -> Tokens:
        self._next_position = 0  # a prompt's positions count from its own start
        return prompt.cut(len(self.ids), stop)

    def _snapshot_positions(self, prompt: Tokens, shared: int) -> list[int]:
        if not (self._recurrent or self._rings):
            return []
        prefill = self._manifest.plans.get("prefill")
        rule = SnapshotRule(
            has_rings=bool(self._rings),
            end_ids=self._manifest.text.end_ids,
            block=prefill.tokens if prefill else 1,
            is_whole_prompt=bool(prefill and prefill.whole_prompt),
        )
        return rule.positions(prompt.ids.tolist(), shared, self.cached, self._snapshots)

    def _go_back(self, length: int) -> None:
        if self._needs_snapshot(length):
            volatile = self._recurrent | self._rings.keys()
            kept = {key: array for key, array in self.state.arrays.items() if key not in volatile}
            saved = self._snapshots.get(length, _Saved({}, {}, 0))
            self.state.arrays = kept | self._copied(saved.arrays)
            for (declared, name), ring in saved.rings.items():
                self.state.states[declared].write_state(name, ring.astype(np.float32))
            del self.ids[length:]
            self._written = saved.written
        else:
            self.take_back(len(self.ids) - length)
        self._snapshots = {at: saved for at, saved in self._snapshots.items() if at <= length}

    def _snapshot(self) -> _Saved:
        rings = {
            (declared, entry.name): state.read_state(entry.name).astype(np.float16)
            for declared, state in self.state.states.items()
            for entry in declared
            if entry.name in self._rings
        }
        return _Saved(self._copied(self.state.arrays), rings, self._written)

    def _copied(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Return what a snapshot keeps of `arrays`: copies of the ring buffers, and the recurrent states themselves."""
        rings = {key: array.copy() for key, array in arrays.items() if key in self._rings}
        return rings | {key: array for key, array in arrays.items() if key in self._recurrent}

    def _steps(self, name: str, tokens: Tokens) -> Iterator[Array | None]:
        for logits in super()._steps(name, tokens):
            if len(self.ids) < self._goal:
                progress.report(_READING, len(self.ids), self._goal)
            yield logits


class PrefixCache:
    """A pool of up to `size` idle sessions. One that is taken belongs to its taker until it is released."""

    def __init__(self, runner: Runner, size: int) -> None:
        self._runner = runner
        self._size = size
        self._idle: list[ReusableSession] = []  # the least recently used is first
        self._lock = threading.Lock()

    def take(self, prompt: Tokens) -> Session:
        """Take the idle session that saves the most of `prompt`, or make a new one."""
        if not self._size:
            return Session(self._runner)
        identities = _identities(prompt)
        with self._lock:
            gains = {session: session.reusable(identities) for session in self._idle}
            # While there is room, a conversation is not given up for its first few tokens.
            worthwhile = [session for session, gain in gains.items() if 5 * gain >= len(session.ids)]
            if not worthwhile and len(self._idle) < self._size:
                return ReusableSession(self._runner, self)
            session = max(worthwhile or self._idle[:1], key=gains.__getitem__)
            self._idle.remove(session)
            return session

    def keep(self, session: ReusableSession) -> None:
        """Add an idle session, and evict the least recently used if the pool is full."""
        with self._lock:
            self._idle = [*self._idle, session][-self._size :]

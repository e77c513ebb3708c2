"""Move a sequence between the lengths of a context ladder, and keep only the lengths in use loaded."""

import weakref
from collections.abc import Callable

import numpy as np

from coremill.engines.base import Executable, State
from coremill.formats.manifest import Call, Manifest, StateEntry
from coremill.formats.tensors import Array


def resized(cache: Array, slots: int) -> Array:
    """Return a KV cache resized to `slots` along its last axis but one, with its first slots kept."""
    moved = np.zeros((*cache.shape[:-2], slots, cache.shape[-1]), cache.dtype)
    kept = min(slots, cache.shape[-2])
    moved[..., :kept, :] = cache[..., :kept, :]
    return moved


def take_over(
    states: dict[tuple[StateEntry, ...], State], declared: tuple[StateEntry, ...], new: State
) -> None:
    """Register the state `new`, and move into it the contents of the same state at another context length."""
    for other in [key for key in states if [each.name for each in key] == [each.name for each in declared]]:
        old = states.pop(other)
        for entry in declared:
            new.write_state(entry.name, resized(old.read_state(entry.name), entry.shape[-2]))
    states[declared] = new


class LoadedFunctions:
    """The loaded functions, grouped by context length.

    A group stays loaded while a sequence holds it, and the one that was used last always does.

    On a device each loaded function may have its own copy of the weights (Q10).
    """

    class Group(dict[Call, Executable]):
        """The functions of one context length. Unlike a plain dict, it can be weakly referenced."""

    def __init__(self, manifest: Manifest) -> None:
        self._lengths: dict[Call, int | None] = {}  # None for a function that serves several
        for name, plan in manifest.plans.items():
            for call in plan.calls if (plan.phase or name) in manifest.ladder_phases else ():
                length = manifest.context_of(name)
                self._lengths[call] = length if self._lengths.get(call, length) == length else None
        self._groups = weakref.WeakValueDictionary[int, LoadedFunctions.Group]()
        self._shared = self.Group()
        self._latest = self.Group()

    def group(self, call: Call) -> "LoadedFunctions.Group":
        """Return the group that `call` belongs to, and mark it as the latest used."""
        length = self._lengths.get(call)
        if length is None:
            return self._shared
        self._latest = self._groups.setdefault(length, self.Group())
        return self._latest

    def get(self, call: Call, load: Callable[[], Executable]) -> Executable:
        """Return the loaded function for `call`, calling `load` if there is none."""
        group = self.group(call)
        if call not in group:
            group[call] = load()
        return group[call]

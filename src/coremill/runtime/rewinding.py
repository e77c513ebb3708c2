"""How far a bundle's sequence can go back, and so whether a decode step can check proposed tokens."""

import math
from dataclasses import dataclass

from coremill.formats.manifest import Manifest, roles


@dataclass(frozen=True)
class Rewinding:
    """What a bundle's decode plan allows. Masks hide stale keys, so a plain KV cache can go back to any length.

    Attributes:
        step: The tokens of one decode step that get logits.
        recurrent: The keys of the recurrent states, which cannot go back.
        ring_slots: The slots of the shortest ring, if there is one.
        ring_slack: How many tokens a ring that has wrapped can take back.
    """

    step: int
    recurrent: frozenset[str]
    ring_slots: float
    ring_slack: int

    @staticmethod
    def of(manifest: Manifest) -> "Rewinding":
        """Read it from the decode plan's ports."""
        width, outputs = manifest.plans["decode"].tokens, list(manifest.outputs("decode"))
        rows = [math.prod(port.shape[:-1]) for port in outputs if isinstance(port.role, roles.Logits)]
        rings = manifest.rings.values()
        slacks = [
            port.shape[-1] - width - port.role.window
            for port in manifest.inputs("decode")
            if isinstance(port.role, roles.Mask) and port.role.span == "cache+block" and port.role.window
            if port.shape[-1] - width in rings
        ]
        return Rewinding(
            min(width, *rows or [1]),
            frozenset(port.role.key for port in outputs if isinstance(port.role, roles.Memory)),
            min(rings, default=math.inf),
            min(slacks, default=0),
        )

    def allows(self, length: int, written: int) -> bool:
        """Return whether a sequence can go back to `length`, after its cache has held `written` tokens."""
        if self.recurrent:
            return length == written
        return written <= self.ring_slots or written - length <= self.ring_slack

    def obstacle(self, count: int) -> str | None:
        """Return why it cannot always take `count` tokens back, or None if it can."""
        if self.recurrent:
            return "its recurrent state cannot take tokens back"
        if self.ring_slots < math.inf and self.ring_slack < count:
            return "its rings have no slack to take tokens back"
        return None

    @property
    def why_no_proposals(self) -> str | None:
        """Why a decode step cannot check proposed tokens, or None if it can."""
        return self.obstacle(self.step - 1) or (
            "its decode step is one token wide" if self.step == 1 else None
        )

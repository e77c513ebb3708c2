"""Check how a host gets from the pieces of the logits to a token."""

import numpy as np

from coremill.checks.diagnosis.fault import ROUNDING_LIMIT, Fault
from coremill.checks.diagnosis.replay import Replay, joined_logits
from coremill.checks.diagnosis.steps import HostStep
from coremill.checks.metrics import worst_row_error
from coremill.formats.manifest import roles
from coremill.formats.tensors import Array

_NEAR_TIE = 0.05  # of the logits' standard deviation: rounding may reorder scores this close


class TokenChoice:
    """Checks how a host picks a token from one step's logits.

    `allowed` marks the ids that have a token. A host may also take the best of all rows.
    """

    def __init__(self, host: HostStep, valid: int, ours: Array, allowed: Array, replay: Replay) -> None:
        theirs = joined_logits(host, lambda call, port: call.outputs.get(port), valid)
        self._logits = ours if theirs is None else theirs
        self._allowed = allowed
        self._replay = replay
        self._is_ours = theirs is None
        self._call = [*host.calls, *host.head][-1].number
        ports = [port for call in (*host.calls, *host.head) for port in call.function.outputs]
        self._pieces = {
            port.name: np.arange(port.role.first, port.role.first + port.shape[-1])
            for port in ports
            if isinstance(port.role, roles.Logits)
        }
        self.best = self._best_of(self._logits)

    def _best_of(self, logits: Array) -> int:
        return int(np.where(self._allowed, logits, -np.inf).argmax())

    def _is_good(self, logits: Array, token: int) -> bool:
        best = logits[self._best_of(logits)]
        return 0 <= token < len(logits) and bool(logits[token] >= best - _NEAR_TIE * logits.std())

    def _out_of_order(self, evidence: str) -> Fault:
        by_name = sorted(self._pieces)
        by_number = sorted(self._pieces, key=lambda name: self._pieces[name][0])
        pair = next((pair for pair in zip(by_name, by_number, strict=True) if pair[0] != pair[1]), None)
        example = f": sorted as text, {pair[0]} comes before {pair[1]}" if pair else ""
        message = f"The logits pieces are out of order. {evidence} Join them by number{example}."
        return Fault("logits_order", self._call, message)

    def _holds_every_piece(self, joined: Array) -> bool:
        pieces = [self._logits[ids] for ids in self._pieces.values()]
        while pieces:
            errors = [worst_row_error(joined[: len(piece)], piece) for piece in pieces]
            if min(errors) > 2 * ROUNDING_LIMIT:  # a short piece is noisier than the whole row
                return False
            joined = joined[len(pieces.pop(int(np.argmin(errors)))) :]
        return True

    def check_joined(self, joined: Array) -> None:
        """Raise a `Fault` unless the host's joined logits are the head's pieces in order."""
        joined = joined.reshape(-1)
        if joined.size == self._logits.size:
            # Rows with no token may be masked.
            kept = self._allowed | (np.abs(joined) < -roles.MASK_VALUE / 4)
            if worst_row_error(joined[kept], self._logits[kept]) <= ROUNDING_LIMIT:
                self._logits = np.where(kept, joined, self._logits)
                self._is_ours = False
                return
            if self._is_ours:
                fault = self._replay.unshared(
                    lambda logits: worst_row_error(joined, logits) <= ROUNDING_LIMIT
                )
                if fault:
                    raise fault
            if len(self._pieces) > 1 and self._holds_every_piece(joined):
                raise self._out_of_order("The joined row has the right scores in other places.")
        message = f"The joined logits ({joined.size} values) are not the head's {self._logits.size} scores."
        raise Fault("output", self._call, message)

    def misread(self, token: int) -> Fault | None:
        """Return the known fault that would lead to `token`, or None if there is none or it is a good choice."""
        if self.accepts(token):
            return None
        order = np.concatenate([self._pieces[name] for name in sorted(self._pieces)])
        if 0 <= token < len(order) and self.accepts(int(order[token])):
            evidence = f"The host takes token {token}, where the best score is token {order[token]}'s."
            return self._out_of_order(evidence)
        return self._replay.unshared(lambda logits: self._is_good(logits, token)) if self._is_ours else None

    def accepts(self, token: int) -> bool:
        """Return whether `token` has the best score, or nearly."""
        return self._is_good(self._logits, token)

    def check_token(self, token: int) -> None:
        """Raise a `Fault` unless `token` is the greedy choice."""
        if not self.accepts(token):
            message = (
                f"The host chose token {token}, but {self.best} has the best score. Record with sampling off."
            )
            raise self.misread(token) or Fault("token_choice", self._call, message)

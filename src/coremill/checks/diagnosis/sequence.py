"""Follow a host through the prompt and its reply, whatever blocks it cuts them into."""

from dataclasses import dataclass

import numpy as np

from coremill.checks.diagnosis.fault import ROUNDING_LIMIT, Fault, wrong_table, wrong_vectors
from coremill.checks.diagnosis.positions import PositionCheck, step_at
from coremill.checks.diagnosis.steps import HostStep, SentInput
from coremill.formats.manifest import roles
from coremill.formats.manifest.schema import EMBEDDINGS
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner
from coremill.runtime.session import writable_slots
from coremill.runtime.step import Step, Tokens, common_prefix

_UNKNOWN = -1  # the id of a vector that is no row of the table
_ROW_ROUNDING = 0.01
_SEARCHED_ROWS = 8192  # at a time


@dataclass(frozen=True)
class _Block:
    given: SentInput
    ids: list[int]
    slot: int


class HostSequence:
    """The tokens that a host should feed. `ids` is the prompt and the reply so far; the cache holds `filled`."""

    def __init__(self, runner: Runner, prompt: Tokens) -> None:
        self._runner = runner
        self._prompt = prompt
        self.prompt_length = len(prompt)
        self.filled = 0
        self.ids: list[int] = prompt.ids.tolist()
        self._last: _Block | None = None
        self.early_choice: int | None = None  # the best token, if the host asked for logits within the prompt
        outputs = runner.manifest.outputs("decode")
        self._counts_repeats = any(isinstance(port.role, roles.Memory) for port in outputs)

    def ids_of(self, step: HostStep) -> list[int]:
        """Return the token ids of a step, looked up from its input embeddings if need be."""
        given = step.inputs(roles.TokenIds, roles.Embeddings)[0]
        if given.port.role == roles.TokenIds():
            return [int(id) for id in np.nan_to_num(given.values.reshape(-1), nan=_UNKNOWN).clip(-1, 1 << 31)]
        return self._ids_of_rows(np.nan_to_num(given.values.reshape(step.width, -1)).clip(-1e9, 1e9))

    def _ids_of_rows(self, rows: Array) -> list[int]:
        """Find each embedding's token id. The likely ids are tried first, so the whole table is seldom read."""
        table, found = self._runner.tables[EMBEDDINGS], np.full(len(rows), _UNKNOWN)
        for slot, own in self._prompt.vectors.items():  # each stands for its placeholder
            vector = np.atleast_2d(own)[0]
            is_near = np.linalg.norm(rows - vector, axis=1) <= ROUNDING_LIMIT * np.linalg.norm(vector)
            found[is_near] = self.ids[slot]
        everything = np.arange(table.shape[0])
        for ids in (np.unique([0, *self.ids]), *np.split(everything, everything[::_SEARCHED_ROWS][1:])):
            if not len(waiting := np.flatnonzero(found == _UNKNOWN)):
                break
            candidates = table.take(ids).astype(np.float64)
            sizes = (candidates**2).sum(axis=1)
            errors = sizes - 2 * rows[waiting] @ candidates.T + (rows[waiting] ** 2).sum(axis=1)[:, None]
            nearest = errors.argmin(axis=1)
            is_row = errors.min(axis=1) <= _ROW_ROUNDING**2 * sizes[nearest]
            found[waiting] = np.where(is_row, ids[nearest], _UNKNOWN)
        return [int(id) for id in found]

    def place(self, step: HostStep, ids: list[int]) -> Step:
        """Check where a step goes, and return it as we would run it. A host may feed a token again."""
        check = PositionCheck(self._runner, self._prompt, step)
        block = _Block(step.inputs(roles.TokenIds, roles.Embeddings)[0], ids, check.claimed_slot(self.filled))
        slot = self._intended_slot(block, check)
        valid = self._valid_count(step, _Block(block.given, ids, slot))
        if (faults := check.faults(slot, valid)) and slot < step.context:
            first, others = faults[0], " ".join(fault.message for fault in faults[1:])
            raise Fault(first.cause, first.call, f"{first.message} {others}".strip(), first.port)
        context = step.context
        if slot + valid > context or slot + step.width > writable_slots(self._runner.manifest, step.plan):
            message = f"A block of {step.width} at slot {slot} runs past the context of {context}. "
            cure = (
                "Feed these through decode."
                if context == self._runner.manifest.context
                else "Move up the ladder."
            )
            raise Fault("write_slot", block.given.call, message + cure)
        if 0 < slot < self.filled and self._counts_repeats:
            message = (
                f"The token at position {slot} is fed again, and this model's recurrence counts it twice."
            )
            raise Fault("positions", block.given.call, message)
        self._last = _Block(block.given, ids, slot)
        self.filled = slot + valid
        return step_at(self._prompt, slot, ids[:valid], step.width)

    def _valid_count(self, step: HostStep, block: _Block) -> int:
        """Count a block's real tokens. What follows the matching ids is padding, until shown otherwise."""
        valid = common_prefix(block.ids, self.ids[block.slot :])
        for given in step.inputs(roles.Valid):
            marked = int(np.count_nonzero(given.values))
            if marked > valid and block.slot + valid < self.prompt_length - 1:
                raise self._wrong_id(block, valid)
            is_prefix = (given.values.reshape(-1) == (np.arange(step.width) < marked)).all()
            if not (0 < marked <= valid and is_prefix):
                message = f"{given.port.name} must be 1 for the {valid} real tokens, and 0 for the padding."
                raise Fault("input", given.call, message, given.port.name)
            valid = marked
        return valid

    def _intended_slot(self, block: _Block, check: PositionCheck) -> int:
        """Return the slot that the host meant for a block, so that one wrong input is blamed and not all the others.

        `claimed` is the slot that its positions and masks state, and `filled` the first free one.
        """
        claimed, filled = block.slot, self.filled

        def holds(slot: int) -> int:
            """How many of the block's ids are the sequence's from `slot` on."""
            return common_prefix(block.ids, self.ids[slot:]) if slot >= 0 else 0

        # The prompt's first ids, with several inputs that agree on a later slot.
        if not filled and claimed > 1 and holds(0) >= max(1, holds(claimed)) and len(check.faults(0, 1)) > 1:
            message = f"The prompt starts at slot {claimed}, after an earlier one: the state was not reset. Start at 0."
            raise Fault("state_not_reset", block.given.call, message)
        # A gap. One of a single slot before the right ids is only an off-by-one, which `place` reports.
        if claimed > filled and (claimed > filled + 1 or not holds(filled)):
            self._refuse_meant_padding()
            if holds(claimed) or holds(claimed - 1):
                raise self._lost(block.given.call, f"The host goes on at position {claimed}", claimed)
        # The nearby slots at which these ids belong. Feeding a token again is allowed.
        slots = [
            slot
            for slot in (filled, filled - 1, claimed - 1, claimed, claimed + 1)
            if slot <= filled and holds(slot)
        ]
        agreed = claimed == filled and not check.faults(filled, 1)
        # None, in the midst of the prompt: the host may have dropped a partial block.
        if not slots and 0 < filled < self.prompt_length - 1 and claimed in (filled - 1, filled):
            alone = block.ids[:1] if len(set(block.ids[1:])) <= 1 else []  # a decode step may be padded
            if alone == [self.early_choice]:
                raise self._lost(block.given.call, "The host starts its reply", self.prompt_length)
            if alone == [self.ids[self.prompt_length - 1]]:
                self._refuse_meant_padding()
                raise self._lost(block.given.call, "The host skips to the last token", self.prompt_length - 1)
        if not slots:
            self._refuse_meant_padding()
            raise self._wrong_id(_Block(block.given, block.ids, min(claimed, filled)), 0)
        # The longest match if the inputs are consistent, and else the slot that leaves the fewest faults.
        return min(slots, key=lambda slot: (-holds(slot) if agreed else 0, len(check.faults(slot, 1))))

    def _refuse_meant_padding(self) -> None:
        """Report a wrong id that `_valid_count` took for padding.

        The ids after the first mismatch in a block count as padding. If the host then goes on as if they had
        been real, and they are not one repeated filler, they were meant, and the first is a wrong token.
        """
        if self._last and self.filled < self.prompt_length:
            offset = self.filled - self._last.slot
            rest = self._last.ids[offset:]
            is_vector = self.filled in self._prompt.vectors and rest[:1] == [_UNKNOWN]
            sent = self._last.given.values.reshape(len(self._last.ids), -1)[offset:]
            if is_vector or (sent != sent[:1]).any() or (len(rest) == 1 and rest[0] > 0):
                raise self._wrong_id(self._last, offset)

    def finish(self, last_call: int) -> None:
        """Raise a `Fault` if the calls ended before the whole prompt was fed."""
        if self.filled < self.prompt_length:
            self._refuse_meant_padding()
            raise self._lost(last_call, "The calls end", self.prompt_length)

    def _lost(self, call: int, event: str, stop: int) -> Fault:
        return Fault(
            "prompt_tail",
            call,
            f"The prompt's tail is lost. {event} after only {self.filled} of its {self.prompt_length} tokens, so "
            f"{stop - self.filled} never reach the model. Feed every block, the last and partial one too.",
        )

    def _wrong_id(self, block: _Block, offset: int) -> Fault:
        given = block.given
        position, id = block.slot + offset, block.ids[offset]
        if id == _UNKNOWN and position in self._prompt.vectors:
            return wrong_vectors(given.call, given.port.name)
        if id == _UNKNOWN and given.port.role != roles.TokenIds():
            return wrong_table(self._runner.manifest.tables[EMBEDDINGS], given.call, given.port.name)
        if position >= len(self.ids):
            due = f"the prompt has only {self.prompt_length} tokens, and no logits were asked for yet"
        elif position >= self.prompt_length:
            due = f"the token that was chosen is {self.ids[position]}"
        else:
            due = f"the prompt has {self.ids[position]}. Use the bundle's tokenizer, chat template and start token"
        message = f"Wrong token ids: position {position} is given id {id}, but {due}."
        return Fault("token_ids", given.call, message, given.port.name)

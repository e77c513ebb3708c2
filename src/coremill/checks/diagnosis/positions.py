"""Check the inputs that say where a step is: positions, the write slot and masks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from coremill.checks.diagnosis.fault import Fault
from coremill.checks.diagnosis.steps import HostStep, SentInput
from coremill.formats.manifest import roles
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array
from coremill.runtime.feeders import feed
from coremill.runtime.runner import Runner
from coremill.runtime.step import Step, Tokens

_SHOWN = -0.05  # each against the row's largest value, as softmax ignores what a whole row shares
_MASKED = -99.0
_ROTARY_ROUNDING = 0.01
_NEARBY = (1, -1, 2, -2)


def step_at(prompt: Tokens, slot: int, ids: list[int], width: int) -> Step:
    """Return the step that feeds `ids` at `slot`, with the prompt's own positions and vectors there."""
    following = Tokens.of([0] * max(0, slot + len(ids) - len(prompt)))
    tokens = Tokens.joined([prompt, following]).cut(slot, slot + len(ids))
    return Step.padded(replace(tokens, ids=np.array(ids, np.int64), given=prompt.given), width, slot)


def _mask_rows(given: SentInput) -> Array:
    """Return a mask's rows as the model gets them, each relative to its largest value."""
    with np.errstate(all="ignore"):
        rows = given.values.astype(DataType(given.port.type).numpy).reshape(-1, given.values.shape[-1])
        return np.asarray(rows - rows.max(axis=1, keepdims=True).astype(np.float64))


def _runs(places: Array) -> str:
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    named = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(named[:4] + ["..."] * (len(named) > 4))


def _off_by(amount: float) -> str:
    return f"off by {'one' if abs(amount) == 1 else f'{abs(amount):g}'}"


class PositionCheck:
    """Checks the positions, write slot and masks of one host step. Padding rows may hold anything harmless."""

    def __init__(self, runner: Runner, prompt: Tokens, step: HostStep) -> None:
        self._runner = runner
        self._prompt = prompt
        self._width = step.width
        kinds = (roles.Positions, roles.RotaryRows, roles.WriteIndex, roles.WriteMask, roles.Mask)
        self._given = sorted((g for kind in kinds for g in step.inputs(kind)), key=lambda given: given.call)

    def claimed_slot(self, expected: int) -> int:
        """Return the cache slot that most of the inputs agree on."""
        hints = {expected}
        for given in self._given:
            if isinstance(given.port.role, roles.Positions | roles.WriteIndex):
                hints.add(int(np.clip(np.nan_to_num(given.values.flat[0]), 0, self._runner.manifest.context)))
            elif isinstance(given.port.role, roles.Mask) and not given.port.role.window:
                hints.add(max(0, int((_mask_rows(given)[0] > _SHOWN).sum()) - 1))
        return min(hints, key=lambda slot: (len(self.faults(slot, 1)), abs(slot - expected)))

    def faults(self, slot: int, valid: int) -> list[Fault]:
        """Return the faults if the step belongs at `slot`, in the order of the calls and one for each cause."""
        found: dict[str, Fault] = {}
        for fault in self._faults(step_at(self._prompt, slot, [0] * valid, self._width)):
            found.setdefault(fault.cause, fault)
        return list(found.values())

    def _expected(self, given: SentInput, step: Step) -> Array:
        values = feed(given.port, step, self._runner.tables)
        return values.reshape(given.values.shape)

    def _faults(self, step: Step) -> Iterator[Fault]:
        for given in self._given:
            role, name = given.port.role, given.port.name
            if isinstance(role, roles.Mask):
                if problem := self._mask_problem(given, step):
                    yield Fault("mask", given.call, f"The mask {problem}.", name)
            elif isinstance(role, roles.RotaryRows | roles.Positions):
                problem = self._position_problem(given, step)
                if problem and (other := self._swapped_with(given, step)):
                    message = f"{name} and {other} are swapped: {name} is given the rows that {other} takes."
                    yield Fault("table", given.call, message, name)
                elif problem:
                    yield Fault("positions", given.call, f"The positions are {problem}.", name)
            elif isinstance(role, roles.WriteIndex):
                if (slot := given.values.item()) != step.slot:
                    message = (
                        f"The write slot is {_off_by(slot - step.slot)}: {name} is {slot:g}, not {step.slot}."
                    )
                    yield Fault("write_slot", given.call, message, name)
            else:
                theirs = given.values.reshape(-1, step.width)[:, : step.valid]
                ours = self._expected(given, step).reshape(-1, step.width)[:, : step.valid]
                if (theirs != ours).any():
                    message = (
                        f"The write slot is wrong: {name} must be 1 at slot {step.slot}, and 0 elsewhere."
                    )
                    yield Fault("write_slot", given.call, message, name)

    def _swapped_with(self, given: SentInput, step: Step) -> str | None:
        """Return the name of the RoPE port whose rows `given` holds, or None."""
        for other in self._given:
            if isinstance(other.port.role, roles.RotaryRows) and other.values.shape == given.values.shape:
                errors = np.abs(given.values - self._expected(other, step)).reshape(step.width, -1)
                if (errors[: step.valid] < _ROTARY_ROUNDING).all():
                    return other.port.name
        return None

    def _position_problem(self, given: SentInput, step: Step) -> str | None:
        def wrong_rows(slot: int) -> Array:
            moved = step_at(self._prompt, slot, [0] * step.valid, step.width)
            errors = np.abs(given.values - self._expected(given, moved)).reshape(step.width, -1)
            return np.flatnonzero(~(errors[: step.valid] < _ROTARY_ROUNDING).all(axis=1))

        wrong = wrong_rows(step.slot)
        if not len(wrong):
            return None
        name, due = given.port.name, step.slot + int(wrong[0])
        if (places := step.tokens.positions[:, wrong[0]].tolist()) != [due] * len(places):
            return f"wrong: after an image's start they are not the slots. Slot {due} has time, row and column {places}"
        if isinstance(given.port.role, roles.Positions):
            sent = given.values.flat[wrong[0]]
            return f"{_off_by(sent - due)}: {name} has {sent:g} for the token at position {due}"
        for shift in _NEARBY:
            if step.slot + shift >= 0 and not len(wrong_rows(step.slot + shift)):
                return f"{_off_by(shift)}: {name} starts with the row of position {step.slot + shift}, not {step.slot}"
        return f"wrong: {name} does not hold its table's row {due} for the token at that position"

    def _mask_problem(self, given: SentInput, step: Step) -> str | None:
        rows = _mask_rows(given)
        visible = self._expected(given, step).reshape(rows.shape) == 0
        for number, (row, due) in enumerate(zip(rows, visible, strict=True)):
            if np.isnan(row).any():
                return f"has no finite largest value in row {number}, so softmax gives NaN, which stays in the cache"
            if number >= step.valid:
                continue
            where = f"the token at position {step.slot + number}"
            seen = np.flatnonzero(due)
            if len(shown := np.flatnonzero((row > _SHOWN) & ~due)):
                return f"shows place {_runs(shown)} to {where}, which may see only {_runs(seen)}"
            if len(hidden := np.flatnonzero((row <= _SHOWN) & due)):
                return f"hides place {_runs(hidden)} from {where}, which must see {_runs(seen)}"
            if len(weak := np.flatnonzero((row > _MASKED) & ~due)):
                return (
                    f"lowers place {_runs(weak)} by only {-row[weak[0]]:g} for {where}, which still shows it. "
                    f"It is added to the scores, so use 0 and {roles.MASK_VALUE:g}"
                )
        return None

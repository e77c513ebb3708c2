"""What `doctor` finds. Each trial's part travels from its own process as JSON."""

import msgspec

from coremill.engines.names import COMPUTE_UNITS

_NEARLY_AS_FAST = 0.8


class Trial(msgspec.Struct):
    """One run of a bundle on a compute unit, or on one of the interpreter's engines."""

    name: str
    stage: str = "starting"  # what it was doing last
    fault: str | None = None
    error: float | None = None  # the self-test's worst row, in logit units. None if it is not finite
    tolerance: float | None = None
    load_seconds: float | None = None
    prefill_rate: float | None = None  # tokens a second
    decode_rate: float | None = None
    placement: dict[str, int] = {}  # ops, by device
    note: str | None = None


class Checkup(msgspec.Struct):
    title: str
    facts: dict[str, str]
    damaged: list[str]
    trials: list[Trial] = []

    @property
    def passed(self) -> bool:
        return not self.damaged and not any(trial.fault for trial in self.trials)

    @property
    def sound_units(self) -> list[Trial]:
        """`all` is left out once any unit has failed, as Core ML may move work there on another day."""
        tried = [trial for trial in self.trials if trial.name in COMPUTE_UNITS]
        any_failed = any(trial.fault for trial in tried)
        return [trial for trial in tried if not trial.fault and not (any_failed and trial.name == "all")]


class Examination(msgspec.Struct):
    system: dict[str, str]
    checkups: list[Checkup]
    recommended: str | None

    @property
    def passed(self) -> bool:
        return all(checkup.passed for checkup in self.checkups)


def recommend(checkups: list[Checkup]) -> str | None:
    """A unit that passed every time: the Neural Engine unless another decodes clearly faster.

    Several checkups are of the built-in models, which are too small for their speed to mean anything.
    """
    order = ("cpu-and-ne", "cpu-and-gpu", "all", "cpu-only")
    rates = [
        {trial.name: trial.decode_rate or trial.prefill_rate or 0 for trial in checkup.sound_units}
        for checkup in checkups
    ]
    sound = [name for name in order if all(name in each for each in rates)]
    if len(rates) == 1:
        sound = [name for name in sound if rates[0][name] >= _NEARLY_AS_FAST * max(rates[0].values())]
    return next(iter(sound), None)

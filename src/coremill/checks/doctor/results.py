"""What `doctor` finds. Each trial's part travels from its own process as JSON."""

from collections.abc import Iterable, Sequence

import msgspec

from coremill.engines import COMPUTE_UNITS

_NEARLY_AS_FAST = 0.8

_HEADINGS = (
    "Run on",
    "Result",
    "Error / tolerance",
    "Planned ops",
    "Load, s",
    "Prefill, tokens/s",
    "Decode, tokens/s",
)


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
    """The facts, damaged files and trials of one bundle."""

    title: str
    facts: dict[str, str]
    damaged: list[str]
    trials: list[Trial] = []
    prompt_faults: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether no file is damaged, every prompt is right, and no trial failed."""
        return not self.damaged and not self.prompt_faults and not any(trial.fault for trial in self.trials)

    @property
    def sound_units(self) -> list[Trial]:
        """The compute units that passed. `all` is left out once any has failed, as Core ML may move work there."""
        tried = [trial for trial in self.trials if trial.name in COMPUTE_UNITS]
        any_failed = any(trial.fault for trial in tried)
        return [trial for trial in tried if not trial.fault and not (any_failed and trial.name == "all")]


class Examination(msgspec.Struct):
    """Everything that `doctor` found, and the compute unit that it recommends."""

    system: dict[str, str]
    checkups: list[Checkup]
    recommended: str | None

    @property
    def passed(self) -> bool:
        """Whether every bundle passed."""
        return all(checkup.passed for checkup in self.checkups)


def recommend(checkups: list[Checkup]) -> str | None:
    """Return a compute unit that always passed: the Neural Engine, unless another decodes clearly faster.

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


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def _list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}".replace("<bundle>", "BUNDLE") for line in lines)


def _row(trial: Trial) -> list[str]:
    def shown(value: float | None, digits: int) -> str:
        return "" if value is None else f"{value:.{digits}f}"

    total, compared = sum(trial.placement.values()), trial.tolerance is not None
    return [
        trial.name,
        "FAILED" if trial.fault else "passed" if compared else "not compared",
        f"{shown(trial.error, 3) or 'not finite'} / {shown(trial.tolerance, 3)}" if compared else "",
        ", ".join(f"{device} {count / total:.0%}" for device, count in trial.placement.items()),
        shown(trial.load_seconds, 1),
        shown(trial.prefill_rate, 0),
        shown(trial.decode_rate, 1),
    ]


def _section(checkup: Checkup, with_facts: bool) -> list[str]:
    findings = [
        f"**{each.name}**: {text}" for each in checkup.trials for text in (each.fault, each.note) if text
    ]
    return [
        f"### {checkup.title}",
        _list(f"{key}: {value}" for key, value in checkup.facts.items() if with_facts),
        _table([_HEADINGS, *map(_row, checkup.trials)]) if checkup.trials else "",
        _list([*checkup.damaged, *checkup.prompt_faults, *findings]),
    ]


def _advice(found: Examination) -> str:
    if any(checkup.damaged for checkup in found.checkups):
        return "Files differ from those that were converted. Unless you edited them, download or convert it again."
    if any(checkup.prompt_faults for checkup in found.checkups):
        return (
            "The tokenizer or the chat template gives other ids than at conversion. Convert the model again."
        )
    if found.recommended:
        return f'Recommended: `compute_units="{found.recommended}"`.'
    if any(trial.name in COMPUTE_UNITS for checkup in found.checkups for trial in checkup.trials):
        return (
            'No compute unit passed every trial. Convert with `cache="io"`, or run with `engine="portable"`.'
        )
    return "Core ML was not run, so this says nothing about Apple hardware."


def as_markdown(found: Examination) -> str:
    """Return the report as Markdown."""
    is_built_in = len(found.checkups) > 1
    parts = [
        f"## coremill doctor: {'passed' if found.passed else 'FAILED'}",
        _list(f"{key}: {value}" for key, value in found.system.items()),
        "These are small random models. Core ML may keep them on the CPU, so try your own bundle too."
        * is_built_in,
        *(part for checkup in found.checkups for part in _section(checkup, not is_built_in)),
        _advice(found),
    ]
    return "\n\n".join(filter(None, parts))

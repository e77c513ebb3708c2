"""`doctor`'s findings as Markdown, for a terminal and for a bug report."""

from collections.abc import Iterable, Sequence

from coremill.checks.doctor.results import Checkup, Examination, Trial
from coremill.engines.names import COMPUTE_UNITS

_HEADINGS = (
    "Run on",
    "Result",
    "Error / tolerance",
    "Planned ops",
    "Load, s",
    "Prefill, tokens/s",
    "Decode, tokens/s",
)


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
        _list([*checkup.damaged, *findings]),
    ]


def _advice(found: Examination) -> str:
    if any(checkup.damaged for checkup in found.checkups):
        return "Files differ from those that were converted. Unless you edited them, download or convert it again."
    if found.recommended:
        return f'Recommended: `compute_units="{found.recommended}"`.'
    if any(trial.name in COMPUTE_UNITS for checkup in found.checkups for trial in checkup.trials):
        return (
            'No compute unit passed every trial. Convert with `cache="io"`, or run with `engine="portable"`.'
        )
    return "Core ML was not run, so this says nothing about Apple hardware."


def as_markdown(found: Examination) -> str:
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

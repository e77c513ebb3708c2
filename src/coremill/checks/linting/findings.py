"""What `lint` found."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from coremill.checks.linting.rule import LEVELS, Level


@dataclass(frozen=True)
class Place:
    package: str
    function: str
    op: str  # or the port, the state or the function, where the rule is about one of those
    message: str


@dataclass(frozen=True)
class Finding:
    """One broken rule, with every place that breaks it."""

    rule: str
    level: Level
    title: str
    effect: str
    cure: str
    evidence: str
    places: tuple[Place, ...]

    @property
    def op(self) -> str:
        return self.places[0].op

    @property
    def message(self) -> str:
        return self.places[0].message


@dataclass(frozen=True)
class LintReport:
    findings: list[Finding]  # the gravest first
    strict: bool = False
    damaged_files: list[str] = field(default_factory=list)  # a sentence for each. These fail the check
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.damaged_files or self.rules("error") or (self.strict and self.rules("warning")))

    def rules(self, level: Level) -> list[str]:
        return [finding.rule for finding in self.findings if finding.level == level]

    def summary(self, layout: str = "", forced: Collection[str] = ()) -> str:
        """One line. `forced` names the rules that the contract of `layout` leaves no way to keep."""
        counts = [
            f"{len(ids)} {level}{'s' * (len(ids) > 1)} ({', '.join(ids)})"
            for level in LEVELS[:2]
            if (ids := self.rules(level))
        ]
        if count := len(self.damaged_files):
            counts.insert(0, f"{count} damaged file{'s' * (count > 1)}")
        line = f"{' and '.join(counts) or 'no known problem'}."
        if unavoidable := [
            each.rule for each in self.findings if each.rule in forced and each.level != "info"
        ]:
            line += f" The {layout} layout's contract forces {', '.join(unavoidable)}."
        return line

    def to_json(self) -> dict[str, Any]:
        findings = [
            {
                "rule": each.rule,
                "op": each.op,
                "message": each.message,
                "count": len(each.places),
                **asdict(each),
            }
            for each in self.findings
        ]
        return {
            "passed": self.passed,
            "summary": self.summary(),
            "findings": findings,
            "damaged_files": self.damaged_files,
            "notes": self.notes,
        }

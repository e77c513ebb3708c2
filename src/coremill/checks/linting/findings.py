"""What `lint` found."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from coremill.checks.linting.rule import LEVELS, Level


@dataclass(frozen=True)
class Place:
    """One place that breaks a rule.

    Attributes:
        op: The op's name, or the port's, state's or function's if the rule is about one of those.
        message: A sentence on what is wrong there.
    """

    package: str
    function: str
    op: str
    message: str


@dataclass(frozen=True)
class Finding:
    """One broken rule, with every place that breaks it.

    Attributes:
        rule: The rule's id, such as "N7".
        effect: What is reported to happen on a device.
        cure: What to change.
        evidence: What kinds of source the rule rests on.
    """

    rule: str
    level: Level
    title: str
    effect: str
    cure: str
    evidence: str
    places: tuple[Place, ...]

    @property
    def op(self) -> str:
        """The op of the first place."""
        return self.places[0].op

    @property
    def message(self) -> str:
        """The message of the first place."""
        return self.places[0].message


@dataclass(frozen=True)
class LintReport:
    """What `lint` found.

    Attributes:
        findings: The broken rules, gravest first.
        strict: Whether a warning fails the check.
        damaged_files: A sentence for each damaged weight file. These fail the check.
        notes: Sentences on other changed files, and on what could not be checked.
    """

    findings: list[Finding]
    strict: bool = False
    damaged_files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether there is no damage and no error, nor with `strict` any warning."""
        return not (self.damaged_files or self.rules("error") or (self.strict and self.rules("warning")))

    def rules(self, level: Level) -> list[str]:
        """Return the ids of the broken rules of one level."""
        return [finding.rule for finding in self.findings if finding.level == level]

    def summary(self, layout: str = "", forced: Collection[str] = ()) -> str:
        """Return the result in one line. `forced` names the rules that the contract of `layout` breaks."""
        counts = [
            f"{len(ids)} {level}{'s' * (len(ids) > 1)} ({', '.join(ids)})"
            for level in LEVELS[:2]
            if (ids := self.rules(level))
        ]
        if count := len(self.damaged_files):
            counts.insert(0, f"{count} damaged file{'s' * (count > 1)}")
        line = f"{' and '.join(counts) or 'no known problem'}."
        unavoidable = [each.rule for each in self.findings if each.rule in forced and each.level != "info"]
        if unavoidable:
            line += f" The {layout} layout's contract forces {', '.join(unavoidable)}."
        return line

    def to_json(self) -> dict[str, Any]:
        """Return the report as plain JSON values."""
        findings = [
            {"rule": each.rule, "op": each.op, "message": each.message, "count": len(each.places)}
            | asdict(each)
            for each in self.findings
        ]
        return {
            "passed": self.passed,
            "summary": self.summary(),
            "findings": findings,
            "damaged_files": self.damaged_files,
            "notes": self.notes,
        }

"""Writes docs/reference/lint-rules.md from the rules themselves: `python -m tools.rules_page`."""

from itertools import groupby
from pathlib import Path

from coremill.checks.linting.rules import NEED_A_RUN, RULES
from coremill.cli.flags import as_flags

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "lint-rules.md"
TOPICS = {"G": "Shapes, types and size", "S": "States", "N": "Ops and numbers", "Q": "Weights and packaging"}
NO_SOURCE = "none that we could open. This is reported second-hand."
OPENING = """\
# Lint rules

<!-- Generated from the rules by `python -m tools.rules_page`. Do not edit. -->

These are the rules of [`coremill lint`](lint.md). **The evidence is [others' reports](../status.md#engines).** Apple
publishes no list of what the Neural Engine takes, and that varies with the chip, the system and the model's size.

An *error* has stopped a model from loading, or has given wrong numbers. A *warning* has sent work off the Neural
Engine, has slowed it, or is disputed. *Info* is worth knowing, and never fails a check.
"""


def _link(source):
    repository, _, path = source.partition(":")
    address = f"{repository}/blob/HEAD/{path}" if path else source.replace("#", "/issues/")
    return f"[{repository}{f': {Path(path).name}' * bool(path)}](https://github.com/{address})"


def render():
    lines = [OPENING]
    for letter, rules in groupby(RULES.values(), key=lambda rule: rule.id[0]):
        lines.append(f"## {TOPICS[letter]}\n")
        for rule in rules:
            lines += [
                f"### {rule.id} ({rule.level}): {rule.title}\n",
                f"{rule.effect}\n",
                f"- **Cure:** {as_flags(rule.cure)}",
                f"- **Evidence:** {rule.evidence_text}.",
                f"- **Sources:** {', '.join(map(_link, rule.sources)) or NO_SOURCE}\n",
            ]
    lines.append("## Rules that need a run\n")
    lines += [f"- **{id}:** {as_flags(text)}" for id, text in NEED_A_RUN.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")

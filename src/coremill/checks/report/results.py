"""What `verify` found."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from coremill.checks.metrics import Comparison

_HEADLINE_FIGURES = ("kl", "top1_agreement", "perplexity", "reference_perplexity", "cosine")


@dataclass(frozen=True)
class GreedyRun:
    """Both sides continue the same prompt from their own tokens."""

    common_prefix: int
    tokens: list[int]
    reference_tokens: list[int]
    text: str
    reference_text: str


@dataclass(frozen=True)
class PromptCheck:
    passed: bool | None  # None if it could not be made
    message: str


@dataclass(frozen=True)
class LayerTrace:
    index: int
    error: float | None  # of its output, as a share of the reference's at each position, RMS over those
    peak: float  # the largest magnitude that any of its ops made
    peak_op: str


@dataclass(frozen=True)
class Stage:
    name: str
    engine: str
    comparisons: list[Comparison]
    first_not_finite: str | None = None  # an op's name
    layers: list[LayerTrace] = field(default_factory=list)
    first_departing_layer: int | None = None  # looked for only when the stage fails
    measures_loss: bool = False  # against the true source, where the others ask whether the graph is right

    @property
    def headline(self) -> Comparison:
        results = (each for each in self.comparisons if each.kl is not None or each.cosine is not None)
        return next(results, self.comparisons[0])

    @property
    def passed(self) -> bool:
        return self.first_not_finite is None and all(comparison.passed for comparison in self.comparisons)

    @property
    def failing_input(self) -> str | None:
        """An encoder's vectors are compared before the logits. If they are wrong, no layer is to blame."""
        first = self.comparisons[0]
        return first.name if first.is_decoder_input and not first.passed else None

    @property
    def diagnosis(self) -> list[str]:
        """Where a failure starts, in sentences."""
        errors = {layer.index: layer.error for layer in self.layers if layer.error is not None}
        lines = []
        if self.failing_input:
            lines.append(f"The error starts before the decoder, in the {self.failing_input}.")
        elif (first := self.first_departing_layer) is not None:
            cause = "a value there is not finite"
            if all(
                math.isfinite(each.peak + (each.error or 0)) for each in self.layers if each.index == first
            ):
                before = (
                    f", after {errors[first - 1]:.2%} in layer {first - 1}" if first - 1 in errors else ""
                )
                cause = f"its output is off by {errors[first]:.2%}{before}"
            lines.append(f"The error starts in layer {first} (counting from 0): {cause}.")
        elif errors and any(
            c.limit is not None and c.worst > c.limit and not c.is_apart for c in self.comparisons
        ):
            lines.append("Every layer agrees with the reference, so look at the final norm and the head.")
        if apart := [each.name for each in self.comparisons if each.is_apart and not each.passed]:
            lines.append(f"Apart from the decoder, there is an error in the {' and the '.join(apart)}.")
        if self.first_not_finite:
            lines.append(f"The first op with a value that is not finite: {self.first_not_finite}")
        return lines


@dataclass(frozen=True)
class Report:
    bundle: str
    reference: str
    engine: str
    stages: list[Stage]
    greedy: GreedyRun | None = None
    notes: list[str] = field(default_factory=list)
    prompt: PromptCheck | None = None
    damaged_files: list[str] = field(default_factory=list)
    why_not_judged: str | None = None  # why the graph could not be held to the strict limits

    @property
    def verdict(self) -> Literal["passed", "failed", "not judged"]:
        has_wrong_prompt = self.prompt is not None and self.prompt.passed is False
        if self.damaged_files or has_wrong_prompt or not all(stage.passed for stage in self.stages):
            return "failed"
        return "not judged" if self.why_not_judged else "passed"

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def graph_is_right(self) -> bool | None:
        return None if self.why_not_judged else self.stages[0].passed

    @property
    def loss(self) -> Stage | None:
        """There is none if the bundle holds the source's weights as they are."""
        return next((stage for stage in self.stages if stage.measures_loss), None)

    @property
    def first_departing_layer(self) -> int | None:
        """On the lowest stage that has one."""
        return next(
            (r.first_departing_layer for r in self.stages if r.first_departing_layer is not None), None
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values. A figure that is not finite becomes None, as JSON cannot hold it."""
        values: dict[str, Any] = {
            "passed": self.passed,
            "verdict": self.verdict,
            "graph_is_right": self.graph_is_right,
            **asdict(self),
        }
        for stage, stage_values in zip(self.stages, values["stages"], strict=True):
            stage_values["passed"] = stage.passed
            for comparison, figures in zip(stage.comparisons, stage_values["comparisons"], strict=True):
                figures.update(worst=comparison.worst, passed=comparison.passed)
        values["first_departing_layer"] = self.first_departing_layer
        values |= {name: getattr(self.stages[-1].headline, name) for name in _HEADLINE_FIGURES}
        return dict(_finite(values))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

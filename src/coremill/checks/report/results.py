"""What `verify` found."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from coremill.checks.metrics import Comparison

_HEADLINE_FIGURES = ("kl", "top1_agreement", "perplexity", "reference_perplexity", "cosine")


@dataclass(frozen=True)
class GreedyRun:
    """The greedy replies of the bundle and of the reference to one prompt, each following its own tokens.

    Attributes:
        common_prefix: How many leading tokens agree.
    """

    common_prefix: int
    tokens: list[int]
    reference_tokens: list[int]
    text: str
    reference_text: str


@dataclass(frozen=True)
class PromptCheck:
    """Whether the bundle tokenizes a prompt as transformers does."""

    passed: bool | None  # None if it could not be made
    message: str


@dataclass(frozen=True)
class LayerTrace:
    """How one decoder layer behaved in a stage.

    Attributes:
        error: The error of its output, relative to the reference's at each position, as the RMS over those.
        peak: The largest magnitude that any of its ops made.
        peak_op: The name of that op.
    """

    index: int
    error: float | None
    peak: float
    peak_op: str


@dataclass(frozen=True)
class Stage:
    """One run of the bundle on one engine, compared with the reference.

    Attributes:
        first_not_finite: The name of the first op that gave NaN or infinity.
        first_departing_layer: Where the error starts. It is looked for only when the stage fails.
        measures_loss: Whether it compares with the true source. The others ask whether the graph is right.
    """

    name: str
    engine: str
    comparisons: list[Comparison]
    first_not_finite: str | None = None
    layers: list[LayerTrace] = field(default_factory=list)
    first_departing_layer: int | None = None
    measures_loss: bool = False

    @property
    def headline(self) -> Comparison:
        """The main comparison: that of the logits or the embeddings."""
        results = (each for each in self.comparisons if each.kl is not None or each.cosine is not None)
        return next(results, self.comparisons[0])

    @property
    def passed(self) -> bool:
        """Whether all values are finite and all comparisons pass."""
        return self.first_not_finite is None and all(comparison.passed for comparison in self.comparisons)

    @property
    def failing_input(self) -> str | None:
        """The name of an encoder's result that is already wrong, so that no decoder layer is to blame."""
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
            traced = [each for each in self.layers if each.index == first]
            if all(math.isfinite(each.peak + (each.error or 0)) for each in traced):
                previous = errors.get(first - 1)
                before = "" if previous is None else f", after {previous:.2%} in layer {first - 1}"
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
    """What `verify` found.

    Attributes:
        stages: The runs, from exact arithmetic to the chosen engine, and then any that measures loss.
        greedy: Both sides' greedy replies, which are not judged.
        prompt: Whether a prompt gets the same token ids as in transformers.
        damaged_files: A sentence for each damaged weight file.
        why_not_judged: Why the graph could not be held to the strict limits, if so.
    """

    bundle: str
    reference: str
    engine: str
    stages: list[Stage]
    greedy: GreedyRun | None = None
    notes: list[str] = field(default_factory=list)
    prompt: PromptCheck | None = None
    damaged_files: list[str] = field(default_factory=list)
    why_not_judged: str | None = None

    @property
    def verdict(self) -> Literal["passed", "failed", "not judged"]:
        """The overall result."""
        has_wrong_prompt = self.prompt is not None and self.prompt.passed is False
        if self.damaged_files or has_wrong_prompt or not all(stage.passed for stage in self.stages):
            return "failed"
        return "not judged" if self.why_not_judged else "passed"

    @property
    def passed(self) -> bool:
        """Whether the verdict is "passed"."""
        return self.verdict == "passed"

    @property
    def graph_is_right(self) -> bool | None:
        """Whether the fp32 stage passed, or None if the graph was not judged."""
        return None if self.why_not_judged else self.stages[0].passed

    @property
    def loss(self) -> Stage | None:
        """The stage that measures loss. There is none if the bundle holds the source's weights as they are."""
        return next((stage for stage in self.stages if stage.measures_loss), None)

    @property
    def first_departing_layer(self) -> int | None:
        """The layer in which the error starts, in the first stage that names one."""
        layers = (stage.first_departing_layer for stage in self.stages)
        return next((layer for layer in layers if layer is not None), None)

    def to_json(self) -> dict[str, Any]:
        """Return the report as plain JSON values. A figure that is not finite becomes None."""
        values: dict[str, Any] = {"passed": self.passed, "verdict": self.verdict}
        values["graph_is_right"] = self.graph_is_right
        values |= asdict(self)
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

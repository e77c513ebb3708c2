"""A report in plain sentences, for the terminal and the page alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from coremill.checks.metrics import Comparison
from coremill.checks.report.results import Report, Stage


@dataclass(frozen=True)
class Answer:
    """One question about a bundle, with its answer in short and in detail."""

    question: str
    short: str
    detail: str
    tone: Literal["good", "bad", "open"]  # open: the reader must judge


def _graph(report: Report) -> Answer:
    question, first = "Is the graph right?", report.stages[0]
    if report.why_not_judged:
        return Answer(question, "Not judged.", report.why_not_judged, "open")
    shown = next((each for each in first.comparisons if not each.passed), first.headline)
    figure = (
        f"In fp32 arithmetic the worst error in the {shown.name} is {shown.worst:.3%}, "
        f"with a limit of {shown.limit or 0:.1%}."
    )
    if not first.passed:
        return Answer(question, "No.", " ".join([figure, *first.diagnosis]), "bad")
    if failed := next((s for s in report.stages if not (s.passed or s.measures_loss)), None):
        detail = " ".join([figure, *failed.diagnosis])
        return Answer(question, f"Yes, but it fails on engine {failed.engine}.", detail, "bad")
    return Answer(question, "Yes.", figure, "good")


def _loss_in_vectors(figures: Comparison) -> tuple[str, str]:
    short = f"The lowest cosine with the source is {figures.cosine:.5f}."
    return short, f"That is over {len(figures.relative_errors)} texts, and is not judged."


def _loss_in_logits(figures: Comparison) -> tuple[str, str]:
    short = f"{1 - (figures.top1_agreement or 0):.0%} of the top choices change."
    if figures.perplexity and figures.reference_perplexity:
        short = f"Perplexity goes from {figures.reference_perplexity:.4g} to {figures.perplexity:.4g}, and {short}"
    detail = f"KL from the source is {figures.kl:.3g}"
    if figures.kl_limit is None:
        detail += ". That is not judged unless you set `max_kl`."
    else:
        detail += f", {'within' if figures.passed else 'past'} the limit of {figures.kl_limit:g}."
    return short, detail


def _loss(stage: Stage | None, graph_is_right: bool | None) -> Answer:
    cause = "compression" if stage is None or stage.name == "compression" else "rounding to fp16"
    question = f"How much did {cause} lose?"
    if stage is None:
        return Answer(question, "Nothing.", "The bundle's weights are not compressed.", "good")
    figures = stage.headline
    short, detail = _loss_in_logits(figures) if figures.cosine is None else _loss_in_vectors(figures)
    if any(not each.passed for each in stage.comparisons if each.kl is None):
        detail += " A stored weight is further from this source than its compression explains."
    if not graph_is_right:
        detail += " These figures include any fault of the graph."
    return Answer(question, short, detail, "open" if stage.passed else "bad")


def answers(report: Report) -> Iterator[Answer]:
    """Yield the answers on the graph and the loss, and on the prompt and the files if those are wrong."""
    yield _graph(report)
    yield _loss(report.loss, report.graph_is_right)
    if report.prompt and report.prompt.passed is False:
        yield Answer("Are prompts encoded as the source's?", "No.", report.prompt.message, "bad")
    if report.damaged_files:
        yield Answer("Are the files whole?", "No.", " ".join(report.damaged_files), "bad")

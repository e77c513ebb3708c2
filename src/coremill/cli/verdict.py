"""Print a verification report."""

from collections.abc import Iterator
from itertools import pairwise

from coremill.checks.metrics import Comparison
from coremill.checks.report.answers import answers
from coremill.checks.report.results import Report
from coremill.cli.console import say, table
from coremill.cli.flags import as_flags
from coremill.formats.tensors.casting import FP16_MAX

_STRETCHES = 8
_HEADINGS = ("", "positions", "largest", "mean", "worst RMS", "limit", "KL", "top-1", "")


def _figures(comparison: Comparison) -> tuple[object, ...]:
    return (
        comparison.name,
        len(comparison.relative_errors),
        f"{comparison.largest_error:.3g}",
        f"{comparison.mean_error:.3g}",
        f"{comparison.worst:.3%}",
        "" if comparison.limit is None else f"{comparison.limit:.1%}",
        "" if comparison.kl is None else f"{comparison.kl:.3g}",
        "" if comparison.top1_agreement is None else f"{comparison.top1_agreement:.1%}",
        "" if comparison.passed else "FAILED",
    )


def _by_position(comparisons: list[Comparison]) -> Iterator[tuple[str, ...]]:
    """Yield table rows with the worst error in each stretch of a long sequence, so that drift is seen."""
    for comparison in comparisons:
        errors = comparison.relative_errors
        if len(errors) >= _STRETCHES * _STRETCHES // 2 and any(errors):
            stretches = list(pairwise(len(errors) * part // _STRETCHES for part in range(_STRETCHES + 1)))
            yield (f"{comparison.name} by position", *(f"{start}-{stop - 1}" for start, stop in stretches))
            yield ("  worst RMS", *(f"{max(errors[start:stop]):.3%}" for start, stop in stretches))


def say_report(report: Report) -> None:
    """Print each stage's figures, the notes, and the verdict."""
    say(f"{report.bundle} against {report.reference}, as transformers runs it in fp32")
    for stage in report.stages:
        result = "FAILED" if not stage.passed else "measured" if stage.measures_loss else "passed"
        say(f"\n{stage.name} (engine {stage.engine}): {result}")
        say(table([_HEADINGS, *map(_figures, stage.comparisons)]))
        if drift := table(_by_position(stage.comparisons)):
            say(drift)
        for each in stage.comparisons:
            if each.perplexity and each.reference_perplexity:
                say(
                    f"  Perplexity {each.perplexity:.4g}, and {each.reference_perplexity:.4g} in the reference."
                )
            if each.cosine is not None:
                say(f"  The lowest cosine with the reference is {each.cosine:.6f}.")
            if each.kl is not None and each.kl_limit is not None:
                say(f"  KL of {each.name} {each.kl:.3g}, with a limit of {each.kl_limit:g}.")
        if stage.layers:
            highest = max(stage.layers, key=lambda layer: layer.peak)
            say(
                f"  The largest activation is {highest.peak:.5g}, in {highest.peak_op}. fp16 ends at {FP16_MAX:.0f}."
            )
        for line in stage.diagnosis:
            say(f"  {line}")
    if greedy := report.greedy:
        say(f"\nRunning free, the first {greedy.common_prefix} of {len(greedy.tokens)} greedy tokens agree.")
        say(table([("bundle", repr(greedy.text)), ("reference", repr(greedy.reference_text))]))
    say()
    for line in report.notes:
        say(line)
    say()
    for answer in answers(report):
        say(f"{answer.question} {answer.short}\n  {as_flags(answer.detail)}")
    say(f"{report.verdict.upper()} on engine {report.engine}.")

"""What a conversion wrote, or would write."""

from dataclasses import dataclass
from pathlib import Path

from coremill.builder.layouts.bundle import find_layout
from coremill.checks.inspection.ladder import LadderStep, ladder_steps
from coremill.checks.linting.findings import LintReport
from coremill.checks.linting.lint import lint_programs
from coremill.conversion.compression_report import bits_per_weight, remarks
from coremill.conversion.saving import LaidOut
from coremill.formats.manifest.schema import Loss
from coremill.formats.mil.views import layers_in


@dataclass(frozen=True)
class Summary:
    """What `convert` wrote, or would write.

    Attributes:
        bytes: The size of all the files. For a dry run it is a close upper bound.
        sizes: The bytes of weights in each package and table file.
        bits_per_weight: The mean bit width of each part that is compressed.
        remarks: Sentences on what compression and range fitting did.
        layers: The decoder layers in each package that holds any.
        lint: The result of linting, in one line.
        lint_rules: The ids of the rules that gave errors and warnings.
        steps: The cache, memory and work at each context length.
        loss: What compression lost on a short sample. None if nothing is compressed, or it was not measured.
    """

    path: Path
    layout: str
    architecture: str
    precision: str
    context: int
    sizes: dict[str, int]
    bits_per_weight: dict[str, float]
    remarks: list[str]
    layers: dict[str, list[int]]
    lint: str
    lint_rules: list[str]
    steps: list[LadderStep]
    bytes: int
    loss: Loss | None


def summarize(laid_out: LaidOut, path: Path, size: int) -> Summary:
    """Lint a laid-out bundle, and return its summary."""
    bundle = laid_out.bundle
    manifest = laid_out.manifest
    compressor = laid_out.compressor
    layers = {
        name: layers_in(each.functions[each.default_function]) for name, each in bundle.programs.items()
    }
    lint = LintReport(lint_programs(bundle.programs))
    return Summary(
        path,
        manifest.layout,
        manifest.source.architecture,
        manifest.precision,
        manifest.context,
        laid_out.weight_sizes(),
        bits_per_weight(compressor, bundle.store.dtype.bits),
        remarks(bundle, compressor),
        {name: held for name, held in layers.items() if held},
        lint.summary(manifest.layout, find_layout(manifest.layout).forces),
        lint.rules("error") + lint.rules("warning"),
        ladder_steps(manifest, bundle.programs),
        size,
        manifest.loss,
    )

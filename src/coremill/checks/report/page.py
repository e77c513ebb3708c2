"""A report as one HTML page, which loads nothing and runs no script."""

from collections.abc import Callable
from importlib import resources
from pathlib import Path

import jinja2

from coremill.checks.inspection.description import Description, describe
from coremill.checks.linting.lint import lint
from coremill.checks.report import charts
from coremill.checks.report.answers import answers
from coremill.checks.report.results import Report
from coremill.errors import CoremillError
from coremill.formats.tensors.casting import FP16_MAX
from coremill.utils.outputs import write_output
from coremill.utils.units import format_bytes
from coremill.version import VERSION

_MOST_BARS = 8


def check_page_path(path: Path) -> None:
    """Refuse a path that cannot hold the page, before the slow part. Only an HTML file is ever replaced."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise CoremillError(f"{path} cannot hold the report. Give the name of a file that ends in .html.")
    if not path.parent.is_dir():
        raise CoremillError(f"{path.parent} is not a folder, so the report cannot go there. Make it first.")


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _charts(report: Report) -> dict[str, charts.Chart | None]:
    # The limits are the graph's, so the loss is drawn only where it stands alone.
    drawn = [stage for stage in report.stages if not stage.measures_loss] or report.stages
    headlines = {stage.name: stage.headline for stage in drawn}
    limits = {f"limit {_percent(c.limit)}": c.limit for c in headlines.values() if c.limit}
    by_position = {name: list(enumerate(each.relative_errors)) for name, each in headlines.items()}
    errors = {
        r.name: [(each.index, each.error) for each in r.layers if each.error is not None]
        for r in report.stages
    }
    peaks = {stage.name: [(each.index, each.peak) for each in stage.layers] for stage in report.stages}
    return {
        "by_position": charts.chart(by_position, limits, _percent),
        "by_layer": charts.chart(errors, {}, _percent),
        "peaks": charts.chart(peaks, {f"fp16 ends at {FP16_MAX:.0f}": FP16_MAX}, "{:g}".format),
    }


def _sizes(description: Description) -> list[tuple[str, str, int]]:
    groups = description.weights[:_MOST_BARS]
    rows = [(f"{g.count} of {' × '.join(map(str, g.shape))}", g.form, g.bytes) for g in groups]
    rows += [(file, "on the host", size) for file, size in description.tables.items()]
    rest = description.memory.weights - sum(group.bytes for group in groups)
    return [*sorted(rows, key=lambda row: -row[2]), ("other constants", "", rest)]


def write_page(report: Report, path: Path, phrase: Callable[[str], str] = str) -> None:
    """Write a report as an HTML page. `phrase` may reword each cure for whoever reads it."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(bytes=format_bytes, phrase=phrase)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    description = describe(report.bundle)
    page = template.render(
        report=report,
        answers=list(answers(report)),
        description=description,
        lint=lint(report.bundle),
        sizes=_sizes(description),
        frame=charts,
        version=VERSION,
        **_charts(report),
    )
    write_output(path, page.encode(errors="replace"))

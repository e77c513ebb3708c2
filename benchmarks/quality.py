"""What compression costs SmolLM2-135M, from its saved packages. Also draws docs/images/quality.png."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.support.checkpoints import SMOLLM2_135M
from benchmarks.support.figures import Figure
from benchmarks.support.processes import Measured, coremill
from coremill import Evaluation, evaluate
from coremill.checks.evaluation import sample_text
from coremill.formats.manifest.schema import Loss
from coremill.formats.manifest.storage import read_manifest

ROOT = Path(__file__).parents[1]
TOKENS = 1024
TEXTS = {  # none is like the calibration samples
    "Python's reference": sample_text(),
    "the Apache licence": " ".join((ROOT / "LICENSE").read_text().split()),
}
if (_GPL := Path("/usr/share/common-licenses/GPL-3")).exists():  # as Debian ships it
    TEXTS["the GPL"] = _GPL.read_text()
# Each recipe, and the megabytes and the mean KL that it should stay within.
RECIPES = {
    "": (150, 0.005),
    "--lut 8": (None, None),
    "--lut 8 --group 32": (None, None),
    "--lut 6": (None, None),
    "--lut 6 --group 32": (None, None),
    "--lut 4 --group 32": (None, None),
    "--lut 4 --no-calibrate": (None, None),
    "--lut 4": (100, 0.095),
    "--max-size 92 --context 1024": (92, 0.045),
}


@dataclass(frozen=True)
class Point:
    maker: str
    recipe: str
    megabytes: float
    kl: float


# Recorded once for SmolLM2-135M-Instruct on the same texts, with the weights dequantised into transformers' model.
# docs/reference/performance.md has the method.
PEERS = [
    Point("llama.cpp", "Q4_0", 92, 0.152),
    Point("llama.cpp", "IQ4_NL", 92, 0.084),
    Point("llama.cpp", "Q4_K_M", 105, 0.038),
    Point("MLX", "4 bits", 76, 0.363),
    Point("MLX", "4 bits, 16-bit embeddings", 116, 0.241),
]


def draw(points: Sequence[Point], title: str, name: str) -> None:
    from matplotlib.figure import Figure as Plot

    plot = Plot(figsize=(8, 4.6), layout="constrained")
    axes = plot.subplots()
    for maker, marker in zip(dict.fromkeys(point.maker for point in points), "os^", strict=False):
        own = [point for point in points if point.maker == maker]
        axes.scatter(
            [point.megabytes for point in own], [point.kl for point in own], label=maker, marker=marker
        )
        for point in own:
            offset = (6, -9) if point.recipe in ("IQ4_NL", "Q4_K_M") else (6, 1)  # ours are beside them
            place = point.megabytes, point.kl
            axes.annotate(point.recipe, place, xytext=offset, textcoords="offset points", fontsize=8)
    axes.set(
        title=title,
        xlabel="Size of all files (MB)",
        ylabel="KL from fp32, mean of the texts (nats)",
        yscale="log",
    )
    axes.margins(x=0.12, y=0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    plot.savefig(ROOT / "docs" / "images" / name, dpi=100)


def scored(bundles: list[Path], source: str) -> list[tuple[Evaluation, ...]]:
    """Return each bundle's evaluation on each text."""
    by_text = [evaluate([*bundles], text=text, against=source, max_tokens=TOKENS) for text in TEXTS.values()]
    return list(zip(*by_text, strict=True))


def losses(found: Sequence[Evaluation], stated: Loss | None, most: float | None = None) -> Iterator[Figure]:
    """Yield a bundle's KL on each text, their mean, and how far from it the figure is that `convert` stated."""
    mean = float(np.mean([each.kl for each in found]))
    yield from (Figure(f"KL on {text}", each.kl) for text, each in zip(TEXTS, found, strict=True))
    yield Figure("Mean KL", mean, at_most=most)
    yield Figure("Mean top-1 agreement", 100 * np.mean([each.top1 for each in found]), "%")
    if stated:
        yield Figure("The summary's KL", stated.kl)
        yield Figure(
            "The larger of the two over the smaller", max(stated.kl / mean, mean / stated.kl), at_most=2
        )


def run(scratch: Path) -> Iterator[Figure]:
    bundles = [scratch / f"bundle-{number}" for number in range(len(RECIPES))]
    conversions = [
        coremill("convert", SMOLLM2_135M, "-o", bundle, *recipe.split())
        for recipe, bundle in zip(RECIPES, bundles, strict=True)
    ]
    yield from report(bundles, conversions)


def report(bundles: list[Path], conversions: Sequence[Measured]) -> Iterator[Figure]:
    points = []
    for recipe, converted, found in zip(RECIPES, conversions, scored(bundles, SMOLLM2_135M), strict=True):
        most_megabytes, most_kl = RECIPES[recipe]
        point = Point(
            "coremill", recipe or "default", found[0].bytes / 1e6, np.mean([each.kl for each in found])
        )
        yield Figure(f"`{point.recipe}`, converting", converted.seconds, "s")
        yield Figure("Its peak", converted.peak_mib, "MiB", at_most=4096)
        yield Figure("Its folder", point.megabytes, "MB", at_most=most_megabytes)
        yield from losses(found, read_manifest(Path(found[0].bundle)).loss, most_kl)
        points += [point] * ("--group" not in recipe)
    draw([*points, *PEERS], "SmolLM2-135M", "quality.png")

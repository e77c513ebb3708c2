"""What compression costs two real models, from their saved packages. Also draws docs/images/quality.png."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.support.checkpoints import SMOLLM2_135M, SMOLLM2_360M
from benchmarks.support.figures import Figure
from benchmarks.support.processes import coremill
from coremill import evaluate
from coremill.checks.evaluation import sample_text

ROOT = Path(__file__).parents[1]
TOKENS = 1024
TEXTS = {  # none is like the calibration samples
    "Python's reference": sample_text(),
    "the Apache licence": " ".join((ROOT / "LICENSE").read_text().split()),
}
if (_GPL := Path("/usr/share/common-licenses/GPL-3")).exists():  # as Debian ships it
    TEXTS["the GPL"] = _GPL.read_text()
# Each recipe, and the mean KL that it should stay within.
RECIPES = {
    SMOLLM2_135M: {
        "--lut 8": None,
        "--lut 6": None,
        "--lut 4": None,
        "--lut 4 --calibrate --no-tune": 0.10,
        "--lut 4 --calibrate": 0.09,
        "--max-size 105 --calibrate": 0.038,
        "--max-size 92 --calibrate": 0.05,
    },
    SMOLLM2_360M: {"--lut 6": None, "--lut 4": None, "--max-size 230 --calibrate": None},
}


@dataclass(frozen=True)
class Point:
    maker: str
    recipe: str
    megabytes: float
    kl: float


# Recorded once for SmolLM2-135M-Instruct on the same texts, with the weights dequantised into transformers' model.
# docs/performance.md has the method.
PEERS = [
    Point("llama.cpp", "Q4_0", 92, 0.152),
    Point("llama.cpp", "IQ4_NL", 92, 0.084),
    Point("llama.cpp", "Q4_K_M", 105, 0.038),
    Point("MLX", "4 bits", 76, 0.363),
    Point("MLX", "4 bits, 16-bit embeddings", 116, 0.241),
]


def draw(points: list[Point]) -> None:
    from matplotlib.figure import Figure as Plot

    plot = Plot(figsize=(8, 4.6), layout="constrained")
    axes = plot.subplots()
    for maker, marker in (("coremill", "o"), ("llama.cpp", "s"), ("MLX", "^")):
        own = [point for point in [*points, *PEERS] if point.maker == maker]
        axes.scatter(
            [point.megabytes for point in own], [point.kl for point in own], label=maker, marker=marker
        )
        for point in own:
            # Two of ours have one size and nearly one loss, so one label goes below.
            offset = (6, -9) if point.recipe.endswith("--calibrate") else (6, 1)
            axes.annotate(
                point.recipe,
                (point.megabytes, point.kl),
                xytext=offset,
                textcoords="offset points",
                fontsize=8,
            )
    axes.set(
        title="SmolLM2-135M",
        xlabel="Size of all files (MB)",
        ylabel="KL from fp32, mean of the texts (nats)",
        yscale="log",
    )
    axes.margins(x=0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    plot.savefig(ROOT / "docs" / "images" / "quality.png", dpi=100)


def run(scratch: Path) -> Iterator[Figure]:
    points, bundle = [], scratch / "bundle"
    for hub_id, recipes in RECIPES.items():
        name = hub_id.split("/")[1].removesuffix("-Instruct")
        coremill("convert", hub_id, "-o", bundle, "--force")
        plain = evaluate(bundle, against=hub_id, max_tokens=TOKENS)
        gap = 100 * abs(plain.perplexity / plain.reference_perplexity - 1)
        yield Figure(f"{name} uncompressed, its perplexity off transformers'", gap, "%", at_most=0.5)
        for recipe, target in recipes.items():
            converted = coremill("convert", hub_id, "-o", bundle, "--force", *recipe.split())
            found = [
                evaluate(bundle, text=text, against=hub_id, max_tokens=TOKENS) for text in TEXTS.values()
            ]
            point = Point(
                "coremill", recipe, found[0].bytes / 1e6, float(np.mean([each.kl for each in found]))
            )
            yield Figure(f"{name} `{recipe}`, converting", converted.seconds, "s", at_most=target and 600)
            yield Figure("Its peak", converted.peak_mib, "MiB", at_most=target and 4096)
            yield Figure("Its folder", point.megabytes, "MB")
            yield from (Figure(f"KL on {text}", each.kl) for text, each in zip(TEXTS, found, strict=True))
            yield Figure("Mean KL", point.kl, at_most=target)
            yield Figure("Mean top-1 agreement", 100 * np.mean([each.top1 for each in found]), "%")
            points += [point] * (hub_id == SMOLLM2_135M)
    draw(points)

"""`coremill compat surya`"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coremill import ENGINE_NAMES
from coremill.cli.console import note, say_json
from coremill.cli.options import COUNT, PATH, Decorator, together

if TYPE_CHECKING:
    from coremill.compat.surya.checks import Checks, Findings


@dataclass(frozen=True)
class Shared:
    """The options of the group, which all its commands share."""

    model_id: str
    dtype: str
    engine: str


@click.group()
@click.option("--model-id", default="datalab-to/surya-ocr-2", show_default=True, help="A hub id or a folder.")
@click.option(
    "--dtype", type=click.Choice(["float32", "float16"]), default="float32", help="For transformers' model."
)
@click.option("--engine", type=click.Choice(ENGINE_NAMES), default="auto", help="Runs the packages you name.")
@click.pass_context
def command(context: click.Context, /, **options: str) -> None:
    """Export and check Surya OCR 2's vision, prefill and decode packages. A mismatch exits 1.

    \b
    Example:
      coremill compat surya export-decode-step --output-dir packages
    """
    context.obj = Shared(**options)


_cache_length = click.option("--max-cache-length", type=COUNT, default=512, show_default=True, help="Slots.")
_steps = click.option("--steps", type=click.IntRange(min=0), default=8, show_default=True, help="To decode.")


# What the export commands write with their defaults.
_VISION = "packages/surya_vision_fp16.mlpackage"
_PREFILL = "packages/surya_prefill_fp16_seq300_cache512.mlpackage"
_DECODE = "packages/surya_decode_step_fp16_cache512.mlpackage"


def _help(summary: str | None, name: str, *arguments: str) -> str:
    example = " \\\n    ".join([f"coremill compat surya {name} {arguments[0]}", *arguments[1:]])
    return f"{summary}\n\n\b\nExample:\n  {example}"


def _add_export(name: str, plan: str, summary: str) -> None:
    @command.command(name, help=_help(summary, name, "--output-dir packages"))
    @_cache_length
    @click.option("--output-dir", type=PATH, required=True, help="For the package and its manifest.")
    @click.pass_obj
    def run(shared: Shared, max_cache_length: int, output_dir: Path) -> None:
        from coremill.compat.surya.exports import export
        from coremill.compat.surya.project import Project

        say_json(export(Project(shared.model_id, max_cache_length), plan, output_dir), indent=2)


def _check(
    name: str, packages: Mapping[str, str], *options: Decorator, steps: int = 0
) -> Callable[[Callable[..., Findings]], None]:
    """Return a decorator that makes a command of a function, which takes `Checks` and the command's own options.

    `packages` has an example for each flag that names one. `--steps` overrides `steps`.
    """
    named = [click.option(flag, type=PATH, required=True, help="An .mlpackage.") for flag in packages]
    example = ["--output report.json", *(f"{flag} {path}" for flag, path in packages.items())]

    def add(check: Callable[..., Findings]) -> None:
        @command.command(name, help=_help(check.__doc__, name, *example))
        @together(_cache_length, *named, *options)
        @click.option(
            "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="JSON."
        )
        @click.pass_obj
        def run(
            shared: Shared, /, max_cache_length: int, output: Path, steps: int = steps, **own: Any
        ) -> int:
            from coremill.compat.surya.checks import Checks
            from coremill.compat.surya.exports import save_json
            from coremill.compat.surya.project import Project
            from coremill.engines.select import select_engine

            engine = select_engine(shared.engine, "cpu-only" if shared.engine in ("auto", "coreml") else None)
            checks = Checks(Project(shared.model_id, max_cache_length), shared.dtype, engine, steps)
            found = check(checks, **own)
            say_json(found.report, indent=2)
            save_json(output, found.report)
            if own and engine.name != "coreml":
                note(
                    f"Core ML itself did not run: the packages ran on coremill's `{engine.name}` interpreter."
                )
            for mismatch in found.mismatches:
                note(f"Mismatch: {mismatch}")
            return 1 if found.mismatches else 0

    return add


_add_export("export-vision", "vision", "Write the vision package, for the sample's size.")
_add_export("export-prefill", "prefill", "Write the prefill package, for the sample's prompt length.")
_add_export("export-decode-step", "decode", "Write the decode package.")


@_check("check-decode-parity", {}, steps=1)
def _decode_parity(checks: Checks) -> Findings:
    """Compare the decode graph at fp32 with transformers."""
    return checks.decode_parity()


@_check("check-prefill-parity", {})
def _prefill_parity(checks: Checks) -> Findings:
    """Compare the prefill graph at fp32 with transformers."""
    return checks.prefill_parity()


@_check("smoke-prefill", {"--package": _PREFILL})
def _smoke_prefill(checks: Checks, package: Path) -> Findings:
    """Compare one call of a prefill package with the graph at fp32."""
    return checks.smoke("prefill", package)


@_check("smoke-decode-step", {"--package": _DECODE}, steps=1)
def _smoke_decode(checks: Checks, package: Path) -> Findings:
    """Compare one call of a decode package with the graph at fp32."""
    return checks.smoke("decode", package)


@_check("iterative-decode-smoke", {"--package": _DECODE}, _steps)
def _iterative(checks: Checks, package: Path) -> Findings:
    """Decode with a package, after transformers' prefill."""
    return checks.iterative(package)


_DECODER = {"--prefill-package": _PREFILL, "--decode-package": _DECODE}


@_check("combined-runtime-smoke", _DECODER, _steps)
def _combined(checks: Checks, prefill_package: Path, decode_package: Path) -> Findings:
    """Run the prefill and decode packages, after transformers' tower."""
    return checks.combined({"prefill": prefill_package, "decode": decode_package})


@_check("vision-combined-runtime-smoke", {**_DECODER, "--vision-package": _VISION}, _steps)
def _all_three(checks: Checks, prefill_package: Path, decode_package: Path, vision_package: Path) -> Findings:
    """Run all three packages."""
    return checks.combined({"prefill": prefill_package, "decode": decode_package, "vision": vision_package})

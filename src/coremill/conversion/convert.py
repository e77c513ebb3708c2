"""Convert a checkpoint, or a release of several models, into a bundle."""

import importlib.util
import os
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from coremill.builder.checkpoint import Config
from coremill.builder.checkpoint.adapter import Adapter, locate_adapter
from coremill.builder.checkpoint.headers import without_weights
from coremill.builder.compress.scheme import Scheme, warn_if_narrow
from coremill.builder.options import ConvertOptions
from coremill.builder.reading import (
    Release,
    find_release,
    locate_checkpoint,
    locate_components,
    locate_model,
    read_config,
)
from coremill.conversion.compile import compile_bundle
from coremill.conversion.compression_report import INSTALL_TUNE, NARROW_CURE
from coremill.conversion.job import Job, source_files
from coremill.conversion.routing import RouterJob
from coremill.conversion.saving import written_entries
from coremill.conversion.summary import Summary, summarize
from coremill.engines.compiling import compile_packages, require_compiler
from coremill.errors import CoremillError, OptionError
from coremill.formats.manifest.origins import remember_source
from coremill.formats.manifest.storage import MANIFEST_NAME
from coremill.formats.mil.weights import Part
from coremill.utils.atomic import check_target, staged
from coremill.utils.files import PathLike, size_on_disk, user_path
from coremill.utils.hub import Location


def _is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file()


def _staged_bundle(target: Path, source: Location, force: bool) -> AbstractContextManager[Path]:
    return staged(target, force, "a bundle", _is_bundle, partial(written_entries, source.folder))


def _check_calibration(options: ConvertOptions) -> None:
    scheme = Scheme(options)
    if options.tune and not importlib.util.find_spec("torch"):
        raise OptionError(f"`tune` needs torch. {INSTALL_TUNE}", "tune")
    if options.calibrate is None:
        return
    if options.calibrate is False:
        warn_if_narrow(scheme.palette_width(Part.BODY), NARROW_CURE)
    elif not (scheme.uses_palettes or options.max_size is not None):
        raise OptionError(
            "`calibrate` fits palettes, so it needs `lut`, `bits`, `max_size` or `head_lut`.", "calibrate"
        )
    elif missing := [file for file in options.calibrate if not file.is_file()]:
        raise CoremillError(f"The calibration file {missing[0]} does not exist. Check its path.")


def _convert_checkpoint(
    location: Location, config: Config, lora: Adapter | None, given: ConvertOptions, target: Path
) -> Summary:
    if lora and lora.location.folder.is_relative_to(target.resolve()):
        raise CoremillError(f"{target} holds the adapter, which would be lost. Choose another output.")
    others = locate_components(location, config, given)
    for name, other in others.items():
        if other.folder.is_relative_to(target.resolve()):
            raise CoremillError(f"{target} holds the `{name}`, which would be lost. Choose another output.")
    if given.dry_run:
        with without_weights(location) as headers, ExitStack() as stack:
            others = {name: stack.enter_context(without_weights(each)) for name, each in others.items()}
            job = Job(headers, config, given, lora, others)
            laid_out = job.preview()
            return summarize(laid_out, target, job.size_of(laid_out))

    before = source_files(location, lora, others)
    job = Job(location, config, given, lora, others)
    with _staged_bundle(target, location, given.force) as folder:
        try:
            laid_out = job.write(folder)
        finally:  # a change is the truer cause of any other error
            before.require_same()
            job.source_files.require_same()
        size = size_on_disk(folder)
        if given.compile:
            compile_packages([folder / name for name in laid_out.bundle.programs], folder)
    remember_source(target, laid_out.manifest)
    return summarize(laid_out, target, size)


def _convert_release(location: Location, release: Release, given: ConvertOptions, target: Path) -> Summary:
    job, revision = RouterJob(location, release, given), location.revision
    sources = {
        name: (
            *locate_checkpoint(route.model, revision),
            locate_adapter(route.adapter, revision) if route.adapter else None,
        )
        for name, route in release.routes.items()
    }

    def convert_routes(folder: Path) -> dict[str, Summary]:
        # A route with an adapter goes first, so that a bad one fails early.
        order = sorted(sources, key=lambda name: not release.routes[name].adapter)
        done = {
            name: _convert_checkpoint(*sources[name], job.options_of(name), folder / name) for name in order
        }
        return {name: done[name] for name in sources}

    if given.dry_run:
        return job.summary(convert_routes(target), target)
    with _staged_bundle(target, location, given.force) as folder:
        summaries = convert_routes(folder)
        manifest = job.write(folder, next(iter(summaries)))
        if given.compile:
            compile_bundle(folder)
    remember_source(target, manifest)
    return job.summary(summaries, target)


def convert(model: PathLike, output: PathLike, **options: Any) -> Summary:
    """Convert a checkpoint into a Core ML bundle.

    Args:
        model: A hub id or a checkpoint folder.
        output: The bundle's folder. It is written whole, or not at all.
        **options: Those of `ConvertOptions`, such as `max_size`, `bits` and `context`. None stands for an
            option's default. `calibrate` is True for the built-in samples, False for none, or names files.

    Returns:
        What was written, or with `dry_run` what would be.

    Raises:
        OptionError: An option is wrong, or does not suit this model.
        UnsupportedError: The architecture, or one of its settings, cannot be converted.
        CoremillError: The checkpoint cannot be read, or the output cannot be written.
    """
    given = ConvertOptions(**options)
    for name, path in (("model", model), ("output", output)):
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"The {name} must be a path or text, not {path!r}.", name)
    target = user_path(output)
    _check_calibration(given)
    if given.compile:
        require_compiler()
    if not given.dry_run:
        check_target(target, given.force, "a bundle", _is_bundle)

    location = locate_model(model, given.revision)
    if location.folder.is_relative_to(target.resolve()):
        raise CoremillError(f"{target} holds the checkpoint, which would be lost. Choose another output.")
    if release := find_release(location):
        return _convert_release(location, release, given, target)
    config = read_config(location)
    lora = None if given.adapter is None else locate_adapter(given.adapter)
    return _convert_checkpoint(location, config, lora, given, target)

"""Compile a bundle's packages with Apple's compiler."""

from pathlib import Path

from coremill.engines.compiling import compile_packages, require_compiler
from coremill.errors import CoremillError
from coremill.formats.opening import open_bundle
from coremill.utils.atomic import move_into, scratch_in
from coremill.utils.files import PathLike, user_path


def compile_bundle(path: PathLike, output: PathLike | None = None, *, force: bool = False) -> list[Path]:
    """Write an `.mlmodelc` for each package of a bundle. This needs macOS.

    Args:
        path: The bundle.
        output: The folder to write to. By default each model goes beside its package.
        force: Whether to replace compiled models that exist.

    Returns:
        The paths of the compiled models.

    Raises:
        CoremillError: There is no compiler, a package is missing or does not compile, or a model exists.
    """
    require_compiler()
    folder, manifest = open_bundle(path)
    if output is None and not user_path(path).resolve().is_relative_to(folder.resolve()):
        raise CoremillError(
            f"{path} is opened from a cache, which is no place for your models. Give `output`."
        )
    target = folder if output is None else user_path(output)
    packages = [(folder / package.path).with_suffix(".mlpackage") for package in manifest.packages]
    compiled = [target / package.with_suffix(".mlmodelc").name for package in packages]
    for package, model in zip(packages, compiled, strict=True):
        if not package.exists():
            raise CoremillError(f"{path} has no {package.name}: it holds only the compiled model.")
        if model.exists() and not force:
            raise CoremillError(f"{model} already exists. Add `force=True` to replace it.")
    with scratch_in(target) as scratch:
        compile_packages(packages, scratch)
        move_into(target, [scratch / model.name for model in compiled])
    for route in manifest.routes:
        compiled += compile_bundle(folder / route, target / route, force=force)
    return compiled

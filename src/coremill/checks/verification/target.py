"""Open what `verify` is given, a bundle or a lone package, and the source that it is compared with."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from coremill.checks.verification.family import family_of_bundle, family_of_source
from coremill.checks.verification.lone_package import LonePackage
from coremill.checks.verification.reference.adapter_weights import merge_adapter
from coremill.checks.verification.reference.model import Reference, load_model, locate_source
from coremill.errors import CoremillError, OptionError
from coremill.formats.manifest import Manifest, Source
from coremill.formats.manifest.origins import require_known, with_local_source
from coremill.formats.manifest.schema import ComponentSource
from coremill.formats.opening import find_bundle, is_lone_model
from coremill.utils.files import PathLike, user_path
from coremill.utils.hub import Location


def load_reference(location: Location, adapter: PathLike | None = None, automatic: Any = None) -> Reference:
    """Load a checkpoint in transformers, with its family's quirks and any adapter merged."""
    family = family_of_source(location.folder)
    reference = load_model(location, family, automatic)
    for each in filter(None, (family.own_adapter(location), adapter)):
        merge_adapter(reference.model, each, family)
    return reference


def _load_source(
    source: Source, against: PathLike | None, adapter: PathLike | None, automatic: Any = None
) -> Reference:
    require_known(None if adapter else source.adapter, "adapter", "adapter")
    return load_reference(locate_source(source, against), adapter or source.adapter, automatic)


def open_target(
    path: PathLike, against: PathLike | None, adapter: PathLike | None
) -> tuple[Path, Manifest, Callable[[], Reference]]:
    """Return the folder, the manifest and a function that loads the reference.

    A bundle's reference is loaded late, so that bad input is refused first. A lone package needs it now.
    """
    if not is_lone_model(path):
        folder, manifest = find_bundle(path)
        manifest = with_local_source(folder, manifest)
        automatic = family_of_bundle(manifest).model_class(manifest)
        return folder, manifest, lambda: _load_source(manifest.source, against, adapter, automatic)
    package = LonePackage(user_path(path))
    if against is None:
        raise CoremillError(f"{path} does not say what it was made from. Name its source with `against`.")
    reference = _load_source(Source("", ""), against, adapter)
    return reference.folder, package.manifest(reference), lambda: reference


def with_sources(manifest: Manifest, sources: Mapping[str, PathLike]) -> Manifest:
    """Return the manifest with the caller's checkpoints for components, all of which must be known."""
    known = manifest.source.components
    for name in sources.keys() - known.keys():
        listed = f"Choose from: {', '.join(known)}." if known else "It has none."
        raise OptionError(
            f"`sources` names {name!r}, which is no component of this bundle. {listed}", "sources"
        )
    named = {name: ComponentSource(os.fspath(source)) for name, source in sources.items()}
    for name, component in (known | named).items():
        require_known(component.model, name, "sources")
    return replace(manifest, source=replace(manifest.source, components=known | named))


def require_same_vocabulary(reference: Reference, path: PathLike, manifest: Manifest) -> None:
    """Refuse a reference whose vocabulary has another size than the bundle's."""
    if (rows := reference.model.get_input_embeddings().weight.shape[0]) != manifest.vocabulary:
        raise CoremillError(
            f"{reference.location.name} has {rows} tokens and {path} has {manifest.vocabulary}, "
            "so it is not this bundle's source. Name the right one with `against`."
        )

"""The bundle around several models: a router's package, and a whole bundle in a folder for each route."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from coremill.builder.graph import WeightStore
from coremill.builder.layers.network import Network
from coremill.builder.layouts.bundle import BundleBuilder, checked_prefix
from coremill.builder.layouts.components import add_windowed
from coremill.builder.options import ConvertOptions
from coremill.builder.reading import Release
from coremill.checks.linting.findings import LintReport
from coremill.checks.linting.lint import lint_programs
from coremill.conversion.provenance import copy_legal_files, declared_license
from coremill.conversion.size_budget import MEGABYTE, require_fit
from coremill.conversion.summary import Summary
from coremill.errors import OptionError
from coremill.formats.coreml.writer import package_size, write_package
from coremill.formats.manifest import Manifest, Source, TextSettings
from coremill.formats.manifest.schema import FORMAT_VERSION
from coremill.formats.manifest.storage import read_manifest, write_manifest
from coremill.formats.mil import DataType
from coremill.utils.hub import Location
from coremill.version import VERSION

_OTHER_BYTES = 200_000  # more than the manifest, the card and the licence take


class RouterJob:
    """The conversion of a release's router, and of the outer bundle that holds its routes."""

    def __init__(self, location: Location, release: Release, given: ConvertOptions) -> None:
        if given.adapter is not None:
            raise OptionError(
                f"{location.name} has its own adapter. Leave out `adapter`, or convert its base model's folder.",
                "adapter",
            )
        self._location = location
        self._given = given
        self._routes = tuple(release.routes)
        self._recipe = release.router.recipe
        license = declared_license(location.folder)
        source = Source(location.name, release.architecture, location.revision, license=license)
        self._bundle = BundleBuilder(Network(None), source, 1, WeightStore(DataType.FP32))
        self._bundle.prefix = "" if given.prefix is None else f"{checked_prefix(given.prefix)}_"
        add_windowed(self._bundle, release.router)

    def options_of(self, route: str) -> ConvertOptions:
        """Return one route's options: an even share of `max_size`, and its own `prefix` if there is one."""
        given = self._given
        own = sum(map(package_size, self._bundle.programs.values())) + _OTHER_BYTES
        share = given.max_size and max(0, given.max_size - own / MEGABYTE) / len(self._routes)
        prefix = given.prefix and f"{given.prefix}_{route}"
        return ConvertOptions(compile=False, max_size=share, prefix=prefix).over(given)

    def write(self, folder: Path, route: str) -> Manifest:
        """Write the router and the outer manifest beside the routes' bundles. Shared settings come from `route`."""
        bundle, inner = self._bundle, read_manifest(folder / route)
        for name, program in bundle.programs.items():
            write_package(program, folder / name)
        copy_legal_files(self._location.folder, folder)
        shaping = {key: value for key in ("max_size", "prefix") if (value := self._given.given.get(key))}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            pipeline=self._recipe.pipeline,
            created_by=f"coremill {VERSION}",
            layout=inner.layout,
            source=bundle.source,
            precision=inner.precision,
            context=inner.context,
            vocabulary=0,
            text=TextSettings(),
            plans=bundle.plans,
            tables={},
            packages=tuple(bundle.packages),
            recipe=self._recipe,
            routes=self._routes,
            options=inner.options | shaping,
            loss=inner.loss,
        )
        manifest = write_manifest(manifest, folder)
        require_fit(folder, self._given)
        return manifest

    def summary(self, routes: Mapping[str, Summary], path: Path) -> Summary:
        """Merge the routes' summaries with the router's. The loss is the worst, and the rest the first route's."""
        programs, first = self._bundle.programs, next(iter(routes.values()))
        sizes = {name: sum(c.type.byte_count for c in each.constants()) for name, each in programs.items()}
        lint = LintReport(lint_programs(programs))
        rules = lint.rules("error") + lint.rules("warning")
        losses = [each.loss for each in routes.values() if each.loss]
        return replace(
            first,
            path=path,
            architecture=self._bundle.source.architecture,
            sizes=sizes
            | {f"{r}/{name}": size for r, each in routes.items() for name, size in each.sizes.items()},
            layers={f"{r}/{name}": held for r, each in routes.items() for name, held in each.layers.items()},
            remarks=[f"{r}: {remark}" for r, each in routes.items() for remark in each.remarks],
            bytes=sum(map(package_size, programs.values())) + sum(each.bytes for each in routes.values()),
            loss=max(losses, key=lambda loss: loss.kl or 0, default=None),
            lint=first.lint + f" The router: {lint.summary(first.layout, ())}" * bool(rules),
            lint_rules=list(dict.fromkeys([*first.lint_rules, *rules])),
        )

"""One conversion: read the model, measure it on samples, lay it out, and save it."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from msgspec.structs import replace

from coremill.builder.checkpoint import Config
from coremill.builder.checkpoint.adapter import Adapter, TextFiles
from coremill.builder.compress.compressor import Compressor
from coremill.builder.compress.scheme import Scheme, warn_if_narrow
from coremill.builder.graph import WeightStore
from coremill.builder.graph.scales import Scales
from coremill.builder.layers.decoder import Decoder
from coremill.builder.layers.network import Network
from coremill.builder.layers.rotary import Rotary
from coremill.builder.layouts.bundle import BundleBuilder, find_layout
from coremill.builder.options import SOUND_OPTIONS, ConvertOptions
from coremill.builder.reading import open_checkpoint, read_network
from coremill.checks.inspection.ladder import memory_by_context, shortest_step
from coremill.conversion.calibration.resuming import resumable_spill
from coremill.conversion.compression_report import NARROW_CURE, final_settings, idle_options, quantise_tables
from coremill.conversion.provenance import declared_license
from coremill.conversion.saving import LaidOut, save_contents, table_entries
from coremill.conversion.size_budget import fit_size, folder_size, require_fit
from coremill.errors import OptionError, UnsupportedError, warn
from coremill.formats.coreml.writer import replace_package
from coremill.formats.manifest import Manifest, Source
from coremill.formats.manifest.schema import FORMAT_VERSION, MAX_CONTEXT, ComponentSource
from coremill.formats.manifest.storage import described, write_manifest
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.formats.tokenizer import describe_text
from coremill.registry import BASE_PIPELINE
from coremill.utils.hub import Location
from coremill.utils.snapshot import Snapshot
from coremill.version import VERSION

_SOURCE_FILE = re.compile(
    r"^(?!optimizer|scheduler).*(\.(safetensors|bin|pt|jinja)|\.yaml|(config|index|tokenizer)\.json)$"
)
# Options that the manifest's `options` leave out. Those that name checkpoints are in its `source`.
_NOT_RECORDED = (*SOUND_OPTIONS, "adapter", "revision", "self_test", "measure", "compile", "force", "dry_run")


def source_files(location: Location, adapter: Adapter | None, others: Mapping[str, Location]) -> Snapshot:
    """Return a snapshot of the files that a conversion reads."""
    folders = [each.folder for each in (location, *([adapter.location] if adapter else []), *others.values())]
    listed = (path for folder in folders for path in (*folder.iterdir(), *folder.glob("adapter/*")))
    paths = (path for path in listed if _SOURCE_FILE.search(path.name))
    return Snapshot(paths, "changed while it was converted, so nothing was written. Wait until it is saved.")


def _warn_past_training(config: Config, context: int | None) -> None:
    if context and context > (trained := config.text_section().size("max_position_embeddings", context)):
        warn(
            f"`context` is {context}, but the model was made for {trained} tokens. Expect poor text past that."
        )


def _most_tokens(config: Config, decoder: Decoder | None) -> int:
    """Return the longest sequence that a model was made for, and that a bundle can hold."""
    limits = [config.text_section().size("max_position_embeddings", MAX_CONTEXT)]
    if decoder:
        limits += filter(None, [decoder.positions, *(rope.longest_context for rope in decoder.needs(Rotary))])
    return min(limits)


class Job:
    """One conversion, with its options resolved. Neither creating it nor `outline` reads a large weight."""

    def __init__(
        self,
        location: Location,
        config: Config,
        given: ConvertOptions,
        adapter: Adapter | None = None,
        sources: Mapping[str, Location] | None = None,
    ) -> None:
        checkpoint = open_checkpoint(location, config, adapter, sources)
        self._sources = checkpoint.sources
        self.source_files = source_files(location, adapter, self._sources)  # with the weights downloaded
        self._text_files = TextFiles(location.folder, adapter.location.folder if adapter else None)
        self._network = read_network(dataclasses.replace(checkpoint, options=given))
        self._folder = self._text_files.folder
        self._value_checks = checkpoint.weights.value_checks
        decoder = self._network.decoder
        if not (decoder and decoder.positions):  # learned position embeddings set a hard limit
            _warn_past_training(config, given.context if "context" in given.given else None)

        name = given.over(self._network.preferences).layout
        self._layout = find_layout(name)
        if decoder and decoder.bidirectional and "pooling" not in self._layout.takes:
            raise UnsupportedError(
                f"{location.name} attends in both directions, so it only embeds texts. Leave out `layout`."
            )
        fields = ConvertOptions.fields()
        taken = [key for key, each in fields.items() if not each.per_layout or key in self._layout.takes]
        for key in given.given.keys() - taken:
            raise OptionError(f"The {name} layout has no option `{key}`. Leave it out.", key)
        if len(given.ladder) > 1 and "ring" not in taken:
            raise OptionError(f"The {name} layout has one length. Give one number as `context`.", "context")
        # The caller's options win over the layout's defaults, and those over the family's.
        options = given.over(self._layout.defaults).over(self._network.preferences)
        self._most_tokens = _most_tokens(config, decoder)
        options = options.over(self._layout.choose_defaults(options, self._network, self._most_tokens))
        self._dtype = DataType(options.precision)
        if given.fit_range is None:  # a family asks for it only to fit fp16
            fits = bool(options.fit_range) and self._dtype is DataType.FP16
            options = ConvertOptions(fit_range=fits).over(options)
        if options.ring:
            options = ConvertOptions(cache="io").over(options)
        self._given = given
        self._scheme = Scheme(options)

        merged = adapter.location.address if adapter else None
        vocabulary = decoder.embedding.rows.shape[0] if decoder else 0
        license = declared_license(self._folder)
        used = {key: getattr(options, key) for key in taken if key not in _NOT_RECORDED}
        for key in ("context", "patches"):
            if isinstance(ladder := options.given.get(key), tuple):
                used[key] = ",".join(map(str, ladder))
        if not options.fit_range:
            used["fit_range"] = given.fit_range  # unless it was asked for, off is this family's default
        others = {
            key: ComponentSource(each.name, each.revision, declared_license(each.folder))
            for key, each in self._sources.items()
        }
        self._manifest = Manifest(
            format_version=FORMAT_VERSION,
            pipeline=BASE_PIPELINE,
            created_by=f"coremill {VERSION}",
            layout=name,
            source=Source(
                location.name, config.text("model_type"), location.revision, merged, license, others
            ),
            precision="fp16" if self._dtype is DataType.FP16 else "fp32",
            context=options.context,
            vocabulary=vocabulary,
            text=describe_text(self._folder, vocabulary),
            plans={},
            tables={},
            packages=(),
            options={key: value for key, value in used.items() if value is not None},
        )
        self._manifest = described(self._folder, self._manifest)
        self._widths: dict[str, int] = {}
        if options.max_size is not None:
            self._fit_size()

    def _fit_size(self) -> None:
        def outline(options: ConvertOptions) -> LaidOut:
            self._scheme = Scheme(options)
            self._widths = {}
            return self.outline()

        laid_out, spare = fit_size(self._scheme.options, outline, self._folder)
        self._scheme = Scheme(self._scheme.options, spare)
        # Until sensitivities are measured, all count alike. A dry run stays with that, and so does a lone encoder.
        choices = laid_out.compressor.choices
        layers = [choice.tensor for choice in choices if choice.part is Part.BODY and choice.bits]
        self._widths = self._scheme.choose_widths(dict.fromkeys(layers, 1), self._dtype) if layers else {}

    @property
    def _options(self) -> ConvertOptions:
        return self._scheme.options

    @property
    def _calibrates(self) -> bool:
        return self._scheme.calibration_files is not None

    def _built_network(self) -> Network:
        decoder = self._network.decoder
        may_rotate = self._calibrates and self._options.rotate is not False
        if decoder and may_rotate and self._scheme.palette_width(Part.BODY):
            decoder = decoder.rotated() or decoder
        return dataclasses.replace(self._network, decoder=decoder)

    def _compressor(self, expects_calibration: bool = False) -> Compressor:
        compressor = Compressor(self._scheme, self._dtype, expects_calibration)
        compressor.widths = dict(self._widths)
        return compressor

    def _lay_out(self, compressor: Compressor, scales: Scales) -> LaidOut:
        options = self._options
        store = WeightStore(self._dtype, compressor, scales)
        bundle = BundleBuilder(
            self._built_network(), self._manifest.source, options.context, store, self._folder
        )
        self._layout.lay_out(bundle, options)
        if options.self_test and "decode" not in bundle.plans:
            raise OptionError(
                "`self_test` checks the logits of tokens, and this bundle generates none. Leave it out.",
                "self_test",
            )
        quantised = quantise_tables(bundle, options)
        idle = {name for name, _ in idle_options(options, bundle, compressor, quantised)} - {
            *self._given.given
        }
        used = {name: value for name, value in self._manifest.options.items() if name not in idle}
        used["calibrate"] = self._calibrates  # the files' paths are the user's own business
        listed = {"plans": bundle.plans, "tables": table_entries(bundle), "packages": tuple(bundle.packages)}
        manifest = replace(self._manifest, context=bundle.context, settings=bundle.settings, options=used)
        manifest = replace(manifest, **listed).with_recipe(bundle.recipe)
        memory, step = memory_by_context(manifest, bundle.programs), shortest_step(manifest, bundle.programs)
        manifest = replace(manifest, memory=memory, step_size=step)
        others = {name: source.folder for name, source in self._sources.items()}
        return LaidOut(bundle, manifest, compressor, quantised, others, self._layout.is_foreign)

    def _warn_of_idle_options(self, laid_out: LaidOut) -> None:
        if not self._calibrates and self._options.max_size is not None:
            warn_if_narrow(self._scheme.palette_width(Part.BODY), NARROW_CURE)
        idle = idle_options(self._given, laid_out.bundle, laid_out.compressor, laid_out.quantised_tables)
        for name, reason in idle:
            warn(f"`{name}` has no effect, as {reason}.")

    def outline(self) -> LaidOut:
        """Lay out the bundle without running any sample."""
        return self._lay_out(self._compressor(self._calibrates), Scales())

    def preview(self) -> LaidOut:
        """Return the outline, and warn of the options that would have no effect."""
        laid_out = self.outline()
        self._warn_of_idle_options(laid_out)
        return laid_out

    def size_of(self, laid_out: LaidOut) -> int:
        """Return an upper bound on the bytes that an outline would take once it is saved."""
        return folder_size(laid_out, self._folder)

    @contextmanager
    def _measured(self) -> Iterator[LaidOut]:
        """Run the samples that the options need, and yield the layout."""
        options = self._options
        scales = Scales()
        compressor = self._compressor()
        if self._network.decoder:  # its sensitivities are measured, and its encoders keep the least width
            compressor.widths = {}
        for check in self._value_checks:
            check()
        mixes = self._scheme.mixes_widths and self._network.decoder
        if not (options.fit_range or mixes or self._calibrates):
            laid_out = self._lay_out(compressor, scales)
            self._warn_of_idle_options(laid_out)
            yield laid_out
            return
        from coremill.conversion.calibration.calibrate import run_on_samples

        outline = self.preview()  # what the layout refuses or ignores is said before the slow part
        files = self._scheme.calibration_files
        inputs = (self.source_files, Snapshot(files or (), ""), outline.manifest.options)
        with resumable_spill(inputs) as compressor.spill:
            fitted = scales if options.fit_range else None
            run_on_samples(outline, self._folder, files, compressor, fitted)
            yield self._lay_out(compressor, scales)

    def _checked(self, laid_out: LaidOut, folder: Path, manifest: Manifest) -> Manifest:
        """Run the weights that were saved in `folder`, and return the manifest with its self-test and its loss."""
        options = self._options
        is_compressed = laid_out.quantised_tables or any(
            choice.bits for choice in laid_out.compressor.choices
        )
        measures = is_compressed and options.measure is not False
        if not (options.self_test or measures):
            return manifest
        from coremill.conversion.calibration.measuring import measured

        return measured(
            laid_out, folder, manifest, bool(options.self_test), self._most_tokens if measures else 0
        )

    def write(self, folder: Path, only: Collection[str] | None = None) -> LaidOut:
        """Fill an empty folder with the bundle, or with `only` some of its packages and all the rest."""
        needs_no_weight = only is not None and not only
        with nullcontext(self.outline()) if needs_no_weight else self._measured() as laid_out:
            bundle = laid_out.bundle
            save_contents(laid_out, self._folder, folder, bundle.programs if only is None else only)
            settings = final_settings(bundle, laid_out.compressor, laid_out.quantised_tables)
            manifest = replace(laid_out.manifest, settings=settings).with_cache_lengths()
            if only is None:
                manifest = self._checked(laid_out, folder, manifest)
        manifest = write_manifest(manifest, folder)
        require_fit(folder, self._options)
        return dataclasses.replace(laid_out, manifest=manifest)

    def write_package(self, name: str, target: Path) -> None:
        """Write one package alone, replacing any at `target`."""
        with self._measured() as laid_out:
            replace_package(laid_out.bundle.programs[name], target)

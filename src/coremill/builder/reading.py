"""From a folder or a hub id to a `Network`, through the model's architecture and its variants."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.checkpoint.adapter import Adapter, locate_adapter, merge_adapter
from coremill.builder.checkpoint.quantization import Decode, find_decoding
from coremill.builder.checkpoint.shards import open_tensors, refuse_other_format
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.layers.network import Network, Windowed
from coremill.builder.options import COMPONENT_SOURCES, ConvertOptions
from coremill.errors import CoremillError, OptionError, UnsupportedError
from coremill.formats.tensors.safetensors_file import plain_name
from coremill.registry import all_hooks, owners
from coremill.utils.files import PathLike
from coremill.utils.hub import Location, locate

_ALIKE = 0.7  # the least likeness of two architectures' names
_LEGAL_FILES = ("README.md", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", *_LEGAL_FILES)


@dataclass(frozen=True)
class Route:
    """One model of a release: its checkpoint, and any adapter to merge."""

    model: PathLike
    adapter: PathLike | None = None


@dataclass(frozen=True)
class Release:
    """Several models, and a router that chooses among them."""

    architecture: str
    router: Windowed
    routes: Mapping[str, Route]


@dataclass(frozen=True)
class Variant:
    """A pipeline's additions to other architectures. `extend` changes nothing if a checkpoint lacks their files."""

    model_types: tuple[str, ...] | None  # None for any
    extend: Callable[[Network, Checkpoint], Network] = lambda network, checkpoint: network
    files: tuple[str, ...] = ()  # small ones, to fetch with the config
    side_config: Callable[[Location], Config | None] = lambda location: None  # it may state the quantisation
    adapter: Callable[[Location], Path | None] = lambda location: (
        None
    )  # fetches one that is part of the model
    prepare: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint  # what the architecture reads
    # The published codec and vocoder, if the folder holds a model of this variant that speaks.
    sound: Callable[[Location], Mapping[str, str]] = lambda location: {}
    sound_files: tuple[str, ...] = ()  # to fetch from those, beside the usual ones
    release: Callable[[Location], Release | None] = lambda location: None  # for a folder of several models


def _side_configs(location: Location) -> list[Config]:
    return list(filter(None, (variant.side_config(location) for variant in all_hooks("variant"))))


def _matching_variants(config: Config) -> list[Variant]:
    model_type = config.text("model_type")
    return [
        each for each in all_hooks("variant") if each.model_types is None or model_type in each.model_types
    ]


def _decoding(location: Location, config: Config) -> Decode:
    return find_decoding(config, config.text_section(), *_side_configs(location))


def _nearest(model_type: str, config: Config, known: Collection[str]) -> list[str]:
    """Return up to three known architectures: that of the model's own decoder, and then those of a like name."""
    names = [str(config.text_section().values.get("model_type")), model_type.lower()]

    def likeness(other: str) -> float:
        is_family = any(other.rstrip("0123456789") in name or name in other for name in names)
        is_part = any(other in name for name in names)
        return is_family + is_part + max(difflib.SequenceMatcher(None, name, other).ratio() for name in names)

    return [other for other in sorted(known, key=likeness, reverse=True)[:3] if likeness(other) >= _ALIKE]


def _architecture(config: Config) -> Callable[[Checkpoint], Network]:
    """Return the function that reads this `model_type`."""
    model_type, known = config.text("model_type"), owners("architectures")
    if pipeline := known.get(key := model_type.replace("-", "_")):
        read: Callable[[Checkpoint], Network] = pipeline.load(pipeline.architectures[key])
        return read
    own_code = " It brings its own code, which coremill never runs." if config.has("auto_map") else ""
    nearest = ", ".join(_nearest(model_type, config, known))
    advice = f" The nearest that it does: {nearest}." if nearest else ""
    raise UnsupportedError(
        f"{config.describe('model_type')} is {model_type!r}, which coremill does not convert.{advice}{own_code} "
        f"Supported: {', '.join(known)}."
    )


def locate_model(model: PathLike, revision: str | None) -> Location:
    """Find or download a model's small files, so that it can be refused before its weights are downloaded."""
    wanted = [*_SMALL_FILES, *(name for variant in all_hooks("variant") for name in variant.files)]
    deeper = [nested for name in _SMALL_FILES for nested in (f"*/{name}", f"{name}/*")]
    return locate(model, revision, wanted, skipped=deeper)


def find_release(location: Location) -> Release | None:
    """Return the release of several models that a folder holds, or None."""
    return next(filter(None, (variant.release(location) for variant in all_hooks("variant"))), None)


def locate_checkpoint(model: PathLike, revision: str | None) -> tuple[Location, Config]:
    """Find a model, and read its config."""
    location = locate_model(model, revision)
    return location, read_config(location)


def read_config(location: Location) -> Config:
    """Read `config.json`, and refuse a folder that is no checkpoint or has an unreadable quantisation."""
    _side_configs(location)  # a variant knows best why its folder has no config
    if not (location.folder / "config.json").exists():
        if (location.folder / "adapter_config.json").exists():
            raise CoremillError(
                f"{location.name} is a PEFT adapter, not a model. "
                f'Convert its base model with `adapter="{location.name}"`.'
            )
        refuse_other_format(location)
        raise CoremillError(
            f"{location.name} has no config.json, so it is not a checkpoint that coremill reads."
        )
    config = Config.read(location.folder / "config.json")
    _decoding(location, config)
    return config


def locate_components(location: Location, config: Config, options: ConvertOptions) -> dict[str, Location]:
    """Find the other checkpoints that `options` name, without downloading their safetensors files."""
    named = {name: source for name in COMPONENT_SOURCES if (source := getattr(options, name)) is not None}
    if not (named or options.sound or options.voices):
        return {}
    variants = _matching_variants(config)
    published = {name: source for variant in variants for name, source in variant.sound(location).items()}
    if not published:
        option = next(iter(named), "sound" if options.sound else "voices")
        raise OptionError(f"`{option}` is for a model that speaks, and {location.name} is not one.", option)
    if not (named or options.sound):
        return {}
    if not options.sound and (missing := [name for name in published if name not in named]):
        raise OptionError(
            f"`{next(iter(named))}` needs `{missing[0]}` too. Give it, or add `sound=True` for the published one.",
            missing[0],
        )
    own_files = (name for variant in variants for name in variant.sound_files)
    wanted = [*_LEGAL_FILES, "config.json", "*.index.json", *own_files]
    return {name: locate(source, None, wanted, ["*/*"]) for name, source in (published | named).items()}


def open_checkpoint(
    location: Location,
    config: Config,
    adapter: Adapter | None = None,
    sources: Mapping[str, Location] | None = None,
) -> Checkpoint:
    """Fetch and open a checkpoint's weights, dequantised and with any adapter merged. None is read yet."""
    own_name = getattr(inspect.getmodule(_architecture(config)), "own_name", str)

    def naming(stored: str) -> str:
        return str(own_name(plain_name(stored)))

    tensors = by_plain_name(_decoding(location, config)(open_tensors(location)), location.name, naming)
    weights = Weights(tensors, location.name)
    own = [folder for variant in _matching_variants(config) if (folder := variant.adapter(location))]
    if adapter and adapter.location.folder in own:
        raise OptionError(f"{location.name} already gets that adapter. Leave out `adapter`.", "adapter")
    for each in filter(None, (*map(locate_adapter, own), adapter)):
        weights = merge_adapter(weights, config, each, naming)
    return Checkpoint(location, config, weights, sources or {})


def read_network(checkpoint: Checkpoint) -> Network:
    """Read a checkpoint into a network. Every tensor must be used, or be ignored by name."""
    variants = _matching_variants(checkpoint.config)
    prepared = checkpoint
    for variant in variants:
        prepared = variant.prepare(prepared)
    network = _architecture(checkpoint.config)(prepared)
    for variant in variants:
        network = variant.extend(network, checkpoint)
    checkpoint.weights.check_no_unused()
    return network

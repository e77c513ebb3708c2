"""From a folder or a hub id to a `Network`, through the model's architecture and its variants."""

from collections.abc import Mapping
from types import ModuleType

from coremill.builder import architectures
from coremill.builder.architectures import variants
from coremill.builder.architectures.parts.rotary import warn_of_two_bases
from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.checkpoint.adapter import Adapter, merge_adapter
from coremill.builder.checkpoint.quantization import Decode, find_decoding
from coremill.builder.checkpoint.shards import open_tensors, refuse_other_format
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.layers.network import Network
from coremill.builder.options import COMPONENT_SOURCES, ConvertOptions
from coremill.errors import CoremillError, OptionError, UnsupportedError
from coremill.formats.tensors.names import plain_name
from coremill.utils.discovery import all_modules, find_module, module_names
from coremill.utils.files import PathLike
from coremill.utils.hub import Location, locate

_VARIANTS: list[variants.Variant] = [module.VARIANT for module in all_modules(variants.__name__)]
_LEGAL_FILES = ("README.md", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", *_LEGAL_FILES)


def _side_configs(location: Location) -> list[Config]:
    return list(filter(None, (variant.side_config(location) for variant in _VARIANTS)))


def _fitting(config: Config) -> list[variants.Variant]:
    model_type = config.text("model_type")
    return [each for each in _VARIANTS if each.model_types is None or model_type in each.model_types]


def _decoding(location: Location, config: Config) -> Decode:
    return find_decoding(config, config.text_section(), *_side_configs(location))


def _architecture(config: Config) -> ModuleType:
    model_type = config.text("model_type")
    if module := find_module(architectures.__name__, model_type.replace("-", "_")):
        return module
    own_code = " It brings its own code, which coremill never runs." if config.has("auto_map") else ""
    raise UnsupportedError(
        f"{config.describe('model_type')} is {model_type!r}, which coremill does not convert.{own_code} "
        f"Supported: {', '.join(module_names(architectures.__name__))}."
    )


def locate_model(model: PathLike, revision: str | None) -> Location:
    """Everything but the weights, so that a model can be refused before they are downloaded."""
    wanted = [*_SMALL_FILES, *(name for variant in _VARIANTS for name in variant.files)]
    deeper = [nested for name in _SMALL_FILES for nested in (f"*/{name}", f"{name}/*")]
    return locate(model, revision, wanted, skipped=deeper)


def find_release(location: Location) -> variants.Release | None:
    return next(filter(None, (variant.release(location) for variant in _VARIANTS)), None)


def locate_checkpoint(model: PathLike, revision: str | None) -> tuple[Location, Config]:
    return (location := locate_model(model, revision)), read_config(location)


def read_config(location: Location) -> Config:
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
    """The other checkpoints that `options` name, without their safetensors files."""
    named = {name: source for name in COMPONENT_SOURCES if (source := getattr(options, name)) is not None}
    if not (named or options.sound):
        return {}
    published = {
        name: source for variant in _fitting(config) for name, source in variant.sound(location).items()
    }
    if not published:
        option = next(iter(named), "sound")
        raise OptionError(f"`{option}` is for a model that speaks, and {location.name} is not one.", option)
    if not options.sound and (missing := [name for name in published if name not in named]):
        raise OptionError(
            f"`{next(iter(named))}` needs `{missing[0]}` too. Give it, or add `sound=True` for the published one.",
            missing[0],
        )
    own_files = (name for variant in _fitting(config) for name in variant.sound_files)
    wanted = [*_LEGAL_FILES, "config.json", "*.index.json", *own_files]
    return {name: locate(source, None, wanted, ["*/*"]) for name, source in (published | named).items()}


def open_checkpoint(
    location: Location,
    config: Config,
    adapter: Adapter | None = None,
    sources: Mapping[str, Location] | None = None,
) -> Checkpoint:
    own_name = getattr(_architecture(config), "own_name", str)

    def naming(stored: str) -> str:
        return str(own_name(plain_name(stored)))

    tensors = by_plain_name(_decoding(location, config)(open_tensors(location)), location.name, naming)
    weights = Weights(tensors, location.name)
    merged = merge_adapter(weights, config, adapter, naming) if adapter else weights
    return Checkpoint(location, config, merged, sources or {})


def read_network(checkpoint: Checkpoint) -> Network:
    """Every tensor must be used, or be ignored by name."""
    warn_of_two_bases(checkpoint.config.text_section())
    fitting, prepared = _fitting(checkpoint.config), checkpoint
    for variant in fitting:
        prepared = variant.prepare(prepared)
    network: Network = _architecture(checkpoint.config).read(prepared)
    for variant in fitting:
        network = variant.extend(network, checkpoint)
    checkpoint.weights.check_no_unused()
    return network

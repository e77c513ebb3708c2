"""Models that keep their base's `model_type`, and add files beside it. Each file here holds a `VARIANT`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from coremill.builder.checkpoint import Checkpoint, Config
from coremill.builder.layers.network import Network, Windowed
from coremill.utils.files import PathLike
from coremill.utils.hub import Location


@dataclass(frozen=True)
class Route:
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
    """`extend` gives the network unchanged for a checkpoint that lacks the variant's files."""

    model_types: tuple[str, ...] | None  # None for any
    extend: Callable[[Network, Checkpoint], Network] = lambda network, checkpoint: network
    files: tuple[str, ...] = ()  # small ones, to fetch with the config
    side_config: Callable[[Location], Config | None] = lambda location: None  # it may state the quantisation
    prepare: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint  # what the architecture reads
    # The published codec and vocoder, if the folder holds a model of this variant that speaks.
    sound: Callable[[Location], Mapping[str, str]] = lambda location: {}
    sound_files: tuple[str, ...] = ()  # to fetch from those, beside the usual ones
    release: Callable[[Location], Release | None] = lambda location: None  # for a folder of several models

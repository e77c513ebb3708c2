"""A bundle that a layout is putting together. No weight is read until it is saved."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coremill.builder.graph import Graph, WeightStore
from coremill.builder.graph.forms import Forms
from coremill.builder.layers.context import Table
from coremill.builder.layers.decoder import Decoder
from coremill.builder.layers.network import Network, VocabularyHead
from coremill.builder.layers.rotary import Rotary
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest import Call, PackageEntry, Plan, Settings, Source
from coremill.formats.manifest.recipes import Recipe
from coremill.formats.mil import Constant, Opset, Program
from coremill.formats.mil.program import About
from coremill.formats.mil.weights import CompressedWeight
from coremill.formats.tensors import LazyTensor
from coremill.registry import owners
from coremill.version import VERSION

TOKEN_TABLES = "embeddings.safetensors"
POSITION_TABLES = "positions.safetensors"


def checked_prefix(prefix: str) -> str:
    """Return the option `prefix`, after checking that it can start a file name."""
    if not re.fullmatch(r"\w[\w-]{0,99}", prefix):
        raise CoremillError(f"`prefix` is {prefix!r}. It starts file names, so use letters, digits, - and _.")
    return prefix


def _about(source: Source, made_from: Sequence[str]) -> About:
    """Return the description that Xcode shows. It names no local path, which would ship in an app."""
    model = f"a {source.architecture} model"
    if source.revision:
        model = f"{source.model} at {source.revision[:12]}"
    licenses = [source.components[name].license for name in made_from] or [source.license]
    license = ", ".join(dict.fromkeys(filter(None, licenses)))
    return About(f"Part of {model}, converted with coremill.", license, VERSION)


@dataclass
class BundleBuilder:
    """The packages, plans, tables and files that a layout has added to a bundle so far."""

    network: Network
    source: Source
    context: int
    store: WeightStore
    folder: Path | None = None  # the source's, with its tokenizer
    forms: Forms = field(default_factory=Forms)
    prefix: str = ""  # of each package's name
    programs: dict[str, Program] = field(default_factory=dict)  # by path
    packages: list[PackageEntry] = field(default_factory=list)
    plans: dict[str, Plan] = field(default_factory=dict)
    tables: dict[str, dict[str, Table]] = field(default_factory=dict)  # by file, then by name
    # Tables that lie in the packages: for each run of rows, its package and its weight there.
    shared_tables: dict[Table, list[tuple[str, Constant | CompressedWeight]]] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    recipe: Recipe | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # anything else that the contract asks for
    remarks: list[str] = field(default_factory=list)  # for the summary
    _rotaries: dict[Rotary, tuple[str, str]] = field(default_factory=dict)

    @property
    def decoder(self) -> Decoder:
        """The network's decoder, which it must have."""
        if self.network.decoder is None:
            raise UnsupportedError(f'{self.source.model} has no decoder. Use `layout="native"`.')
        return self.network.decoder

    @property
    def head(self) -> VocabularyHead:
        """The network's vocabulary head, which it must have."""
        if (head := self.network.find(VocabularyHead)) is None:
            raise UnsupportedError(f"{self.source.model} generates no tokens. Leave out `layout`.")
        return head

    def function(self, name: str, tokens: int, opset: Opset = Opset.IOS18) -> Ports:
        """Start a function that takes `tokens` tokens in a call."""
        return Ports(Graph(name, self.store, opset, self.forms), tokens)

    def add_package(
        self,
        path: str,
        *functions: Ports,
        metadata: dict[str, str] | None = None,
        made_from: Sequence[str] = (),
    ) -> list[Call]:
        """Finish `functions` as one package, and return a call for each.

        The first function is the default. `made_from` names the package's sources, if they are not the model.
        """
        path = self.prefix + path
        finished = [ports.finish() for ports in functions]
        self.programs[path] = Program.of(*(function for function, _ in finished), metadata=metadata)
        self.programs[path].about = _about(self.source, made_from)
        self.packages.append(PackageEntry(path, tuple(entry for _, entry in finished)))
        return [Call(path, entry.name) for _, entry in finished]

    def add_table(self, table: Table, file: str = TOKEN_TABLES) -> None:
        """Add a table for the host to read from `file`."""
        self.tables.setdefault(file, {})[table.name] = table

    def rotary_tables(self, rotary: Rotary) -> tuple[str, str]:
        """Return the names of a RoPE's cosine and sine tables, which are added on first use."""
        if rotary not in self._rotaries:
            suffix = f"_{len(self._rotaries)}" if self._rotaries else ""
            self._rotaries[rotary] = (f"cos{suffix}", f"sin{suffix}")
            for name, values in zip(self._rotaries[rotary], rotary.tables(self.context), strict=True):
                self.add_table(Table(name, LazyTensor.of(name, values)), POSITION_TABLES)
        return self._rotaries[rotary]


@dataclass(frozen=True)
class Layout:
    """A tensor contract, and the function that builds a bundle to it.

    Attributes:
        lay_out: Fills a bundle.
        takes: The options that it reads, of those that not every layout has.
        defaults: The options that its contract sets, which win over a family's preferences.
        choose_defaults: Returns more defaults, for the options so far, a network and the most tokens that it takes.
        forces: The lint rules that its contract can force a bundle to break.
        is_foreign: Whether the contract is another tool's.
    """

    lay_out: Callable[[BundleBuilder, ConvertOptions], None]
    takes: tuple[str, ...] = ()
    defaults: ConvertOptions = field(default_factory=ConvertOptions)
    choose_defaults: Callable[[ConvertOptions, Network, int], ConvertOptions] = lambda *_: ConvertOptions()
    forces: tuple[str, ...] = ()
    is_foreign: bool = True


def find_layout(name: str) -> Layout:
    """Return the layout of that name, from the pipeline that owns it."""
    known = owners("layouts")
    if name not in known:
        raise UnsupportedError(f"There is no layout {name!r}. Choose from: {', '.join(known)}.")
    layout: Layout = known[name].load(known[name].layouts[name])
    return layout

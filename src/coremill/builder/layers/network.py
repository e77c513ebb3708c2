"""Everything that an architecture reads from a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import Table
from coremill.builder.layers.decoder import Decoder
from coremill.builder.layers.linear import Linear
from coremill.builder.options import ConvertOptions
from coremill.formats.manifest.recipes import Recipe, WindowedRecipe
from coremill.formats.mil import DataType
from coremill.formats.tensors import Shape

DeclareInput = Callable[[str, Shape], Tensor]  # for a float input that the task supplies
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class VocabularyHead:
    """The language-model head, which gives a logit for every token of the vocabulary."""

    project: Linear
    cap: float | None = None  # soft-caps the logits within (-cap, cap)
    # Whether its weight is the embeddings. Finding out may take reading both.
    is_tied: Callable[[], bool] = lambda: False

    @property
    def rows(self) -> int:
        """The size of the vocabulary."""
        return self.project.weight.shape[0]

    def __call__(self, x: Tensor, first: int, last: int) -> Tensor:
        """Return the logits of token ids `first` up to `last`."""
        logits = self.project.rows(first, last)(x)
        return (logits * (1 / self.cap)).apply("tanh") * self.cap if self.cap else logits


class Component(Protocol):
    """A part that runs apart from the decoder, in a package of its own: a vision tower, say."""

    @property
    def name(self) -> str:
        """The name of its package and its plan."""

    @property
    def tables(self) -> tuple[Table, ...]:
        """The tables that the host reads for it."""

    @property
    def recipe(self) -> Recipe | None:
        """The constants with which a host prepares its inputs."""

    def __call__(self, given: DeclareInput) -> Mapping[str, Tensor]:
        """Build it, and return its outputs by name, each (1, width, 1, count). `vectors` go into a prompt."""


@dataclass(frozen=True)
class Windowed:
    """A component with a function for each of its recipe's windows. Its outputs have their ports' shapes.

    With a `dtype`, it keeps that whatever the bundle's precision, and is never compressed.
    """

    name: str
    recipe: WindowedRecipe
    build: Callable[[DeclareInput, int], Mapping[str, Tensor]]
    sources: tuple[str, ...]  # the options that name the checkpoints of its weights
    dtype: DataType | None = None
    tables: tuple[Table, ...] = ()

    def __call__(self, given: DeclareInput) -> Mapping[str, Tensor]:
        """Build it at the smallest window."""
        return self.build(given, min(self.recipe.windows))


@dataclass(frozen=True)
class Network:
    """A model's decoder, heads and components. The first head is its own, though a layout may take another."""

    decoder: Decoder | None
    heads: tuple[object, ...] = ()
    components: tuple[Component, ...] = ()
    preferences: ConvertOptions = field(default_factory=ConvertOptions)  # defaults that suit this family
    companions: tuple[str, ...] = ()  # the checkpoint's own text files that the bundle carries
    files: Mapping[str, bytes] = field(default_factory=dict)  # other files for the bundle, by name
    ladder: tuple[int, ...] = ()  # the default lengths of its context, if the usual ones are too short

    def find(self, kind: type[Kind]) -> Kind | None:
        """Return the first head or component of that class, or None."""
        return next((part for part in (*self.heads, *self.components) if isinstance(part, kind)), None)

"""The projection that turns a voice into the first vector of a prompt."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import Table
from coremill.builder.layers.linear import Linear, to_channels
from coremill.builder.layers.network import DeclareInput
from coremill.formats.manifest.recipes import SPEAKER, SpeakerRecipe


@dataclass(frozen=True)
class SpeakerEncoder:
    project: Linear
    recipe: SpeakerRecipe
    name: str = SPEAKER
    tables: tuple[Table, ...] = ()

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        return {"vectors": self.project(to_channels(given(SPEAKER, (1, self.recipe.width))))}

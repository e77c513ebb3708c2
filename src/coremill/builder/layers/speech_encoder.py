"""An encoder of one window of log-mel frames, whose output a decoder attends over."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import Table
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderBlock, with_positions
from coremill.builder.layers.mlp import gelu
from coremill.builder.layers.network import DeclareInput
from coremill.formats.manifest.recipes import AUDIO, ENCODED, AttendedRecipe
from coremill.formats.tensors import LazyTensor


@dataclass(frozen=True)
class SpeechEncoder:
    convolutions: tuple[Conv1d, ...]
    positions: LazyTensor
    blocks: tuple[EncoderBlock, ...]
    norm: Layer
    recipe: AttendedRecipe
    name: str = AUDIO
    tables: tuple[Table, ...] = ()

    def embed(self, given: DeclareInput) -> Tensor:
        x = given("features", (1, self.recipe.mel_bands, 1, self.recipe.window_frames))
        for convolution in self.convolutions:
            x = gelu(convolution(x))
        return with_positions(x, self.positions)

    def run(self, x: Tensor, layers: range) -> Tensor:
        for layer in layers:
            with x.graph.scope(f"block_{layer}"):
                x = self.blocks[layer](x, None, None)
        return x

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        return {ENCODED: self.norm(self.run(self.embed(given), range(len(self.blocks))))}

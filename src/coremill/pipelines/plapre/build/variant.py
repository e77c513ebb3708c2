"""What Plapre adds to a Llama checkpoint: a projection for speaker vectors, perhaps some voices, and its codec."""

from dataclasses import dataclass, replace

import msgspec

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import Table
from coremill.builder.layers.linear import Linear, to_channels
from coremill.builder.layers.network import DeclareInput, Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_linear
from coremill.builder.reading import Variant
from coremill.errors import CoremillError
from coremill.formats.manifest.recipes import SPEAKER
from coremill.formats.mil.weights import Part
from coremill.formats.tensors.torch_file import open_torch_file
from coremill.pipelines.plapre.build.kanade import read_sound
from coremill.pipelines.plapre.recipe import (
    CODEC_CONFIG,
    PROJECTION_FILE,
    PROMPT,
    PUBLISHED_SOUND,
    VOCODER_FILE,
    VOICES_FILE,
    PlapreRecipe,
    read_voices,
)
from coremill.utils.hub import Location


@dataclass(frozen=True)
class SpeakerEncoder:
    """The projection from a speaker vector to the input embedding that starts the prompt."""

    project: Linear
    recipe: PlapreRecipe
    name: str = SPEAKER
    tables: tuple[Table, ...] = ()

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        return {"vectors": self.project(to_channels(given(SPEAKER, (1, self.recipe.width))))}


def _with_speaker(network: Network, checkpoint: Checkpoint) -> Network:
    path = checkpoint.folder / PROJECTION_FILE
    if not path.exists():
        return network
    tensors = open_torch_file(path)
    if tensors.keys() != {"weight", "bias"}:
        raise CoremillError(
            f"{path} must hold a linear layer's weight and bias, not {', '.join(tensors) or 'nothing'}. "
            "Download it again."
        )
    named = {key: replace(tensor, name=f"speaker_proj.{key}") for key, tensor in tensors.items()}
    width = named["weight"].shape[-1]
    project = read_linear(Weights(named, str(path)), checkpoint.config.size("hidden_size"), width, bias=True)
    if (checkpoint.folder / VOICES_FILE).exists():
        read_voices(checkpoint.folder / VOICES_FILE, width)  # so that a damaged file stops the conversion
    speaker = SpeakerEncoder(replace(project, part=Part.EXACT), PlapreRecipe(width, PROMPT))
    sound = read_sound(checkpoint.sources, speaker.recipe) if checkpoint.sources else ()
    recipe = msgspec.structs.replace(speaker.recipe, **{each.name: each.recipe for each in sound})
    speaker = replace(speaker, recipe=recipe)
    preferences = ConvertOptions(int8=False).over(
        network.preferences
    )  # what compression does to a voice is unknown
    return replace(network, components=(speaker, *sound), companions=(VOICES_FILE,), preferences=preferences)


def _published_sound(location: Location) -> dict[str, str]:
    return PUBLISHED_SOUND if (location.folder / PROJECTION_FILE).exists() else {}


VARIANT = Variant(
    ("llama",),
    _with_speaker,
    files=(PROJECTION_FILE,),
    sound=_published_sound,
    sound_files=(CODEC_CONFIG, VOCODER_FILE),
)

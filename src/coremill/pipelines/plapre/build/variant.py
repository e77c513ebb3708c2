"""What Plapre adds to a Llama checkpoint: a projection for speaker vectors, perhaps some voices, and its codec."""

import json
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
from coremill.errors import CoremillError, warn
from coremill.formats.manifest.recipes import SPEAKER
from coremill.formats.mil.weights import Part
from coremill.formats.tensors.torch_file import open_torch_file
from coremill.pipelines.plapre.build.kanade import read_sound
from coremill.pipelines.plapre.recipe import (
    CODEC_CONFIG,
    PROJECTION_FILE,
    PROMPT,
    PUBLISHED_SOUND,
    PUBLISHED_VOICES,
    VOCODER_FILE,
    VOICES_FILE,
    PlapreRecipe,
    read_voices,
)
from coremill.utils.files import user_path
from coremill.utils.hub import Location, locate

# Less precision makes the model loop more, and Plapre 3 is reported to overflow fp16.
_PREFERENCES = ConvertOptions(int8=False, fit_range=True)


@dataclass(frozen=True)
class SpeakerEncoder:
    """The projection from a speaker vector to the input embedding that starts the prompt."""

    project: Linear
    recipe: PlapreRecipe
    name: str = SPEAKER
    tables: tuple[Table, ...] = ()

    def __call__(self, given: DeclareInput) -> dict[str, Tensor]:
        return {"vectors": self.project(to_channels(given(SPEAKER, (1, self.recipe.width))))}


def _with_trained_rope(checkpoint: Checkpoint) -> Checkpoint:
    """Let the top-level `rope_theta` win, as in Plapre's own runtime. Plapre 3's nested one is stale."""
    config = checkpoint.config
    if not ((checkpoint.folder / PROJECTION_FILE).exists() and config.has("rope_theta")):
        return checkpoint
    nested = {
        key: {**config.section(key).values, "rope_theta": config.number("rope_theta")}
        for key in ("rope_parameters", "rope_scaling")
        if config.values.get(key)
    }
    return replace(checkpoint, config=config.with_values(**nested))


def _voices_file(checkpoint: Checkpoint, width: int) -> dict[str, bytes]:
    """Return the bundle's file of voices, by its name: those that the options give, or else the checkpoint's."""
    given = checkpoint.options.voices
    if given is None:
        path = checkpoint.folder / VOICES_FILE
    elif user_path(given).is_file() or str(given).endswith(".json"):
        path = user_path(given)
    else:
        path = locate(given, None, [VOICES_FILE]).folder / VOICES_FILE
    if voices := read_voices(path, width) if given is not None or path.exists() else {}:
        return {VOICES_FILE: json.dumps({name: vector.tolist() for name, vector in voices.items()}).encode()}
    if given is not None:
        raise CoremillError(f"{path} lists no voice. Give a JSON object from each name to {width} numbers.")
    warn(
        f"{checkpoint.location.name} has no voice in a {VOICES_FILE}, so `speak()` will need `speaker`. "
        f'Every Plapre takes the same voices: add them with `voices="{PUBLISHED_VOICES}"`, or name a file.'
    )
    return {}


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
    files = _voices_file(checkpoint, width)
    speaker = SpeakerEncoder(replace(project, part=Part.EXACT), PlapreRecipe(width, PROMPT))
    sound = read_sound(checkpoint.sources, speaker.recipe) if checkpoint.sources else ()
    recipe = msgspec.structs.replace(speaker.recipe, **{each.name: each.recipe for each in sound})
    speaker = replace(speaker, recipe=recipe)
    preferences = _PREFERENCES.over(network.preferences)
    return replace(network, components=(speaker, *sound), files=files, preferences=preferences)


def _published_sound(location: Location) -> dict[str, str]:
    return PUBLISHED_SOUND if (location.folder / PROJECTION_FILE).exists() else {}


VARIANT = Variant(
    ("llama",),
    _with_speaker,
    files=(PROJECTION_FILE,),
    prepare=_with_trained_rope,
    sound=_published_sound,
    sound_files=(CODEC_CONFIG, VOCODER_FILE),
)

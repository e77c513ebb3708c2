"""The text model in a multimodal Gemma 4 checkpoint, which is also how D1A is exported."""

from coremill.builder.checkpoint import Checkpoint
from coremill.builder.layers.network import Network
from coremill.pipelines.text.build import gemma4_text


def read(checkpoint: Checkpoint) -> Network:
    checkpoint.weights.ignore("vision_tower.*", "audio_tower.*", "embed_vision.*", "embed_audio.*")
    return gemma4_text.read(checkpoint)

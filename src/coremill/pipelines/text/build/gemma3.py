"""The text model in a multimodal Gemma 3 checkpoint."""

from coremill.builder.checkpoint import Checkpoint
from coremill.builder.layers.network import Network
from coremill.pipelines.text.build.gemma3_text import read_text_model


def read(checkpoint: Checkpoint) -> Network:
    checkpoint.weights.ignore("vision_tower.*", "multi_modal_projector.*")
    config = checkpoint.config.text_section().with_values(final_logit_softcapping=None)  # as in transformers
    return read_text_model(config, checkpoint.weights)

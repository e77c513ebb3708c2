"""RoBERTa: BERT, with positions that count from after the padding token's id."""

from coremill.builder.checkpoint import Checkpoint
from coremill.builder.layers.network import Network
from coremill.pipelines.embed.build import bert

own_name = bert.own_name


def read(checkpoint: Checkpoint) -> Network:
    config = checkpoint.config
    return bert.read_encoder(config, checkpoint.weights, config.integer("pad_token_id", 1) + 1)

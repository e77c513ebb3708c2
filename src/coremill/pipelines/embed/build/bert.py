"""Read BERT, RoBERTa and DistilBERT: learned positions, bidirectional attention, and post-norm blocks."""

import re

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.decoder import Decoder
from coremill.builder.layers.encoder_block import PostNormBlock
from coremill.builder.layers.network import Network
from coremill.builder.readers import BlockNames, read_activation, read_encoder_blocks, read_layer_norm
from coremill.pipelines.embed.build import encoder
from coremill.pipelines.embed.build.encoder import TextEncoderLayer
from coremill.pipelines.embed.build.heads import is_classifier, read_classifier, relu, tanh

_NAMES = BlockNames(
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    mlp=("intermediate.dense", "output.dense"),
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
)
_DISTILLED_NAMES = BlockNames(
    norms=("sa_layer_norm", "output_layer_norm"),
    mlp=("ffn.lin1", "ffn.lin2"),
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    output="attention.out_lin",
)
_EPSILON = 1e-12


def own_name(name: str) -> str:
    """Return a tensor's name without a task model's prefix, and without TensorFlow's names for a norm."""
    name = re.sub(r"^(bert|roberta|distilbert)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def read_layers(config: Config, weights: Weights, names: BlockNames) -> list[TextEncoderLayer]:
    """Read the post-norm layers of a model whose config has BERT's keys."""
    hidden = config.size("hidden_size")
    blocks = read_encoder_blocks(
        weights / "encoder.layer",
        names,
        count=config.layer_count(),
        hidden_size=hidden,
        intermediate_size=config.size("intermediate_size"),
        num_heads=encoder.read_heads(config, hidden),
        activation=read_activation(config, default="gelu"),
        epsilon=config.number("layer_norm_eps", _EPSILON),
        kind=PostNormBlock,
    )
    return list(map(TextEncoderLayer, blocks))


def assemble(
    config: Config, weights: Weights, layers: list[TextEncoderLayer], first_position: int, has_types: bool
) -> Decoder:
    """Put layers on BERT's embeddings, whose positions start at row `first_position` of their table."""
    tables, hidden = weights / "embeddings", config.size("hidden_size")
    count = config.integer("max_position_embeddings", 512, first_position + 1)
    positions = tables.take("position_embeddings.weight", count, hidden).rows(first_position, count)
    if has_types:
        types = tables.take("token_type_embeddings.weight", config.size("type_vocab_size", 2), hidden)
        positions = positions.map(" + type 0", lambda rows: rows + types.floats()[0])
    norm = read_layer_norm(tables / "LayerNorm", hidden, config.number("layer_norm_eps", _EPSILON))
    weights.ignore("pooler.*", "cls.*", "lm_head.*", "embeddings.position_ids", "embeddings.token_type_ids")
    words = encoder.read_table(tables / "word_embeddings", hidden)
    before = encoder.with_learned_positions(positions, norm)
    return encoder.assemble_encoder(words, before, layers, positions=count - first_position)


def _read(checkpoint: Checkpoint, first_position: int, dense: str, output: str) -> Network:
    config, weights = checkpoint.config, checkpoint.weights
    config.choice("position_embedding_type", ["absolute"], "absolute")
    config.refuse("is_decoder", "a causal mask")
    decoder = assemble(config, weights, read_layers(config, weights, _NAMES), first_position, has_types=True)
    if not is_classifier(checkpoint):
        return Network(decoder)
    second = encoder.second_type(weights.peek("embeddings.token_type_embeddings.weight"))
    return Network(decoder, (read_classifier(weights, decoder.hidden_size, dense, tanh, output, second),))


def read(checkpoint: Checkpoint) -> Network:
    """Read a BERT checkpoint."""
    return _read(checkpoint, 0, "pooler.dense", "classifier")


def read_roberta(checkpoint: Checkpoint) -> Network:
    """Read RoBERTa or XLM-RoBERTa, whose positions count from after the padding token's id."""
    first_position = checkpoint.config.integer("pad_token_id", 1) + 1
    return _read(checkpoint, first_position, "classifier.dense", "classifier.out_proj")


def read_distilbert(checkpoint: Checkpoint) -> Network:
    """Read DistilBERT: BERT under other names, with no token types."""
    config, weights = checkpoint.config, checkpoint.weights
    hidden = config.size("dim")
    blocks = read_encoder_blocks(
        weights / "transformer.layer",
        _DISTILLED_NAMES,
        count=config.layer_count("n_layers"),
        hidden_size=hidden,
        intermediate_size=config.size("hidden_dim"),
        num_heads=encoder.read_heads(config, hidden, "n_heads"),
        activation=read_activation(config, "activation", "gelu"),
        epsilon=_EPSILON,
        kind=PostNormBlock,
    )
    weights.ignore("vocab_transform.*", "vocab_layer_norm.*", "vocab_projector.*")
    config = config.with_values(hidden_size=hidden, layer_norm_eps=_EPSILON)
    decoder = assemble(config, weights, list(map(TextEncoderLayer, blocks)), 0, has_types=False)
    if not is_classifier(checkpoint):
        return Network(decoder)
    return Network(decoder, (read_classifier(weights, hidden, "pre_classifier", relu, "classifier"),))

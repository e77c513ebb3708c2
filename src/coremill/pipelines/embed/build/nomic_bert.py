"""Read nomic-bert: BERT's post-norm blocks with RoPE and SwiGLU."""

import re
from dataclasses import replace

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.encoder_block import EncoderAttention, PostNormBlock
from coremill.builder.layers.mlp import GatedMlp
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import LayerNorm
from coremill.builder.layers.rotary import Rotary
from coremill.builder.readers import read_activation, read_layer_norm, read_linear
from coremill.errors import UnsupportedError
from coremill.pipelines.embed.build import encoder
from coremill.pipelines.embed.build.heads import is_classifier, read_classifier, tanh
from coremill.pipelines.text.build.rotary import read_rotary, rope_section

# The releases were made for the model's own code, whose config has GPT-2's keys and more switches.
_OLDER_KEYS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_NOT_BUILT = {
    "prenorm": "norms before each branch",
    "parallel_block": "attention and the MLP side by side",
    "use_rms_norm": "RMSNorm",
    "causal": "a causal mask",
    "rotary_emb_interleaved": "interleaved RoPE",
    "rotary_emb_scale_base": "xPos",
    "moe_every_n_layers": "a mixture of experts",
}


def own_name(name: str) -> str:
    """Return a tensor's name without a task model's prefix."""
    return re.sub(r"^(nomic_)?bert\.", "", name)


def _checked(config: Config) -> Config:
    for key, feature in _NOT_BUILT.items():
        config.refuse(key, feature)
    config.choice("activation_function", ["swiglu"], "swiglu")
    if config.values.get("rotary_emb_fraction", 1) != 1:
        raise UnsupportedError(
            f"{config.describe('rotary_emb_fraction')} is not 1, which coremill does not build."
        )
    older = {new: config.values[old] for old, new in _OLDER_KEYS.items() if config.has(old)}
    return config.with_defaults(**older).with_defaults(rope_theta=1000, max_position_embeddings=2048)


def _rotary(config: Config, head_dim: int) -> Rotary:
    """Read RoPE. Dynamic scaling changes nothing up to the trained length."""
    rope = rope_section(config)
    if not (rope.values.get("rope_type") == "dynamic" or config.has("rotary_scaling_factor")):
        return read_rotary(rope, head_dim)
    trained = config.size("max_trained_positions", config.size("max_position_embeddings"))
    return replace(read_rotary(rope.with_values(rope_type="default"), head_dim), longest_context=trained)


def read(checkpoint: Checkpoint) -> Network:
    """Read a nomic-bert checkpoint."""
    config, weights = _checked(checkpoint.config), checkpoint.weights
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = encoder.read_heads(config, hidden)
    head_dim = config.size("head_dim", hidden // heads)
    width, rotary = heads * head_dim, _rotary(config, head_dim)

    def norm(weights: Weights) -> LayerNorm:
        return read_layer_norm(weights, hidden, config.number("layer_norm_eps", 1e-12))

    def layer(weights: Weights) -> encoder.TextEncoderLayer:
        q, k, v = read_linear(weights / "attn.Wqkv", 3 * width, hidden).split(width, width, width)
        attention = EncoderAttention(q, k, v, read_linear(weights / "attn.out_proj", hidden, width), heads)
        gate, up = (read_linear(weights / "mlp" / name, inner, hidden) for name in ("fc12", "fc11"))
        mlp = GatedMlp(gate, up, read_linear(weights / "mlp.fc2", hidden, inner), read_activation(config))
        block = PostNormBlock(norm(weights / "norm1"), attention, norm(weights / "norm2"), mlp)
        return encoder.TextEncoderLayer(block, rotary)

    types = encoder.read_table(weights / "embeddings.token_type_embeddings", hidden)
    first_norm = norm(weights / "emb_ln")

    def before(x: Tensor) -> Tensor:
        return first_norm(x + x.graph.weight(types.rows(0, 1), 1, hidden, 1, 1))

    layers = [layer(weights / "encoder.layers" / number) for number in range(config.layer_count())]
    decoder = encoder.assemble_encoder(
        encoder.read_table(weights / "embeddings.word_embeddings", hidden), before, layers
    )
    weights.ignore("pooler.*", "cls.*")
    if not is_classifier(checkpoint):
        return Network(decoder)
    head = read_classifier(weights, hidden, "pooler.dense", tanh, "classifier", encoder.second_type(types))
    return Network(decoder, (head,))

"""Read ModernBERT: pre-norm blocks with RoPE and a gated MLP, of which two in three attend only nearby."""

import numpy as np

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.encoder_block import EncoderAttention, EncoderBlock
from coremill.builder.layers.mlp import GatedMlp
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import LayerNorm
from coremill.builder.layers.rotary import Rotary
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_activation, read_layer_norm, read_linear
from coremill.formats.tensors import LazyTensor
from coremill.pipelines.embed.build import encoder
from coremill.pipelines.embed.build.heads import ScoringHead, is_classifier, read_head_layer
from coremill.pipelines.text.build.gemma import FULL, SLIDING
from coremill.pipelines.text.build.rotary import read_rotary

_PREFERENCES = ConvertOptions(fit_range=True)  # N4: a pre-norm residual can outgrow fp16


def _norm(config: Config, weights: Weights) -> LayerNorm:
    hidden, epsilon = config.size("hidden_size"), config.number("norm_eps", 1e-5)
    if config.flag("norm_bias"):
        return read_layer_norm(weights, hidden, epsilon)
    return LayerNorm(
        weights.take("weight", hidden), LazyTensor.of("no bias", np.zeros(hidden, np.float32)), epsilon
    )


def _rotary(config: Config, layer_type: str, head_dim: int) -> Rotary:
    key, usual = ("global_rope_theta", 160000) if layer_type == FULL else ("local_rope_theta", 10000)
    rope = config.section("rope_parameters", {}).section(layer_type, {})
    rope = rope.with_defaults(rope_theta=config.number(key, usual))
    return read_rotary(rope.with_values(**config.section("rope_scaling", {}).values), head_dim)


def _read_layer(config: Config, weights: Weights, layer: int, layer_type: str) -> encoder.TextEncoderLayer:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = encoder.read_heads(config, hidden)
    bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
    q, k, v = read_linear(weights / "attn.Wqkv", 3 * hidden, hidden, bias).split(hidden, hidden, hidden)
    gate, up = read_linear(weights / "mlp.Wi", 2 * inner, hidden, mlp_bias).split(inner, inner)
    down = read_linear(weights / "mlp.Wo", hidden, inner, mlp_bias)
    block = EncoderBlock(
        _norm(config, weights / "attn_norm") if layer else encoder.unchanged,
        EncoderAttention(q, k, v, read_linear(weights / "attn.Wo", hidden, hidden, bias), heads),
        _norm(config, weights / "mlp_norm"),
        GatedMlp(gate, up, down, read_activation(config, "hidden_activation", "gelu")),
    )
    window = config.size("local_attention", 128) // 2 + 1 if layer_type == SLIDING else None
    return encoder.TextEncoderLayer(block, _rotary(config, layer_type, hidden // heads), window)


def _read_classifier(config: Config, weights: Weights) -> ScoringHead:
    hidden = config.size("hidden_size")
    layers = (
        read_head_layer(weights / "head.dense", hidden, config.flag("classifier_bias")),
        read_activation(config, "classifier_activation", "gelu"),
        _norm(config, weights / "head.norm"),
        read_head_layer(weights / "classifier", hidden),
    )
    return ScoringHead(
        "first" if config.choice("classifier_pooling", ("cls", "mean"), "cls") == "cls" else "mean", layers
    )


def read(checkpoint: Checkpoint) -> Network:
    """Read a ModernBERT checkpoint."""
    config, weights = checkpoint.config, checkpoint.weights
    period = config.size("global_attn_every_n_layers", 3)
    types = config.layer_types((FULL, SLIDING), lambda layer: SLIDING if layer % period else FULL)
    decoder = encoder.assemble_encoder(
        encoder.read_table(weights / "embeddings.tok_embeddings", config.size("hidden_size")),
        _norm(config, weights / "embeddings.norm"),
        [_read_layer(config, weights / "layers" / layer, layer, kind) for layer, kind in enumerate(types)],
        _norm(config, weights / "final_norm"),
    )
    weights.ignore("head.*", "decoder.*")  # of the masked language model
    heads = (_read_classifier(config, weights),) if is_classifier(checkpoint) else ()
    return Network(decoder, heads, preferences=_PREFERENCES)

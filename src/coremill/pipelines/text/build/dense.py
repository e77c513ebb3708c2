"""Read dense, Llama-style decoders: pre-norm blocks of GQA and a gated MLP."""

from collections.abc import Callable
from dataclasses import replace

from coremill.builder.checkpoint import Config, Weights
from coremill.builder.layers.attention import Attention, HeadProjection, OwnKV
from coremill.builder.layers.context import KVSpec
from coremill.builder.layers.decoder import Decoder, Mixer, PreNormBlock
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import GatedMlp
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.layers.rotary import Rotary
from coremill.builder.readers import (
    language_model,
    read_activation,
    read_embedding,
    read_linear,
    read_rms_norm,
)
from coremill.errors import CoremillError
from coremill.pipelines.text.build.rotary import read_rotary, rope_section


def head_geometry(config: Config) -> tuple[int, int, int]:
    """Return the number of query heads, the number of KV heads, and the head dimension."""
    num_heads = config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise CoremillError(
            f"{config.describe('num_key_value_heads')} is {num_kv_heads}, which does not divide {num_heads}."
        )
    return num_heads, num_kv_heads, config.size("head_dim", config.size("hidden_size") // num_heads)


def assemble_attention(
    spec: KVSpec, q: Linear, k: Linear, v: Linear, output: Linear, rotary: Rotary | None
) -> Attention:
    """Build an attention layer from its four projections, with RoPE on queries and keys."""
    keys = OwnKV(spec, HeadProjection(k, rotary=rotary), HeadProjection(v))
    return Attention(HeadProjection(q, rotary=rotary), keys, output, scale=spec.head_dim**-0.5)


def read_attention(
    config: Config,
    weights: Weights,
    layer: int,
    bias: bool = False,
    output_bias: bool = False,
    output: str = "o_proj",
    rotary: Rotary | None = None,
) -> Attention:
    """Read a Llama-style attention layer. `output` names its output projection, and `rotary` replaces the config's."""
    hidden = config.size("hidden_size")
    num_heads, num_kv_heads, head_dim = head_geometry(config)
    return assemble_attention(
        KVSpec(layer, num_kv_heads, head_dim),
        read_linear(weights / "q_proj", num_heads * head_dim, hidden, bias),
        read_linear(weights / "k_proj", num_kv_heads * head_dim, hidden, bias),
        read_linear(weights / "v_proj", num_kv_heads * head_dim, hidden, bias),
        read_linear(weights / output, hidden, num_heads * head_dim, output_bias),
        rotary or read_rotary(rope_section(config), head_dim),
    )


def with_head_norms(attention: Attention, q_norm: RmsNorm, k_norm: RmsNorm) -> Attention:
    """Return the attention layer with an RMSNorm on each query and key head (QK-norm)."""
    assert isinstance(attention.kv_source, OwnKV)
    source = replace(attention.kv_source, k=replace(attention.kv_source.k, norm=k_norm))
    return replace(attention, q=replace(attention.q, norm=q_norm), kv_source=source)


def read_gated_mlp(config: Config, weights: Weights, bias: bool = False) -> GatedMlp:
    """Read an MLP with gate, up and down projections."""
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    return GatedMlp(
        read_linear(weights / "gate_proj", inner, hidden, bias),
        read_linear(weights / "up_proj", inner, hidden, bias),
        read_linear(weights / "down_proj", hidden, inner, bias),
        read_activation(config),
    )


def read_fused_mlp(config: Config, gate_up: Weights, down: Weights, inner: int) -> GatedMlp:
    """Read a gated MLP that stores its gate and up projections as one."""
    hidden = config.size("hidden_size")
    gate, up = read_linear(gate_up, 2 * inner, hidden).split(inner, inner)
    return GatedMlp(gate, up, read_linear(down, hidden, inner), read_activation(config))


def read_dense_model(
    config: Config,
    weights: Weights,
    attention: Callable[[Weights, int], Mixer],
    mlp: Callable[[Config, Weights], GatedMlp] = read_gated_mlp,
    mlp_name: str = "mlp",
) -> Network:
    """Read a decoder of pre-norm blocks, with its embeddings and LM head.

    `attention` gets a layer's `self_attn` weights and its number; `mlp` gets those under `mlp_name`.
    """

    def norm(weights: Weights) -> RmsNorm:
        return read_rms_norm(weights, config.size("hidden_size"), config.number("rms_norm_eps", 1e-6))

    def block(weights: Weights, layer: int) -> PreNormBlock:
        return PreNormBlock(
            norm(weights / "input_layernorm"),
            attention(weights / "self_attn", layer),
            norm(weights / "post_attention_layernorm"),
            mlp(config, weights / mlp_name),
        )

    embedding = read_embedding(config, weights)
    blocks = tuple(block(weights / "layers" / layer, layer) for layer in range(config.layer_count()))
    return language_model(config, weights, Decoder(embedding, blocks, norm(weights / "norm")))


def late_layer_windows(config: Config) -> list[int | None]:
    """Return each layer's sliding window, or None. Qwen slides from layer `max_window_layers` on, if at all."""
    config = config.with_defaults(sliding_window=4096)
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    window = config.size("sliding_window") if slides else None
    first = config.integer("max_window_layers", 28)
    kinds = ("full_attention", "sliding_attention")
    types = config.layer_types(kinds, lambda layer: kinds[window is not None and layer >= first])
    return [window if kind == "sliding_attention" else None for kind in types]

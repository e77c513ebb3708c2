"""Read LFM3: LFM2's convolutions, with sliding and full attention, a gate on each head, and sandwich norms."""

from dataclasses import dataclass, replace

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.attention import GatedAttention
from coremill.builder.layers.context import LayerContext
from coremill.builder.layers.decoder import Decoder, Mixer, PreNormBlock
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.readers import language_model, read_embedding, read_linear, read_rms_norm
from coremill.formats.mil.weights import Part
from coremill.pipelines.text.build.dense import read_attention, with_head_norms
from coremill.pipelines.text.build.gemma import FULL, SLIDING, SandwichBlock, read_window
from coremill.pipelines.text.build.lfm2 import read_gated_conv, read_mlp

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "tie_word_embeddings": True,
}
_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


@dataclass(frozen=True)
class _HeadGatedAttention(GatedAttention):
    """Attention with one sigmoid gate for each head."""

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        mixed, gates = self.attention.mix(x, ctx), self.gate(x).apply("sigmoid")
        _, heads, _, tokens = gates.shape
        return self.attention.project((mixed.reshape(1, heads, -1, tokens) * gates).reshape(*mixed.shape))


def own_name(name: str) -> str:
    """Return a tensor's name as transformers has it in memory. Releases call the heads' gate `gate_proj`."""
    return name.replace(".self_attn.gate_proj.", ".self_attn.g_proj.")


def _usual_type(layer: int) -> str:
    return FULL if layer % 4 == 2 else SLIDING if layer % 4 == 0 and layer else "conv"


def read(checkpoint: Checkpoint) -> Network:
    """Read an LFM3 checkpoint."""
    config, weights = checkpoint.config.with_defaults(**_DEFAULTS), checkpoint.weights
    hidden, bias = config.size("hidden_size"), config.flag("attention_bias")
    ropes = config.section("rope_parameters", _ROPE)

    def norm(weights: Weights, width: int = hidden) -> RmsNorm:
        return read_rms_norm(weights, width, config.number("norm_eps", 1e-5))

    def attention(weights: Weights, layer: int, kind: str) -> Mixer:
        own = config.with_defaults(rope_theta=1e6).with_values(rope_parameters=ropes.section(kind).values)
        plain = read_attention(own, weights, layer, bias, output_bias=bias)
        norms = (norm(weights / name, plain.kv.head_dim) for name in ("q_norm", "k_norm"))
        normed = replace(with_head_norms(plain, *norms), window=read_window(config, kind))
        if not config.flag("use_attention_gate", True):
            return normed
        gate = read_linear(weights / "g_proj", config.size("num_attention_heads"), hidden, part=Part.EXACT)
        return _HeadGatedAttention(normed, gate)

    def block(weights: Weights, layer: int, kind: str) -> Mixer:
        if kind == "conv":
            mixer: Mixer = read_gated_conv(config, weights / "conv", layer)
        else:
            mixer = attention(weights / "self_attn", layer, kind)
        before_mixer, before_mlp = norm(weights / "operator_norm"), norm(weights / "ffn_norm")
        mlp = read_mlp(hidden, weights / "feed_forward")
        if not config.flag("use_sandwich_norm", True):
            return PreNormBlock(before_mixer, mixer, before_mlp, mlp)
        after_mixer, after_mlp = norm(weights / "post_operator_norm"), norm(weights / "post_ffn_norm")
        return SandwichBlock(before_mixer, mixer, after_mixer, before_mlp, mlp, after_mlp)

    kinds = config.layer_types(("conv", FULL, SLIDING), _usual_type)
    blocks = tuple(block(weights / "layers" / layer, layer, kind) for layer, kind in enumerate(kinds))
    decoder = Decoder(read_embedding(config, weights), blocks, norm(weights / "embedding_norm"))
    return language_model(config, weights, decoder)

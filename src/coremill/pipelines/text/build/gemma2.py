"""Read Gemma 2: sliding and full layers in turn, with a soft cap on attention scores and on logits."""

from dataclasses import dataclass, replace
from functools import partial

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.graph import Tensor
from coremill.builder.graph.forms import Forms, join_heads
from coremill.builder.layers.attention import Attention
from coremill.builder.layers.context import LayerContext
from coremill.builder.layers.decoder import Mixer
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.errors import UnsupportedError
from coremill.pipelines.text.build import gemma
from coremill.pipelines.text.build.dense import read_attention


@dataclass(frozen=True, kw_only=True)
class _CappedAttention(Attention):
    """Attention whose scores are soft-capped within (-cap, cap)."""

    cap: float

    def mix(self, x: Tensor, ctx: LayerContext) -> Tensor:
        if type(x.graph.forms) is not Forms:
            raise UnsupportedError(
                'This layout\'s attention has no cap on its scores. Use `layout="native"`.'
            )
        q, k, v = self.kv_source.with_queries(x, self.q, ctx)
        _, heads, tokens, head_dim = q.shape
        _, num_kv_heads, length, _ = k.shape
        scores = (q * self.scale).reshape(1, num_kv_heads, -1, head_dim).matmul(k, transpose_y=True)
        capped = (scores * (1 / self.cap)).apply("tanh") * self.cap
        weights = (capped.reshape(1, heads, tokens, length) + ctx.mask(self.window)).apply("softmax", axis=-1)
        return join_heads(weights.reshape(1, num_kv_heads, -1, length).matmul(v).reshape(*q.shape))


def read(checkpoint: Checkpoint) -> Network:
    """Read a Gemma 2 checkpoint."""
    config = checkpoint.config.with_defaults(
        **gemma.DEFAULTS, sliding_window=4096, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    config.refuse("use_bidirectional_attention", "attention in both directions")
    bias = config.flag("attention_bias")
    norm = partial(gemma.read_offset_norm, config, config.size("hidden_size"))

    def block(weights: Weights, layer: int, layer_type: str) -> Mixer:
        attention = replace(
            read_attention(config, weights / "self_attn", layer, bias, output_bias=bias),
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            window=gemma.read_window(config, layer_type),
        )
        if config.has("attn_logit_softcapping"):
            attention = _CappedAttention(**vars(attention), cap=config.number("attn_logit_softcapping"))
        return gemma.read_sandwich_block(config, weights, attention, norm)

    weights, types = checkpoint.weights, gemma.read_layer_types(config, 2)
    blocks = [block(weights / "layers" / layer, layer, kind) for layer, kind in enumerate(types)]
    network = gemma.assemble_model(config, weights, blocks, norm(weights / "norm"))
    return replace(network, preferences=ConvertOptions(fit_range=True))

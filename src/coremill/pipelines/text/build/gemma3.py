"""Read Gemma 3: sliding and full layers with a RoPE base each, and RMSNorms that scale by 1 + weight."""

from dataclasses import replace
from functools import partial

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.decoder import Mixer
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.pipelines.text.build import gemma
from coremill.pipelines.text.build.dense import read_attention, with_head_norms

_PREFERENCES = ConvertOptions(fit_range=True)  # N4: its residual passes 100,000


def _with_rope_of(config: Config, layer_type: str) -> Config:
    """Return the config with one layer type's RoPE. An old config's `rope_theta` is for full layers only."""
    rope = {**config.section("rope_parameters", {}).section(layer_type, {}).values}
    if layer_type == gemma.FULL:
        theta = config.number("rope_theta", 1e6)
        rope.update(config.section("rope_scaling", {}).values)
    else:
        theta = config.number("rope_local_base_freq", 1e4)
    return config.with_values(rope_theta=theta, rope_parameters=rope, rope_scaling=None)


def read_text_model(config: Config, weights: Weights) -> Network:
    """Read Gemma 3's decoder from its text config."""
    config = config.with_defaults(
        **gemma.DEFAULTS, num_hidden_layers=26, sliding_window=4096, query_pre_attn_scalar=256
    )
    bidirectional = config.flag("use_bidirectional_attention")
    if bidirectional:  # the window spans both sides of a token
        config = config.with_values(sliding_window=config.size("sliding_window") // 2 + 1)
    config.refuse("attn_logit_softcapping", "a cap on attention scores")
    bias = config.flag("attention_bias")
    norm = partial(gemma.read_offset_norm, config)
    hidden_norm = partial(norm, config.size("hidden_size"))

    def block(weights: Weights, layer: int, layer_type: str) -> Mixer:
        own = weights / "self_attn"
        plain = read_attention(_with_rope_of(config, layer_type), own, layer, bias, output_bias=bias)
        norms = (norm(plain.kv.head_dim, own / name) for name in ("q_norm", "k_norm"))
        attention = replace(
            with_head_norms(plain, *norms),
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            window=gemma.read_window(config, layer_type),
        )
        return gemma.read_sandwich_block(config, weights, attention, hidden_norm)

    types = gemma.read_layer_types(config, config.size("sliding_window_pattern", 6))
    blocks = [block(weights / "layers" / layer, layer, kind) for layer, kind in enumerate(types)]
    network = gemma.assemble_model(config, weights, blocks, hidden_norm(weights / "norm"))
    assert network.decoder
    return replace(
        network, decoder=replace(network.decoder, bidirectional=bidirectional), preferences=_PREFERENCES
    )


def read(checkpoint: Checkpoint) -> Network:
    """Read a text-only Gemma 3 checkpoint."""
    return read_text_model(checkpoint.config, checkpoint.weights)


def read_multimodal(checkpoint: Checkpoint) -> Network:
    """Read the text model in a multimodal Gemma 3 checkpoint."""
    checkpoint.weights.ignore("vision_tower.*", "multi_modal_projector.*")
    config = checkpoint.config.text_section().with_values(final_logit_softcapping=None)  # as in transformers
    return read_text_model(config, checkpoint.weights)

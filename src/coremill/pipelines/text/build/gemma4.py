"""Read Gemma 4: a head size that depends on the layer, shared KV caches, and per-layer inputs."""

from dataclasses import replace
from functools import partial

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.attention import Attention, HeadProjection, OwnKV, SharedKV
from coremill.builder.layers.context import KVSpec, Table
from coremill.builder.layers.decoder import Mixer
from coremill.builder.layers.network import Network
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_linear, read_rms_norm
from coremill.errors import CoremillError, UnsupportedError
from coremill.pipelines.text.build import gemma
from coremill.pipelines.text.build.dense import head_geometry
from coremill.pipelines.text.build.gemma import Gemma4Block, PerLayerBranch, PerLayerInput
from coremill.pipelines.text.build.rotary import read_rotary, rope_section

_ROPE = {
    gemma.SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    gemma.FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def _norm(config: Config, width: int, weights: Weights) -> RmsNorm:
    return read_rms_norm(weights, width, config.number("rms_norm_eps"))


def with_geometry_of(config: Config, layer: int, layer_type: str) -> Config:
    """Return the config with one layer's head sizes. New configs list them by layer, and old ones by type."""
    if config.has("per_layer_config"):
        listed = config.section("per_layer_config")
        key = next((key for key in listed.values if key.isdecimal() and int(key) == layer), "")
        own = listed.section(key, {})
        for name in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnsupportedError(
                f"{own.describe(name)} is set for one layer, which coremill does not build."
            )
        return config.with_values(**own.values)
    if layer_type == gemma.SLIDING:
        return config
    if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
        config = config.with_values(num_key_value_heads=config.size("num_global_key_value_heads"))
    return config.with_values(head_dim=config.size("global_head_dim", 512))


def read_layer_attention(
    config: Config, weights: Weights, layer: int, layer_type: str, shared: KVSpec | None
) -> Attention:
    """Read one layer's attention, over its own keys and values or over the `shared` ones."""
    hidden = config.size("hidden_size")
    num_heads, num_kv_heads, head_dim = head_geometry(config)
    linear = partial(read_linear, bias=config.flag("attention_bias"))
    rotary = read_rotary(rope_section(config, layer_type), head_dim)
    keys: OwnKV | SharedKV
    if shared:
        weights.ignore("k_proj.*", "v_proj.*", "k_norm.*")  # the first releases store them, unused
        keys = SharedKV(shared)
    else:
        key = value = linear(weights / "k_proj", num_kv_heads * head_dim, hidden)
        if layer_type == gemma.SLIDING or not config.flag("attention_k_eq_v"):
            value = linear(weights / "v_proj", num_kv_heads * head_dim, hidden)
        keys = OwnKV(
            KVSpec(layer, num_kv_heads, head_dim),
            HeadProjection(key, _norm(config, head_dim, weights / "k_norm"), rotary),
            HeadProjection(value, RmsNorm(None, config.number("rms_norm_eps"))),
        )
    query = linear(weights / "q_proj", num_heads * head_dim, hidden)
    return Attention(
        HeadProjection(query, _norm(config, head_dim, weights / "q_norm"), rotary),
        keys,
        linear(weights / "o_proj", hidden, num_heads * head_dim),
        scale=1.0,
        window=gemma.read_window(config, layer_type),
    )


def read_branch(config: Config, weights: Weights, source: PerLayerInput) -> PerLayerBranch:
    """Read the residual branch that adds a layer's per-layer input."""
    hidden, width = config.size("hidden_size"), len(source.share)
    return PerLayerBranch(
        read_linear(weights / "per_layer_input_gate", width, hidden),
        gemma.read_gemma_activation(config),
        source,
        read_linear(weights / "per_layer_projection", hidden, width),
        _norm(config, hidden, weights / "post_per_layer_input_norm"),
    )


def _read_per_layer_branch(config: Config, weights: Weights, layer: int) -> PerLayerBranch | None:
    if not config.values["hidden_size_per_layer_input"]:
        return None
    hidden, width = config.size("hidden_size"), config.size("hidden_size_per_layer_input")
    total, own = config.layer_count() * width, weights / "layers" / layer
    vocabulary = weights.peek("embed_tokens_per_layer.weight").shape[0]
    source = PerLayerInput(
        Table("per_layer", weights.take("embed_tokens_per_layer.weight", vocabulary, total), width**0.5),
        read_linear(weights / "per_layer_model_projection", total, hidden),
        _norm(config, width, weights / "per_layer_projection_norm"),
        range(layer * width, (layer + 1) * width),
    )
    return read_branch(config, own, source)


def read_text_model(config: Config, weights: Weights) -> Network:
    """Read Gemma 4's decoder from its text config."""
    config = config.with_defaults(
        **gemma.DEFAULTS, num_hidden_layers=30, sliding_window=512, hidden_size_per_layer_input=256
    ).with_values(rope_parameters=config.values.get("rope_parameters") or _ROPE)
    config.refuse("enable_moe_block", "a mixture of experts")
    if config.values.get("use_bidirectional_attention") != "vision":  # which leaves text causal
        config.refuse("use_bidirectional_attention", "attention in both directions")
    types = [*gemma.read_layer_types(config, 6)[:-1], gemma.FULL]  # transformers makes the last layer full
    first_shared = len(types) - config.integer("num_kv_shared_layers", 0)
    if set(types[: max(first_shared, 0)]) != set(types):
        raise CoremillError(
            f"{config.describe('num_kv_shared_layers')} leaves some layers with no earlier layer of their "
            "type to share with. Restore the model's own config."
        )
    norm = partial(_norm, config, config.size("hidden_size"))
    latest: dict[str, KVSpec] = {}
    blocks: list[Mixer] = []
    for layer, layer_type in enumerate(types):
        own, settings = weights / "layers" / layer, with_geometry_of(config, layer, layer_type)
        shared = latest[layer_type] if layer >= first_shared else None
        if shared and config.flag("use_double_wide_mlp"):
            settings = settings.with_values(intermediate_size=2 * config.size("intermediate_size"))
        attention = read_layer_attention(settings, own / "self_attn", layer, layer_type, shared)
        latest[layer_type] = attention.kv
        core = gemma.read_sandwich_block(settings, own, attention, norm)
        blocks.append(
            Gemma4Block(core, _read_per_layer_branch(config, weights, layer), own.take("layer_scalar", 1))
        )
    return gemma.assemble_model(config, weights, blocks, norm(weights / "norm"))


def read(checkpoint: Checkpoint) -> Network:
    """Read a text-only Gemma 4 checkpoint."""
    network = read_text_model(checkpoint.config.text_section(), checkpoint.weights)
    # S8, S12: with a state, Gemma 4 has failed on iPhones.
    return replace(network, preferences=ConvertOptions(cache="io"))


def read_multimodal(checkpoint: Checkpoint) -> Network:
    """Read the text model in a multimodal Gemma 4 checkpoint, which is also how D1A is exported."""
    checkpoint.weights.ignore("vision_tower.*", "audio_tower.*", "embed_vision.*", "embed_audio.*")
    return read(checkpoint)

"""Read EmbeddingGemma 2's text model: Gemma 4's blocks, attending in both directions, with no per-layer table."""

from functools import partial

from coremill.builder.checkpoint import Checkpoint
from coremill.builder.layers.decoder import Decoder, Mixer
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_embedding, read_linear, read_rms_norm
from coremill.pipelines.embed.build.heads import EmbeddingHead, read_head_layer
from coremill.pipelines.text.build import gemma, gemma4

_DEFAULTS = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "hidden_size_per_layer_input": 512,
}
_ROPE = {gemma.SLIDING: {"rope_theta": 1e4}, gemma.FULL: {"rope_theta": 1e6}}
_PREFERENCES = ConvertOptions(fit_range=True)  # N4, as for Gemma 3


def read(checkpoint: Checkpoint) -> Network:
    """Read the text model of an EmbeddingGemma 2 checkpoint, with or without its towers."""
    config, weights = checkpoint.config.text_section().with_defaults(**_DEFAULTS), checkpoint.weights
    weights.ignore("vision_tower.*", "audio_tower.*", "embed_vision.*", "embed_audio.*")
    types = [*gemma.read_layer_types(config, config.size("sliding_window_pattern", 6))[:-1], gemma.FULL]
    full = {
        "head_dim": config.size("global_head_dim", 512),
        "num_key_value_heads": config.size("num_global_key_value_heads", 1),
    }
    usual = {str(layer): full for layer, kind in enumerate(types) if kind == gemma.FULL}
    config = config.with_defaults(per_layer_config=usual).with_values(
        rope_parameters=config.values.get("rope_parameters") or _ROPE,
        sliding_window=config.size("sliding_window", 512)
        + 1,  # the config's is the furthest that a token sees
    )
    hidden, width = config.size("hidden_size"), config.size("hidden_size_per_layer_input")
    norm = partial(read_rms_norm, width=hidden, epsilon=config.number("rms_norm_eps"))
    project = read_linear(weights / "ple.per_layer_model_projection", len(types) * width, hidden)
    input_norm = norm(weights / "ple.per_layer_projection_norm", width=width)

    def block(layer: int, layer_type: str) -> Mixer:
        own, settings = weights / "layers" / layer, gemma4.with_geometry_of(config, layer, layer_type)
        attention = gemma4.read_layer_attention(settings, own / "self_attn", layer, layer_type, None)
        source = gemma.PerLayerInput(None, project, input_norm, range(layer * width, (layer + 1) * width))
        return gemma.Gemma4Block(
            gemma.read_sandwich_block(config, own, attention, norm),
            gemma4.read_branch(config, own / "ple_block", source),
            own.take("layer_scalar", 1),
        )

    blocks = tuple(block(layer, kind) for layer, kind in enumerate(types))
    decoder = Decoder(read_embedding(config, weights, hidden**0.5), blocks, norm(weights / "norm"), True)
    # The source projects each token. A projection commutes with pooling, so once is enough.
    head = EmbeddingHead(layers=(read_head_layer(weights / "embedding_projection", hidden, bias=False),))
    return Network(decoder, (head,), preferences=_PREFERENCES)

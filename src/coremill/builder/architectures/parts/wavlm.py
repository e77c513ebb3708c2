"""The first layers of a WavLM of the Base kind, as transformers saves it."""

from coremill.builder.architectures.parts.weight_norm import read_normed
from coremill.builder.checkpoint import Config, Weights
from coremill.builder.checkpoint.shards import open_tensors
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.encoder_block import PostNormBlock
from coremill.builder.layers.mlp import gelu
from coremill.builder.layers.voice_encoder import KERNELS, STRIDES, GatedBlock, RelativeBias, WaveFront, WavLm
from coremill.builder.readers import BlockNames, read_encoder_blocks, read_layer_norm, read_linear
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.mil.weights import Part
from coremill.utils.hub import Location

_NAMES = BlockNames(
    norms=("layer_norm", "final_layer_norm"),
    mlp=("feed_forward.intermediate_dense", "feed_forward.output_dense"),
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.out_proj",
)
_GATE_ROWS = 8


def _read_config(location: Location, layers: int) -> Config:
    if not (path := location.folder / "config.json").exists():
        raise CoremillError(
            f"{location.name} has no config.json. As `speaker_encoder`, give a WavLM as transformers saves it."
        )
    config = Config.read(path)
    config.choice("model_type", ["wavlm"])
    config.choice("feat_extract_norm", ["group"], "group")
    config.refuse("do_stable_layer_norm", "WavLM Large's order of norms")
    config.refuse("conv_bias", "biases in the first convolutions")
    for key in ("hidden_act", "feat_extract_activation"):
        config.choice(key, ["gelu"], "gelu")
    for key, wanted in (("conv_kernel", list(KERNELS)), ("conv_stride", list(STRIDES))):
        if config.numbers(key, wanted) != wanted:
            raise UnsupportedError(f"{config.describe(key)} must be {wanted}, as in WavLM Base.")
    if len(config.numbers("conv_dim")) != len(KERNELS):
        raise CoremillError(f"{config.describe('conv_dim')} must have {len(KERNELS)} sizes.")
    if config.layer_count() < layers:
        raise CoremillError(
            f"The codec reads layer {layers} of {location.name}, which has {config.layer_count()}."
        )
    return config


def _front(weights: Weights, widths: list[int]) -> WaveFront:
    convs = [
        Conv1d(
            weights.take(f"{n}.conv.weight", widths[n], widths[n - 1] if n else 1, kernel),
            part=Part.FINE if n else Part.EXACT,
            stride=stride,
            padding=(0, 0),
        )
        for n, (kernel, stride) in enumerate(zip(KERNELS, STRIDES, strict=True))
    ]
    return WaveFront(convs, read_layer_norm(weights / "0.layer_norm", widths[0], 1e-5))


def read_wavlm(location: Location, layers: int) -> WavLm:
    config = _read_config(location, layers)
    tensors = by_plain_name(open_tensors(location), location.name, lambda name: name.removeprefix("wavlm."))
    weights, widths = Weights(tensors, location.name), [int(width) for width in config.numbers("conv_dim")]
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    epsilon, stack = config.number("layer_norm_eps", 1e-5), weights / "encoder.layers"
    blocks = read_encoder_blocks(
        stack,
        _NAMES,
        count=layers,
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        num_heads=heads,
        activation=gelu,
        epsilon=epsilon,
        kind=PostNormBlock,
        part=Part.FINE,
    )

    def gated(number: int) -> GatedBlock:
        attention = stack / number / "attention"
        gate = read_linear(
            attention / "gru_rel_pos_linear", _GATE_ROWS, hidden_size // heads, bias=True, part=Part.EXACT
        )
        gain = attention.take("gru_rel_pos_const", 1, heads, 1, 1)
        return GatedBlock(blocks[number], gate, gain)

    positions, projection = weights / "encoder.pos_conv_embed.conv", weights / "feature_projection"
    group = hidden_size // config.size("num_conv_pos_embedding_groups", 16)
    kernel = read_normed(positions, hidden_size, group, config.size("num_conv_pos_embeddings", 128), axis=2)
    table = stack.take("0.attention.rel_attn_embed.weight", config.integer("num_buckets", 320, 4), heads)
    model = WavLm(
        _front(weights / "feature_extractor.conv_layers", widths),
        read_layer_norm(projection / "layer_norm", widths[-1], epsilon),
        read_linear(projection / "projection", hidden_size, widths[-1], bias=True, part=Part.FINE),
        Conv1d(kernel, positions.take("bias", hidden_size), Part.FINE),
        read_layer_norm(weights / "encoder.layer_norm", hidden_size, epsilon),
        RelativeBias(table, config.integer("max_bucket_distance", 800, table.shape[0] // 4 + 1)),
        [gated(number) for number in range(layers)],
    )
    stack.ignore(*(f"{number}.*" for number in range(layers, config.layer_count())))
    weights.ignore("masked_spec_embed")
    weights.check_no_unused()
    return model

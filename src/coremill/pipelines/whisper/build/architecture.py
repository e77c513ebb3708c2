"""Read a Whisper checkpoint: an encoder of 30 s of sound, and a decoder that cross-attends to it."""

import msgspec

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.attention import Attention, HeadProjection, OwnKV
from coremill.builder.layers.context import EncoderKV, KVSpec, Table
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.decoder import Decoder
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import Mlp
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import (
    BlockNames,
    language_model,
    read_activation,
    read_conv,
    read_embedding,
    read_encoder_blocks,
    read_layer_norm,
    read_linear,
)
from coremill.errors import CoremillError, warn
from coremill.formats.mil.weights import Part
from coremill.pipelines.whisper.build.layers import CrossAttention, CrossBlock, WhisperEncoder
from coremill.pipelines.whisper.recipe import (
    FALLBACK,
    FEATURES,
    FRAMES_PER_VECTOR,
    LANGUAGES,
    MEDIAN_VECTORS,
    OTHER_NAMES,
    WHISPERKIT_SLOTS,
    Language,
    WhisperRecipe,
    WhisperTokens,
)

_EPSILON = 1e-5
_NAMES = BlockNames(
    ("self_attn_layer_norm", "final_layer_norm"), ("fc1", "fc2"), unbiased=("self_attn.k_proj",)
)
_SETTINGS = "generation_config.json"


def own_name(name: str) -> str:
    """Rename the decoder's tensors to the names that other families use."""
    return name.removeprefix("decoder.").replace("proj_out.", "lm_head.")


def _head_count(config: Config, side: str) -> int:
    heads = config.size(f"{side}_attention_heads")
    if config.size("d_model") % heads:
        raise CoremillError(f"{config.describe('d_model')} must be a multiple of {heads} heads.")
    return heads


def _read_settings(checkpoint: Checkpoint) -> Config:
    """Read generation_config.json, over the ids in config.json."""
    path = checkpoint.folder / _SETTINGS
    if not (path.exists() and (settings := Config.read(path)).has("no_timestamps_token_id")):
        raise CoremillError(
            f"{checkpoint.location.name} has no {_SETTINGS} that names Whisper's special tokens. "
            "Copy that file from the model that it was tuned from, such as openai/whisper-small."
        )
    shared = ["decoder_start_token_id", "eos_token_id", "forced_decoder_ids"]
    shared += ["suppress_tokens", "begin_suppress_tokens"]
    return settings.with_defaults(**{key: checkpoint.config.values.get(key) for key in shared})


def _read_languages(settings: Config) -> dict[str, Language]:
    if not settings.flag("is_multilingual", settings.has("lang_to_id")):
        return {"en": Language(LANGUAGES["en"])}
    ids = settings.section("lang_to_id")
    codes = {token.strip("<|>"): ids.integer(token) for token in ids.values}
    return {code: Language(LANGUAGES.get(code, code), id) for code, id in codes.items()}


def _saved_task(
    settings: Config, languages: dict[str, Language], tokens: WhisperTokens
) -> tuple[str | None, bool]:
    """Return the language that the model was saved with, and whether to translate, as transformers reads them."""
    if tokens.translate is None:  # it knows only English
        return None, False
    if not (settings.has("language") or settings.has("task")):
        pairs = settings.values.get("forced_decoder_ids")
        pairs = pairs if isinstance(pairs, list) else []
        forced = [pair[-1] for pair in pairs if isinstance(pair, list) and pair]
        language = next((code for code, each in languages.items() if each.id in forced), None)
        return language, tokens.translate in forced
    translates = settings.choice("task", ["transcribe", "translate"], "transcribe") == "translate"
    if not settings.has("language"):
        return None, translates
    stated = settings.values["language"]
    name = str(stated[0] if isinstance(stated, list) and stated else stated).strip("<|>").lower()
    codes = {each.name.lower(): code for code, each in languages.items()} | OTHER_NAMES
    code = codes.get(name, name)
    if code not in languages:
        raise CoremillError(
            f"{settings.describe('language')} is {stated!r}, which this model has no token for."
        )
    return code, translates


def _read_recipe(config: Config, settings: Config, vocabulary: int) -> WhisperRecipe:
    no_times, languages = settings.integer("no_timestamps_token_id", least=2), _read_languages(settings)
    tasks = settings.section("task_to_id") if any(each.id for each in languages.values()) else None
    ends = settings.values["eos_token_id"]
    if isinstance(ends, list):
        settings = settings.with_values(eos_token_id=next(iter(ends), None))
    tokens = WhisperTokens(
        start=settings.integer("decoder_start_token_id"),
        end=settings.integer("eos_token_id"),
        previous=settings.integer("prev_sot_token_id", no_times - 2),
        no_speech=no_times - 1,  # tokenizers spell it in two ways
        no_times=no_times,
        first_time=no_times + 1,
        transcribe=tasks.integer("transcribe") if tasks else None,
        translate=tasks.integer("translate") if tasks else None,
    )
    banned, banned_first = (
        tuple(int(id) for id in settings.numbers(key, []) if id >= 0)
        for key in ("suppress_tokens", "begin_suppress_tokens")
    )
    language_ids = [each.id for each in languages.values()]
    highest = max(id or 0 for id in (*msgspec.structs.astuple(tokens), *language_ids, *banned, *banned_first))
    if highest >= vocabulary:
        raise CoremillError(
            f"{settings.file} names token {highest}, but the model has {vocabulary}. Restore the model's own file."
        )
    language, translates = _saved_task(settings, languages, tokens)
    return WhisperRecipe(
        mel_bands=config.size("num_mel_bins"),
        window_frames=config.size("max_source_positions") * FRAMES_PER_VECTOR,
        frames_per_vector=FRAMES_PER_VECTOR,
        features=FEATURES,
        tokens=tokens,
        languages=languages,
        suppressed=banned,
        suppressed_first=banned_first,
        latest_first_time=settings.integer("max_initial_timestamp_index", 50),
        fallback=FALLBACK,
        median_vectors=MEDIAN_VECTORS,
        language=language,
        translates=translates,
    )


def _alignment_heads(settings: Config, layers: int, heads: int) -> list[tuple[int, int]]:
    try:
        pairs = msgspec.convert(settings.values.get("alignment_heads") or [], list[tuple[int, int]])
    except msgspec.ValidationError:
        raise CoremillError(
            f"{settings.describe('alignment_heads')} must be pairs of layer and head."
        ) from None
    if all(0 <= layer < layers and 0 <= head < heads for layer, head in pairs):
        return pairs
    # A distilled model may still list its teacher's.
    warn(
        f"{settings.describe('alignment_heads')} names heads that this model lacks, so it gives no word times."
    )
    return []


def _read_encoder(config: Config, weights: Weights, recipe: WhisperRecipe) -> WhisperEncoder:
    width = config.size("d_model")

    def conv(name: str, channels: int, stride: int) -> Conv1d:
        kernel = read_conv(weights / name, width, channels, 3)
        return Conv1d(kernel, weights.take(f"{name}.bias", width), Part.EXACT, stride)

    convolutions = conv("conv1", recipe.mel_bands, 1), conv("conv2", width, recipe.frames_per_vector)
    blocks = read_encoder_blocks(
        weights / "layers",
        _NAMES,
        count=config.layer_count("encoder_layers"),
        hidden_size=width,
        intermediate_size=config.size("encoder_ffn_dim"),
        num_heads=_head_count(config, "encoder"),
        activation=read_activation(config, "activation_function", "gelu"),
        epsilon=_EPSILON,
    )
    positions = weights.take("embed_positions.weight", recipe.vectors, width)
    return WhisperEncoder(
        convolutions, positions, blocks, read_layer_norm(weights / "layer_norm", width, _EPSILON), recipe
    )


def _read_decoder(config: Config, weights: Weights, settings: Config) -> Decoder:
    width = config.size("d_model")
    inner = config.size("decoder_ffn_dim")
    heads = _head_count(config, "decoder")
    count, head_dim = config.layer_count("decoder_layers"), width // heads
    aligning = _alignment_heads(settings, count, heads)
    rows = weights.take("embed_positions.weight", config.size("max_target_positions"), width)

    def projections(attention: Weights) -> list[Linear]:
        return [read_linear(attention / f"{n}_proj", width, width, n != "k") for n in ("q", "k", "v", "out")]

    def block(layer: int, weights: Weights) -> CrossBlock:
        *own, output = projections(weights / "self_attn")
        q, k, v = map(HeadProjection, own)
        attention = Attention(q, OwnKV(KVSpec(layer, heads, head_dim), k, v), output, head_dim**-0.5)
        queries, keys, values, output = projections(weights / "encoder_attn")
        source = EncoderKV(layer, keys, values, head_dim, config.size("max_source_positions"))
        cross = CrossAttention(queries, source, output, tuple(head for at, head in aligning if at == layer))
        first, second, third = (
            read_layer_norm(weights / f"{name}_layer_norm", width, _EPSILON)
            for name in ("self_attn", "encoder_attn", "final")
        )
        mlp = Mlp(
            read_linear(weights / "fc1", inner, width, True),
            read_linear(weights / "fc2", width, inner, True),
            read_activation(config, "activation_function", "gelu"),
        )
        positions = None if layer else Table("positions", rows)
        return CrossBlock(((first, attention), (second, cross)), third, mlp, positions)

    return Decoder(
        read_embedding(config.with_values(hidden_size=width), weights),
        tuple(block(layer, weights / "layers" / layer) for layer in range(count)),
        read_layer_norm(weights / "layer_norm", width, _EPSILON),
    )


def read(checkpoint: Checkpoint) -> Network:
    """Read Whisper's encoder, decoder and recipe."""
    config = checkpoint.config.with_defaults(
        tie_word_embeddings=True, num_mel_bins=80, max_source_positions=1500, max_target_positions=448
    )
    weights, settings = checkpoint.weights, _read_settings(checkpoint)
    decoder = _read_decoder(config, weights, settings)
    recipe = _read_recipe(config, settings, decoder.embedding.rows.shape[0])
    context = config.size("max_target_positions")
    if checkpoint.options.layout == "whisperkit":
        context = min(context, WHISPERKIT_SLOTS)
    return Network(
        decoder,
        language_model(config, weights, decoder).heads,
        (_read_encoder(config, weights / "encoder", recipe),),
        ConvertOptions(context=context),
    )

"""Read what sentence-transformers adds to any model: `modules.json`, its prompts and its length limit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.checkpoint.shards import open_tensors
from coremill.builder.graph import Tensor
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.linear import Linear, to_rows
from coremill.builder.layers.mlp import gelu
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_linear
from coremill.builder.reading import Variant
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.mil.weights import Part
from coremill.pipelines.embed.recipe import Pooling
from coremill.utils.files import inside, read_json
from coremill.utils.hub import Location

_LIST = "modules.json"
_KINDS = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_OLD_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean"}  # after "pooling_mode_"
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": lambda x: x.apply("tanh"),
    "ReLU": lambda x: x.apply("relu"),
    "GELU": gelu,
}
_LOADING_KEYS = ("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs")
_LONGEST_DEFAULT = 2048  # a pass holds a score for each pair of tokens


@dataclass(frozen=True)
class Projection:
    """A Dense module: a linear layer and its activation."""

    linear: Linear
    activation: Layer


@dataclass(frozen=True)
class PoolingHead:
    """Pools a text's token vectors into one, and projects it. The fields after `projections` are for the host."""

    pooling: Pooling | None = None  # None if the checkpoint does not say
    projections: tuple[Projection, ...] = ()
    normalize: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    lowercase: bool = False
    limit: int | None = None  # the tokens of a text that the source reads

    def __call__(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the pooled vector, [1, 1, width]. `weights` (1, 1, 1, T) add up to 1, so no sum overflows fp16."""
        _, width, _, tokens = x.shape
        x = x.reshape(1, 1, width, tokens).matmul(weights, transpose_y=True).reshape(1, width, 1, 1)
        for projection in self.projections:
            x = projection.activation(projection.linear(x))
        return to_rows(x)


def _optional(file: Path) -> Config:
    return Config.read(file) if file.exists() else Config({}, file)


def _modules(location: Location) -> list[tuple[str, str]]:
    """Return each module's kind and folder, from the pooling on. A bare checkpoint has none."""
    file = location.folder / _LIST
    if not file.exists():
        return []
    listed = read_json(file)
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise CoremillError(f"{file} is not a list of modules. Download it again.")
    modules = []
    for entry in (Config(values, file) for values in listed):
        name = entry.text("type")
        kind = name.rpartition(".")[2]
        if not name.startswith("sentence_transformers.") or kind not in _KINDS:
            raise UnsupportedError(
                f"{file} has the module {name}, which coremill does not build. Supported: {', '.join(_KINDS)}."
            )
        if kind != "Dropout":
            modules.append((kind, entry.text("path", "")))
    kinds = [kind for kind, _ in modules]
    ending = ["Normalize"] * ("Normalize" in kinds)
    if kinds != ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), *ending]:
        raise UnsupportedError(
            f"{file} lists {', '.join(kinds) or 'nothing'}. coremill builds Transformer and Pooling, then any "
            "Dense layers, then Normalize."
        )
    if modules[0][1] not in ("", "."):
        raise UnsupportedError(
            f"{location.name} keeps its transformer in {modules[0][1]}, as early sentence-transformers did. "
            'Save it again, with SentenceTransformer(name).save("folder"), and convert that.'
        )
    return modules[1:]


def _check_modules(location: Location) -> None:
    _modules(location)


def _module_config(location: Location, path: str) -> Config:
    folder = inside(location.folder, path, location.folder / _LIST)
    location.fetch([f"{path}/config.json"])
    config = Config.read(folder / "config.json")
    for key in ("module_input_name", "module_output_name"):
        config.choice(key, ["sentence_embedding"], "sentence_embedding")
    return config


def _read_pooling(config: Config) -> Pooling:
    old = [key.removeprefix("pooling_mode_") for key in config.values if key.startswith("pooling_mode_")]
    named = [_OLD_POOLING_KEYS.get(key, key) for key in old if config.flag(f"pooling_mode_{key}")]
    stated = config.values.get("pooling_mode") or named or "mean"
    mode = " and ".join(map(str, stated)) if isinstance(stated, list) else stated
    return _POOLINGS[config.with_values(pooling_mode=mode).choice("pooling_mode", _POOLINGS)]


def _read_dense(location: Location, path: str, columns: int) -> Projection:
    config = _module_config(location, path)
    config.refuse("use_residual", "a residual around a dense layer")
    name = config.text("activation_function", "torch.nn.Tanh")
    name = name.rpartition(".")[2] if name.startswith("torch.") else name
    config = config.with_values(activation_function=name)
    activation = _ACTIVATIONS[config.choice("activation_function", _ACTIVATIONS)]
    folder = config.file.parent
    location.fetch([f"{path}/model.safetensors"])
    if not (folder / "model.safetensors").exists():
        location.fetch([f"{path}/pytorch_model.bin"])
    # Every dense layer has the same tensor names, and equal names must mean equal values.
    stored = {name: replace(t, name=f"{path}/{name}") for name, t in open_tensors(Location(folder)).items()}
    weights = Weights(stored, str(folder))
    linear = read_linear(weights / "linear", config.size("out_features"), columns, config.flag("bias", True))
    weights.check_no_unused()
    return Projection(replace(linear, part=Part.EXACT), activation)


def _transformer_settings(checkpoint: Checkpoint) -> Config:
    """Read the Transformer module's settings, and refuse any that would change the stock model's output."""
    file = min(checkpoint.folder.glob("sentence_*_config.json"), default=checkpoint.folder / "-")
    settings = _optional(file)
    settings.choice("transformer_task", ["feature-extraction"], "feature-extraction")
    for key in _LOADING_KEYS:
        settings.refuse(key, "a change to how the model is loaded or fed")
    settings.section("modality_config", {}).refuse("message", "a chat template around each text")
    checkpoint.config.section("auto_map", {}).refuse("AutoModel", "the model's own code")
    if not checkpoint.config.flag("is_causal", True):
        raise UnsupportedError(
            f"{checkpoint.config.describe('is_causal')} asks for attention in both directions, which coremill "
            "does not build for this architecture."
        )
    return settings


def _limit(checkpoint: Checkpoint, settings: Config) -> int:
    tokenizer = _optional(checkpoint.folder / "tokenizer_config.json")
    tokenizer.choice("truncation_side", ["right"], "right")
    if settings.has("max_seq_length"):
        return settings.size("max_seq_length")
    trained = checkpoint.config.text_section().size("max_position_embeddings", _LONGEST_DEFAULT)
    stated = tokenizer.values.get("model_max_length")  # 1e30 stands for none
    return int(stated) if isinstance(stated, int | float) and 0 < stated < trained else trained


def _read_head(checkpoint: Checkpoint, modules: list[tuple[str, str]], width: int) -> PoolingHead:
    location, projections = checkpoint.location, []
    for path in (path for kind, path in modules if kind == "Dense"):
        projections.append(_read_dense(location, path, width))
        width = projections[-1].linear.weight.shape[0]
    pooling = _module_config(location, modules[0][1])
    general = _optional(location.folder / "config_sentence_transformers.json")
    general.refuse("truncate_dim", "shorter vectors by default")
    stated = general.section("prompts", {})
    prompts = {name: stated.text(name, "") for name in stated.values}
    default = general.choice("default_prompt_name", prompts) if general.has("default_prompt_name") else None
    return PoolingHead(
        _read_pooling(pooling),
        tuple(projections),
        normalize=modules[-1][0] == "Normalize",
        prompts=prompts,
        default_prompt=default,
        pools_prompt=pooling.flag("include_prompt", True),
    )


def _needs_no_head(checkpoint: Checkpoint) -> Checkpoint:
    """Tie the embeddings of a decoder that was published without an LM head, as embedding models often are."""
    if not _modules(checkpoint.location) or checkpoint.weights.has("lm_head.weight"):
        return checkpoint
    return replace(checkpoint, config=checkpoint.config.with_values(tie_word_embeddings=True))


def _with_pooling_head(network: Network, checkpoint: Checkpoint) -> Network:
    """Add a pooling head to an embedding model. A bare encoder gets one too, with its pooling left to be named."""
    decoder, modules = network.decoder, _modules(checkpoint.location)
    if decoder is None or not (modules or decoder.bidirectional):
        return network
    settings = _transformer_settings(checkpoint)
    head = _read_head(checkpoint, modules, decoder.hidden_size) if modules else PoolingHead()
    limit = _limit(checkpoint, settings)
    limit = min(limit, decoder.positions or limit)
    head = replace(head, limit=limit, lowercase=settings.flag("do_lower_case"))
    preferences = ConvertOptions(layout="embedding", context=min(limit, _LONGEST_DEFAULT))
    generates = not decoder.bidirectional and (
        checkpoint.config.flag("tie_word_embeddings") or checkpoint.weights.has("lm_head.weight")
    )
    heads = (head, *(network.heads if generates else ()))
    return Network(decoder, heads, preferences=preferences.over(network.preferences))


VARIANT = Variant(None, _with_pooling_head, side_config=_check_modules, prepare=_needs_no_head)

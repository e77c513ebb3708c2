"""Read what sentence-transformers adds to any model: `modules.json`, its prompts and its length limit."""

from dataclasses import replace
from pathlib import Path

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.checkpoint.shards import open_tensors
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.mlp import gelu
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_linear
from coremill.builder.reading import Variant
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.mil.weights import Part
from coremill.pipelines.embed.build.cross_encoder import answer_head, classifier_head, score_activation
from coremill.pipelines.embed.build.encoder import unchanged
from coremill.pipelines.embed.build.heads import EmbeddingHead, ScoringHead, is_classifier, relu, tanh
from coremill.pipelines.embed.recipe import Pooling
from coremill.utils.files import inside, read_json
from coremill.utils.hub import Location

_LIST = "modules.json"
_KINDS = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore", "Dropout")
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_OLD_POOLING_KEYS = {"cls_token": "cls", "mean_tokens": "mean"}  # after "pooling_mode_"
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": unchanged,
    "Tanh": tanh,
    "ReLU": relu,
    "GELU": gelu,
}
_LOADING_KEYS = ("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs")
_LONGEST_DEFAULT = 2048  # a pass holds a score for each pair of tokens


def _optional(file: Path) -> Config:
    return Config.read(file) if file.exists() else Config({}, file)


def _modules(location: Location) -> list[tuple[str, str]]:
    """Return each module's kind and folder, from after the transformer. A bare checkpoint has none."""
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
    embedder = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), *ending]
    if kinds not in (embedder, ["Transformer"], ["Transformer", "LogitScore"]):
        raise UnsupportedError(
            f"{file} lists {', '.join(kinds) or 'nothing'}. coremill builds Transformer and Pooling, then any "
            "Dense layers, then Normalize; or for a reranker, Transformer and any LogitScore."
        )
    if modules[0][1] not in ("", "."):
        raise UnsupportedError(
            f"{location.name} keeps its transformer in {modules[0][1]}, as early sentence-transformers did. "
            'Save it again, with SentenceTransformer(name).save("folder"), and convert that.'
        )
    return modules[1:]


def _check_modules(location: Location) -> None:
    _modules(location)


def _module_file(location: Location, path: str) -> Config:
    folder = inside(location.folder, path, location.folder / _LIST)
    location.fetch([f"{path}/config.json"])
    return Config.read(folder / "config.json")


def _module_config(location: Location, path: str) -> Config:
    config = _module_file(location, path)
    for key in ("module_input_name", "module_output_name"):
        config.choice(key, ["sentence_embedding"], "sentence_embedding")
    return config


def _read_pooling(config: Config) -> Pooling:
    old = [key.removeprefix("pooling_mode_") for key in config.values if key.startswith("pooling_mode_")]
    named = [_OLD_POOLING_KEYS.get(key, key) for key in old if config.flag(f"pooling_mode_{key}")]
    stated = config.values.get("pooling_mode") or named or "mean"
    mode = " and ".join(map(str, stated)) if isinstance(stated, list) else stated
    return _POOLINGS[config.with_values(pooling_mode=mode).choice("pooling_mode", _POOLINGS)]


def _read_dense(location: Location, path: str, columns: int) -> tuple[Linear, Layer]:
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
    return replace(linear, part=Part.EXACT), activation


def _transformer_settings(checkpoint: Checkpoint, scores: bool) -> Config:
    """Read the Transformer module's settings, and refuse any that would change the stock model's output."""
    file = min(checkpoint.folder.glob("sentence_*_config.json"), default=checkpoint.folder / "-")
    settings, model_type = _optional(file), checkpoint.config.text("model_type")
    tasks = ["feature-extraction", *["sequence-classification", "text-generation"] * scores]
    settings.choice("transformer_task", tasks, tasks[0])
    changes = {key: settings.values.get(key) for key in _LOADING_KEYS}
    if scores:  # a reranker's chat template is followed
        processing = settings.section("processing_kwargs", {}).values
        changes["processing_kwargs"] = processing.keys() - {"chat_template"}
    elif model_type != "embedding_gemma2":  # whose template is only for media, and leaves a text as it is
        settings.section("modality_config", {}).refuse("message", "a chat template around each text")
    for key in changes:
        settings.with_values(**changes).refuse(key, "a change to how the model is loaded or fed")
    if model_type != "nomic_bert":  # whose own code is the architecture that is built here
        own_code = checkpoint.config.section("auto_map", {})
        own_code.refuse("AutoModel", "the model's own code")
        own_code.refuse("AutoModelForSequenceClassification", "the model's own code")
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


def _embedding_head(network: Network, location: Location, modules: list[tuple[str, str]]) -> EmbeddingHead:
    """Return the architecture's own head, if it has one, followed by the modules."""
    assert network.decoder
    head = network.find(EmbeddingHead) or EmbeddingHead()
    if not modules:
        return head
    layers = list(head.layers)
    for path in (path for kind, path in modules if kind == "Dense"):
        widths = [layer.weight.shape[0] for layer in layers if isinstance(layer, Linear)]
        layers += _read_dense(location, path, widths[-1] if widths else network.decoder.hidden_size)
    pooling = _module_config(location, modules[0][1])
    normalize, pools_prompt = modules[-1][0] == "Normalize", pooling.flag("include_prompt", True)
    return EmbeddingHead(
        _read_pooling(pooling), tuple(layers), normalize=normalize, pools_prompt=pools_prompt
    )


def _scoring_head(
    network: Network, checkpoint: Checkpoint, modules: list[tuple[str, str]]
) -> ScoringHead | None:
    """Return the head of a classifier or a reranker, or None if the model is to embed or to generate."""
    head, kinds = classifier_head(network, checkpoint), dict(modules)
    if "Pooling" in kinds or checkpoint.options.layout == "embedding":
        return None
    if "LogitScore" in kinds:
        return answer_head(network, checkpoint, _module_file(checkpoint.location, kinds["LogitScore"]))
    if head is None and checkpoint.options.layout == "scoring":
        return answer_head(network, checkpoint, None)
    return head


def _needs_no_head(checkpoint: Checkpoint) -> Checkpoint:
    """Tie the embeddings of a decoder that was published without an LM head, as embedders and classifiers are."""
    pools = "Pooling" in dict(_modules(checkpoint.location)) or is_classifier(checkpoint)
    if not pools or checkpoint.weights.has("lm_head.weight"):
        return checkpoint
    return replace(checkpoint, config=checkpoint.config.with_values(tie_word_embeddings=True))


def _with_head(network: Network, checkpoint: Checkpoint) -> Network:
    """Add a head to a model that embeds or scores. A bare encoder gets one too, with its pooling left to be named."""
    decoder, modules = network.decoder, _modules(checkpoint.location)
    if decoder is None:
        return network
    scorer = _scoring_head(network, checkpoint, modules)
    modules = modules if "Pooling" in dict(modules) else []
    if not (scorer or modules or decoder.bidirectional):
        return network
    settings = _transformer_settings(checkpoint, scores=bool(scorer) or not modules)
    general = _optional(checkpoint.folder / "config_sentence_transformers.json")
    general.refuse("truncate_dim", "shorter vectors by default")
    if scorer:
        variables = settings.section("processing_kwargs", {}).section("chat_template", {}).values
        activation = score_activation(checkpoint.config, general)
        scorer = replace(scorer, score_activation=activation, template_variables=variables)
    stated = general.section("prompts", {})
    prompts = {name: stated.text(name, "") for name in stated.values}
    limit = _limit(checkpoint, settings)
    limit = min(limit, decoder.positions or limit)
    head = replace(
        scorer or _embedding_head(network, checkpoint.location, modules),
        prompts=prompts,
        default_prompt=general.choice("default_prompt_name", prompts)
        if general.has("default_prompt_name")
        else None,
        lowercase=settings.flag("do_lower_case"),
        limit=limit,
    )
    preferences = ConvertOptions(
        layout="scoring" if scorer else "embedding", context=min(limit, _LONGEST_DEFAULT)
    )
    generates = not decoder.bidirectional and (
        checkpoint.config.flag("tie_word_embeddings") or checkpoint.weights.has("lm_head.weight")
    )
    heads = (head, *(network.heads if generates else ()))
    return Network(decoder, heads, preferences=preferences.over(network.preferences))


VARIANT = Variant(None, _with_head, ("vocab.txt",), side_config=_check_modules, prepare=_needs_no_head)

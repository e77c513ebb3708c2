"""Read what makes a model a classifier or a reranker: its labels, its activations, or its tokens for yes and no."""

from dataclasses import replace

from coremill.builder.checkpoint import Checkpoint, Config
from coremill.builder.layers.linear import Linear
from coremill.builder.layers.network import Network, VocabularyHead
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.mil.weights import Part
from coremill.formats.tokenizer import TOKENIZER_NAME, has_tokenizer, load_tokenizer
from coremill.pipelines.embed.build.heads import ScoringHead, is_classifier, read_head_layer
from coremill.pipelines.embed.recipe import LabelActivation, ScoreActivation

_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid"}


def _labels(config: Config, count: int) -> tuple[str, ...]:
    named = config.section("id2label", {})
    labels = tuple(named.text(str(index), f"LABEL_{index}") for index in range(count))
    if len(set(labels)) < count or len(named.values) not in (0, count):
        raise CoremillError(
            f"{config.describe('id2label')} must give each of {count} outputs a name of its own."
        )
    return labels


def _label_activation(config: Config, count: int) -> LabelActivation:
    """Return what transformers' text-classification pipeline applies to the logits."""
    problem = config.text("problem_type", "")
    if problem == "regression":
        return "identity"
    return "sigmoid" if problem == "multi_label_classification" or count == 1 else "softmax"


def score_activation(config: Config, general: Config) -> ScoreActivation:
    """Return what sentence-transformers applies to a pair's logit. Its releases have stored that in three places."""
    for place, key in (
        (general, "activation_fn"),
        (config.section("sentence_transformers", {}), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if place.has(key):
            name = place.text(key).rpartition(".")[2]
            return _ACTIVATIONS[place.with_values(**{key: name}).choice(key, _ACTIVATIONS)]
    return "sigmoid"


def classifier_head(network: Network, checkpoint: Checkpoint) -> ScoringHead | None:
    """Return a sequence classifier's head with its labels, or None. That of a decoder reads the last token."""
    head = network.find(ScoringHead)
    if head is None and network.decoder and is_classifier(checkpoint):
        score = read_head_layer(checkpoint.weights / "score", network.decoder.hidden_size, bias=False)
        head = ScoringHead("last", (score,))
    if head is None:
        return None
    logits = head.layers[-1]
    assert isinstance(logits, Linear)
    count, config = logits.weight.shape[0], checkpoint.config
    return replace(head, labels=_labels(config, count), label_activation=_label_activation(config, count))


def _answer_ids(checkpoint: Checkpoint, stated: Config | None) -> list[int]:
    if stated:
        keys = ["true_token_id", *["false_token_id"] * stated.has("false_token_id")]
        return list(map(stated.integer, keys))
    tokenizer = (
        load_tokenizer(checkpoint.folder / TOKENIZER_NAME) if has_tokenizer(checkpoint.folder) else None
    )
    ids = [tokenizer.token_to_id(word) for word in ("yes", "no")] if tokenizer else [None]
    if None in ids:
        raise UnsupportedError(
            f"{checkpoint.location.name} has no tokens for yes and no, so it cannot rerank."
        )
    return [int(id or 0) for id in ids]


def answer_head(network: Network, checkpoint: Checkpoint, stated: Config | None) -> ScoringHead:
    """Return the head that gives a decoder's logit for yes, less that for no. `stated` is a LogitScore's config."""
    vocabulary = network.find(VocabularyHead)
    if vocabulary is None or vocabulary.cap:
        raise UnsupportedError(
            f"{checkpoint.location.name} has neither a classifier nor plain logits for yes and no, so it gives no "
            "scores."
        )
    ids, weight = _answer_ids(checkpoint, stated), vocabulary.project.weight
    if max(ids) >= vocabulary.rows:
        raise CoremillError(
            f"{checkpoint.location.name} answers with token {max(ids)}, which its head lacks."
        )
    yes, *no = (weight.rows(id, id + 1) for id in ids)
    # One row, so that fp16 rounds the difference, and not two large logits.
    row = yes.map(" - no", lambda values: values - sum(each.floats() for each in no))
    return ScoringHead("last", (Linear(row, part=Part.EXACT),))

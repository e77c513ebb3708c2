"""The heads that pool a text's token vectors, and turn them into an embedding or into scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from coremill.builder.checkpoint import Checkpoint, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.linear import Linear, to_rows
from coremill.builder.readers import read_linear
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor
from coremill.pipelines.embed.recipe import LabelActivation, Pooling, ScoreActivation


def tanh(x: Tensor) -> Tensor:
    """Apply tanh."""
    return x.apply("tanh")


def relu(x: Tensor) -> Tensor:
    """Apply ReLU."""
    return x.apply("relu")


@dataclass(frozen=True)
class PooledHead:
    """Pools a text's token vectors into one, and applies `layers`. The fields after those are for the host."""

    pooling: Pooling | None = None  # None if the checkpoint does not say
    layers: tuple[Layer, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    lowercase: bool = False
    limit: int | None = None  # the tokens of a text that the source reads

    def __call__(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the result, [1, 1, width]. `weights` (1, 1, 1, T) add up to 1, so no sum overflows fp16."""
        _, width, _, tokens = x.shape
        x = x.reshape(1, 1, width, tokens).matmul(weights, transpose_y=True).reshape(1, width, 1, 1)
        for layer in self.layers:
            x = layer(x)
        return to_rows(x)


@dataclass(frozen=True)
class EmbeddingHead(PooledHead):
    """Gives a text's embedding."""

    normalize: bool = False
    pools_prompt: bool = True


@dataclass(frozen=True)
class ScoringHead(PooledHead):
    """Gives a logit for each label of a classifier, or a reranker's one."""

    labels: tuple[str, ...] = ()  # none for a decoder that answers yes or no
    label_activation: LabelActivation = "softmax"
    score_activation: ScoreActivation = "sigmoid"
    second_type: LazyTensor | None = None  # what token type 1 adds to an embedding, over type 0
    template_variables: Mapping[str, object] = field(default_factory=dict)


def is_classifier(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint holds a sequence classifier's head. An embedder made from one keeps only its name."""
    is_named = "ForSequenceClassification" in str(checkpoint.config.values.get("architectures"))
    return is_named and any(name.startswith(("classifier.", "score.")) for name in checkpoint.weights.tensors)


def read_head_layer(weights: Weights, columns: int, bias: bool = True) -> Linear:
    """Read a projection of a head, which is never compressed. Its tensor decides its number of outputs."""
    return read_linear(weights, weights.peek("weight").shape[0], columns, bias, Part.EXACT)


def read_classifier(
    weights: Weights,
    hidden: int,
    dense: str,
    activation: Layer,
    output: str,
    second_type: LazyTensor | None = None,
) -> ScoringHead:
    """Read the usual classifier: a dense layer and its activation on the first token, and then the logits."""
    first = read_linear(weights / dense, hidden, hidden, True, Part.EXACT)
    layers = first, activation, read_head_layer(weights / output, hidden)
    return ScoringHead("first", layers, second_type=second_type)

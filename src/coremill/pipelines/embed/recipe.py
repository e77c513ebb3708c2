"""What the manifest of an embedder, a reranker or a classifier holds."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from coremill.formats.manifest.recipes import Count, Id, Recipe, old_recipe

POOL_WEIGHTS, TOKEN_TYPES, VECTOR = (
    "pool_weights",
    "token_types",
    "vector",
)  # a plan's `given` inputs, and its result
Pooling = Literal["mean", "first", "last"]
ScoreActivation = Literal["identity", "sigmoid"]
LabelActivation = Literal["identity", "sigmoid", "softmax"]


class PassRecipe(Recipe, frozen=True):
    """What a host needs to read a text in one pass.

    A prompt and a text, between the leading and trailing ids, go through the shortest plan that holds them.

    The longest plan sets where a text is cut. `pooling` says which tokens share the input `pool_weights`.
    """

    pipeline: ClassVar[str] = "embed"

    plans: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    width: Count
    leading_ids: tuple[int, ...]
    trailing_ids: tuple[int, ...]
    pooling: Pooling
    prompts: dict[str, str]
    default_prompt: str | None  # a key of `prompts`


class EmbedRecipe(PassRecipe, frozen=True, tag="pooled"):
    """What a host needs to embed a text."""

    pools_prompt: bool  # if not, a prompt's tokens and the leading ids get no weight
    normalize: bool  # the host scales the vector to length 1


class PairFrame(msgspec.Struct, frozen=True):
    """How a query and a document are joined: the leading ids, a template, the middle ids, the document, the rest.

    A template is plain text with the places `{query}` and `{prompt}`. With no `middle_ids`, it is tokenized together
    with the document, and neither can spell a special token.
    """

    leading_ids: tuple[int, ...]
    template: str
    prompted_template: str  # for when there is a prompt
    middle_ids: tuple[int, ...] | None
    trailing_ids: tuple[int, ...]
    second_type: Id | None = None  # `token_types` is 1 from this many tokens after the query on


class ScoreRecipe(PassRecipe, frozen=True, tag="scored"):
    """What a host needs to classify a text, if there are `labels`, and to rerank, if there is a `pair`."""

    labels: tuple[str, ...]
    label_activation: LabelActivation
    pair: PairFrame | None
    score_activation: ScoreActivation

    def __post_init__(self) -> None:
        if (len(self.labels) or 1) != self.width or (self.pair and self.width > 1):
            raise ValueError("`labels` must have `width` names, and a `pair` has one score")


AnyPassRecipe = EmbedRecipe | ScoreRecipe


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of format 2 up to date."""
    recipe = old_recipe(values, "embed")
    return values if recipe is None else values | {"pipeline": "embed", "recipe": recipe}

"""What an embedding bundle's manifest holds."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from coremill.formats.manifest.recipes import Count, Recipe, old_recipe

POOL_WEIGHTS, VECTOR = "pool_weights", "vector"  # an embedding plan's `given` input, and its result
Pooling = Literal["mean", "first", "last"]


class EmbedRecipe(Recipe, frozen=True, tag="pooled"):
    """What a host needs to embed a text.

    A prompt and a text, between the leading and trailing ids, go through the shortest plan that holds them.

    The longest plan sets where a text is cut. `pooling` says which tokens share the input `pool_weights`.
    """

    pipeline: ClassVar[str] = "embed"

    plans: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    width: Count
    leading_ids: tuple[int, ...]
    trailing_ids: tuple[int, ...]
    pooling: Pooling
    pools_prompt: bool  # if not, a prompt's tokens and the leading ids get no weight
    normalize: bool  # the host scales the vector to length 1
    prompts: dict[str, str]
    default_prompt: str | None  # a key of `prompts`


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of format 2 up to date."""
    recipe = old_recipe(values, "embed")
    return values if recipe is None else values | {"pipeline": "embed", "recipe": recipe}

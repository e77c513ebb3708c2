"""What a D1A bundle's manifest holds, and the files of its release."""

from typing import Any, ClassVar

from coremill.formats.manifest.recipes import Count, Positive, Recipe, old_recipe


class DecideRecipe(Recipe, frozen=True, tag="pointer"):
    """What a host needs to pack a request into one row. A token sees the document and its own question."""

    pipeline: ClassVar[str] = "d1a"

    leading_ids: tuple[int, ...]
    delimiter_ids: tuple[int, int, int, int, int]  # state, question, option open, option close, decide
    pad_id: int
    escaped_tokens: tuple[str, ...]
    temperature: Positive
    use_case_temperatures: dict[str, Positive]
    default_model: str  # what a response calls the model, unless the request names one
    max_questions: Count = 1
    max_options: Count = 1


DEFAULT_MODEL = "d1a-latest"
ADAPTER_FOLDER = "adapter"  # of an unmerged export
ADAPTER_FILES = (f"{ADAPTER_FOLDER}/adapter_config.json", f"{ADAPTER_FOLDER}/adapter_model.safetensors")


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of format 1 or 2 up to date."""
    recipe = old_recipe(values, "decide")
    if recipe is None:
        return values
    implied = {"kind": "pointer", "default_model": DEFAULT_MODEL}
    return values | {"pipeline": "d1a", "recipe": implied | recipe}

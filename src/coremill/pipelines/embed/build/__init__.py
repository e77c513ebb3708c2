"""Convert embedders, rerankers and classifiers: the encoders, their heads, the layouts, and calibration samples."""

from coremill.conversion.calibration.samples import Samples
from coremill.pipelines.embed.recipe import PassRecipe
from coremill.runtime.tokenizer import Tokenizer

_WINDOW = 128  # tokens


class EmbedSamples(Samples):
    """Short texts between the tokens that the tokenizer adds, whose activations stand out."""

    def frame(self, tokenizer: Tokenizer) -> tuple[int, list[list[int]], list[int]]:
        """Return the width of a window, its opening and its ending."""
        recipe: PassRecipe = self.manifest.recipe
        return min(_WINDOW, self.manifest.context), [list(recipe.leading_ids)], list(recipe.trailing_ids)

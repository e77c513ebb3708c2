"""Run a model that reads a text in one pass: an embedder, a reranker or a classifier."""

from coremill import Bundle
from coremill.pipelines.embed.recipe import ScoreRecipe
from coremill.pipelines.embed.run.embedding import Embedder
from coremill.pipelines.embed.run.scoring import Scorer
from coremill.runtime.runner import Runner


def bundle_for(runner: Runner, prefix_caches: int = 1) -> Bundle:
    """Return the subclass of `Bundle` for the manifest's kind of recipe."""
    return (Scorer if isinstance(runner.manifest.recipe, ScoreRecipe) else Embedder)(runner, prefix_caches)

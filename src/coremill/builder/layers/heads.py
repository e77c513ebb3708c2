"""What turns the decoder's last hidden state into a result."""

from collections.abc import Callable
from dataclasses import dataclass

from coremill.builder.graph import Tensor
from coremill.builder.layers.linear import Linear, to_rows
from coremill.formats.manifest.recipes import DecideRecipe

_PADDING_PENALTY = 1e4


@dataclass(frozen=True)
class VocabularyHead:
    """Scores every token of the vocabulary."""

    project: Linear
    cap: float | None = None  # logits are squeezed into (-cap, cap)
    is_tied: Callable[[], bool] = lambda: (
        False
    )  # whether its weight is the embeddings, which may take reading both

    @property
    def rows(self) -> int:
        return self.project.weight.shape[0]

    def __call__(self, x: Tensor, first: int, last: int) -> Tensor:
        """The logits of ids `first` up to `last`."""
        logits = self.project.rows(first, last)(x)
        return (logits * (1 / self.cap)).apply("tanh") * self.cap if self.cap else logits


@dataclass(frozen=True)
class PointerHead:
    """Scores a question's options by pointing at their tokens."""

    query: Linear
    key: Linear
    recipe: DecideRecipe

    def __call__(self, x: Tensor, decide: Tensor, options: Tensor, valid: Tensor) -> Tensor:
        """Logits [Q, K]. `decide` [Q] and `options` [Q, K] are indices of tokens."""
        width, tokens = self.query.weight.shape[0], x.shape[3]
        # N13: a gather leaves the Neural Engine, so every token is projected first.
        queries = to_rows(self.query(x) * width**-0.5).reshape(tokens, width)
        keys = to_rows(self.key(x)).reshape(tokens, width)
        scores = queries.gather(decide).reshape(-1, 1, width).matmul(keys.gather(options), transpose_y=True)
        return scores.reshape(*options.shape) + (valid - 1) * _PADDING_PENALTY

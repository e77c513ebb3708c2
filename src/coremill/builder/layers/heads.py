"""What turns the decoder's last hidden state into a result."""

from collections.abc import Callable
from dataclasses import dataclass

from coremill.builder.graph import Tensor
from coremill.builder.layers.linear import Linear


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

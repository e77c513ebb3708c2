"""RMSNorm and LayerNorm, in forms that do not overflow fp16."""

from dataclasses import dataclass

from coremill.builder.graph import Tensor, concat
from coremill.formats.tensors import Array, LazyTensor


def _along(axis: int, x: Tensor, weight: LazyTensor) -> Tensor:
    shape = [1] * (1 if axis == -1 else len(x.shape))
    shape[axis] = weight.size
    return x.graph.weight(weight, *shape)


@dataclass(frozen=True)
class RmsNorm:
    """RMSNorm, with no gain if `weight` is None."""

    weight: LazyTensor | None
    epsilon: float

    def gain(self) -> Array:
        """Read the gain as float32."""
        assert self.weight
        return self.weight.floats()

    def __call__(self, x: Tensor, axis: int = 1) -> Tensor:
        axis = x.graph.forms.norm_axis(axis)
        # N1, N2: squaring x overflows fp16. x joined with -x has zero mean, so its layer norm is x's RMS norm.
        normal = concat([x, -x], axis).normalize(axis, self.epsilon).slice(axis, 0, x.shape[axis])
        return normal.rescaled(self.weight.name) * _along(axis, x, self.weight) if self.weight else normal


@dataclass(frozen=True)
class OnePlusRmsNorm(RmsNorm):
    """RMSNorm with a gain of 1 + weight. The 1 is added separately, as fp16 would round the sum."""

    def gain(self) -> Array:
        """Return 1 + weight as float32."""
        return super().gain() + 1

    def __call__(self, x: Tensor, axis: int = 1) -> Tensor:
        assert self.weight
        axis = x.graph.forms.norm_axis(axis)
        normal = RmsNorm(None, self.epsilon)(x, axis).rescaled(self.weight.name)
        return normal + normal * _along(axis, x, self.weight)


@dataclass(frozen=True)
class LayerNorm:
    """LayerNorm, with a gain and a bias."""

    weight: LazyTensor
    bias: LazyTensor
    epsilon: float

    def __call__(self, x: Tensor, axis: int = 1) -> Tensor:
        return x.normalize(axis, self.epsilon) * _along(axis, x, self.weight) + _along(axis, x, self.bias)

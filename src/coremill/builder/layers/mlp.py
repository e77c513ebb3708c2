"""Feed-forward layers, and activations in the forms that keep their precision on the Neural Engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from coremill.builder.graph import Tensor
from coremill.builder.layers.linear import Change, Linear

Activation = Callable[[Tensor], Tensor]


def silu(x: Tensor) -> Tensor:
    """Apply SiLU, in the layout's form."""
    return x.graph.forms.silu(x)


def gelu(x: Tensor) -> Tensor:
    """Apply exact GELU."""
    return x.apply("gelu", mode="EXACT")


def gelu_tanh(x: Tensor) -> Tensor:
    """Apply GELU's tanh approximation."""
    return x.apply("gelu", mode="TANH_APPROXIMATION")


BY_CONFIG_NAME: dict[str, Activation] = {
    "silu": silu,
    "swish": silu,
    "gelu": gelu,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
}


@dataclass(frozen=True)
class GatedMlp:
    """A gated MLP, such as SwiGLU: `down(activation(gate(x)) * up(x))`."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    def with_ends(self, reading: Change, writing: Change) -> "GatedMlp":
        """Return it with `reading` applied to its input projections, and `writing` to its output projection."""
        return replace(self, gate=reading(self.gate), up=reading(self.up), down=writing(self.down))

    def __call__(self, x: Tensor) -> Tensor:
        forms = x.graph.forms
        x = forms.before_conv(x)
        gate, up = self.gate(x), self.up(x)
        return forms.after_conv(self.down(self.activation(gate) * up))


@dataclass(frozen=True)
class Mlp:
    """A plain MLP: `down(activation(up(x)))`."""

    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))

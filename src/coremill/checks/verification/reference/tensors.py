"""A checkpoint that no library has a class for, as tensors by name, for a reference written in plain torch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

_NORMED = {"weight_v": "weight_g", "parametrizations.weight.original1": "parametrizations.weight.original0"}


class Tensors(torch.nn.Module):  # type: ignore[misc]
    """Each matrix is some module's `weight`, so that a bundle's stored values can take its place.

    Those that are `always_exact` are out of that reach. Weight norms are folded in.
    """

    def __init__(
        self, state: Mapping[str, torch.Tensor], always_exact: Callable[[str], bool] = lambda name: False
    ) -> None:
        super().__init__()
        self.by_name = {name: tensor.float() for name, tensor in state.items()}
        for name in state:
            for direction, gain in _NORMED.items():
                if (stem := name.removesuffix(direction)) != name:
                    values, gains = self.by_name.pop(name), self.by_name.pop(stem + gain)
                    self.by_name[f"{stem}weight"] = gains * values / values.norm(dim=(1, 2), keepdim=True)
        self.holders = torch.nn.ModuleList()
        for name, tensor in self.by_name.items():
            if tensor.ndim > 1 and not always_exact(name):
                self.holders.append(holder := torch.nn.Module())
                holder.weight = self.by_name[name] = torch.nn.Parameter(tensor.clone(), requires_grad=False)

    def pair(self, module: str) -> tuple[torch.Tensor, Any]:
        """The weight, and the bias or None."""
        return self.by_name[f"{module}.weight"], self.by_name.get(f"{module}.bias")

    def linear(self, module: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.pair(module)
        return torch.nn.functional.linear(x, weight.flatten(1), bias)

    def norm(self, module: str, x: torch.Tensor, epsilon: float = 1e-5) -> torch.Tensor:
        return torch.nn.functional.layer_norm(x, x.shape[-1:], *self.pair(module), epsilon)

    def conv(self, module: str, x: torch.Tensor, dilation: int = 1, groups: int = 1) -> torch.Tensor:
        """[channels, time], keeping the length."""
        weight, bias = self.pair(module)
        padding = weight.shape[2] // 2 * dilation
        return torch.nn.functional.conv1d(x[None], weight, bias, 1, padding, dilation, groups)[0]

"""The HiFT vocoder in plain torch, on a whole utterance at once."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

from coremill.checks.verification.reference.tensors import Tensors
from coremill.formats.models.plapre import VOCODER_FILE

_RATE, _HOP, _STRIDES = 24000, 480, (8, 5, 3)


class Hift(Tensors):
    """A mel spectrogram is [frames, bands]."""

    def __init__(self, folder: Path) -> None:
        if (path := folder / VOCODER_FILE).exists():
            state = torch.load(path, "cpu", weights_only=True)
        else:
            state = load_file(folder / "model.safetensors")
        super().__init__(
            {name.removeprefix("generator."): tensor for name, tensor in state.items()},
            always_exact=lambda name: name.startswith(("f0_predictor", "m_source")),
        )

    def pitch(self, mel: torch.Tensor) -> torch.Tensor:
        x = mel.T
        for number in range(0, 10, 2):
            x = functional.elu(self.conv(f"f0_predictor.condnet.{number}", x))
        return self.linear("f0_predictor.classifier", x.T)[:, 0].abs()

    def source(self, pitch: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """`noise` is standard normal, one for each sample. It is shared out so that the harmonics' mix gets it all."""
        mix = self.by_name["m_source.l_linear.weight"][0]
        cycles = (pitch.double() * _HOP / _RATE).cumsum(0)[None, None]
        cycles = functional.interpolate(cycles, scale_factor=_HOP, mode="linear")[0].T
        tones = torch.sin(2 * math.pi * cycles * torch.arange(1, len(mix) + 1)).float()
        noises, is_voiced = (
            noise[:, None] * functional.normalize(mix, dim=0),
            pitch.repeat_interleave(_HOP) > 10,
        )
        signals = torch.where(is_voiced[:, None], 0.1 * tones + 0.003 * noises, 0.1 / 3 * noises)
        return self.linear("m_source.l_linear", signals)[:, 0].tanh()

    def _stack(self, name: str, x: torch.Tensor) -> torch.Tensor:
        for number, dilation in enumerate((1, 3, 5)):
            branch = x
            for side, step in ((1, dilation), (2, 1)):
                alpha = self.by_name[f"{name}.activations{side}.{number}.alpha"][:, None]
                snaked = branch + (alpha * branch).sin().square() / (alpha + 1e-9)
                branch = self.conv(f"{name}.convs{side}.{number}", snaked, step)
            x = x + branch
        return x

    def sound(self, mel: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        window = torch.hann_window(16)
        spectrum = torch.stft(source, 16, 4, window=window, return_complex=True)
        x, rows = self.conv("conv_pre", mel.T), torch.cat([spectrum.real, spectrum.imag])
        for stage, stride in enumerate(_STRIDES):
            weight, bias = self.pair(f"ups.{stage}")
            crop, rest = (weight.shape[2] - stride) // 2, math.prod(_STRIDES[stage + 1 :])
            x = functional.conv_transpose1d(functional.leaky_relu(x, 0.1), weight, bias, stride, crop)
            if rest == 1:
                x = functional.pad(x, (1, 0), "reflect")
            read = functional.conv1d(rows, *self.pair(f"source_downs.{stage}"), rest, rest // 2)
            x = x + self._stack(f"source_resblocks.{stage}", read)
            first, *others = (self._stack(f"resblocks.{3 * stage + number}", x) for number in range(3))
            x = sum(others, first) / 3
        logarithms, angles = self.conv("conv_post", functional.leaky_relu(x, 0.01)).chunk(2)
        spectrum = torch.polar(logarithms.exp().clamp(max=100), angles.sin())
        return torch.istft(spectrum, 16, 4, window=window).clamp(-0.99, 0.99)

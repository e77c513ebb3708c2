"""The Kanade codec and the HiFT vocoder in torch, as transformers has no class for them."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

from coremill.checks.verification.reference.model import quiet
from coremill.checks.verification.reference.source_weights import weight_files
from coremill.pipelines.plapre.recipe import CODEC_CONFIG, VOCODER_FILE
from coremill.utils.files import read_yaml_object

_NORMED = {"weight_v": "weight_g", "parametrizations.weight.original1": "parametrizations.weight.original0"}


_USED = ("mel_", "local_quantizer.proj_out", "global_encoder")

_RATE, _HOP, _STRIDES = 24000, 480, (8, 5, 3)


class Tensors(torch.nn.Module):  # type: ignore[misc]
    """A checkpoint's tensors, with functional layers that look them up by name.

    Each matrix is some module's `weight`, so that a bundle's stored values can take its place.

    Those that are `always_exact` are out of that reach. Weight norms are folded in.
    """

    def __init__(
        self, state: Mapping[str, torch.Tensor], always_exact: Callable[[str], bool] = lambda name: False
    ) -> None:
        super().__init__()
        self.by_name = {name: tensor.float() for name, tensor in state.items()}
        for name in state:
            for direction, gain in _NORMED.items():
                stem = name.removesuffix(direction)
                if stem != name:
                    values, gains = self.by_name.pop(name), self.by_name.pop(stem + gain)
                    self.by_name[f"{stem}weight"] = gains * values / values.norm(dim=(1, 2), keepdim=True)
        self.holders = torch.nn.ModuleList()
        for name, tensor in self.by_name.items():
            if tensor.ndim > 1 and not always_exact(name):
                holder = torch.nn.Module()
                self.holders.append(holder)
                holder.weight = self.by_name[name] = torch.nn.Parameter(tensor.clone(), requires_grad=False)

    def pair(self, module: str) -> tuple[torch.Tensor, Any]:
        """Return a module's weight, and its bias or None."""
        return self.by_name[f"{module}.weight"], self.by_name.get(f"{module}.bias")

    def linear(self, module: str, x: torch.Tensor) -> torch.Tensor:
        """Apply the named linear layer."""
        weight, bias = self.pair(module)
        return torch.nn.functional.linear(x, weight.flatten(1), bias)

    def norm(self, module: str, x: torch.Tensor, epsilon: float = 1e-5) -> torch.Tensor:
        """Apply the named LayerNorm over the last axis."""
        return torch.nn.functional.layer_norm(x, x.shape[-1:], *self.pair(module), epsilon)

    def conv(self, module: str, x: torch.Tensor, dilation: int = 1, groups: int = 1) -> torch.Tensor:
        """Apply the named convolution to [channels, time], keeping the length."""
        weight, bias = self.pair(module)
        padding = weight.shape[2] // 2 * dilation
        return torch.nn.functional.conv1d(x[None], weight, bias, 1, padding, dilation, groups)[0]


def load_wavlm(folder: Path) -> Any:
    """Load a WavLM with transformers, with its weight norm folded in."""
    with quiet():
        model, loading = transformers.WavLMModel.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(set(loading["missing_keys"]) - {"masked_spec_embed"}):
        raise ValueError(f"it lacks {missing[0]}, which would be left random")
    torch.nn.utils.parametrize.remove_parametrizations(model.encoder.pos_conv_embed.conv, "weight")
    return model.eval().requires_grad_(False)


def _at_16_khz(samples: torch.Tensor) -> torch.Tensor:
    """Resample from 24 kHz to 16 kHz, with torchaudio's default kernel."""
    places = torch.arange(math.ceil(len(samples) / 1.5), dtype=torch.float64)[:, None] * 1.5
    neighbours = places.long() + torch.arange(-10, 12)
    distances = ((neighbours - places) * 0.66).clamp(-6, 6)
    kernel = 0.66 * distances.sinc() * (0.5 + 0.5 * (distances * math.pi / 6).cos())
    return (functional.pad(samples, (10, 12))[neighbours + 10] * kernel).sum(1).float()


class Kanade(Tensors):
    """The Kanade codec's decoder and speaker head."""

    def __init__(self, folder: Path) -> None:
        files = weight_files(folder)
        state = {name: tensor for file in files for name, tensor in load_file(file).items()}
        state = state or torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        super().__init__({name: tensor for name, tensor in state.items() if name.startswith(_USED)})
        sections = read_yaml_object(folder / CODEC_CONFIG)["model"]["init_args"]
        self.config = {name: each.get("init_args", each) for name, each in sections.items() if each}

    def _attention(self, name: str, config: dict[str, Any], x: torch.Tensor) -> torch.Tensor:
        q, k, v = (self.linear(f"{name}.w{n}", x).unflatten(1, (config["n_heads"], -1)) for n in "qkv")
        places, pairs = torch.arange(len(x)), q.shape[2] // 2
        angles = places[:, None, None] * config.get("rope_theta", 500000) ** (-torch.arange(pairs) / pairs)
        turns = torch.polar(torch.ones_like(angles), angles)
        q, k = (torch.view_as_real(torch.view_as_complex(y.unflatten(2, (-1, 2))) * turns) for y in (q, k))
        is_near = (places[:, None] - places).abs() <= config["window_size"] // 2
        q, k, v = (y.flatten(2).transpose(0, 1)[None] for y in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_near)[0]
        return self.linear(f"{name}.wo", mixed.transpose(0, 1).flatten(1))

    def _transformer(self, name: str, x: torch.Tensor, voice: torch.Tensor | None) -> torch.Tensor:
        config = self.config[name]
        epsilon = config.get("norm_eps", 1e-5)

        def normed(module: str, x: torch.Tensor) -> tuple[torch.Tensor, Any]:
            if voice is None:
                return self.norm(module, x, epsilon), 1
            condition = self.linear(f"{module}.condition_proj.1", functional.silu(voice))
            shift, scale, *gate = condition.split(x.shape[1])
            normalized = functional.layer_norm(x, x.shape[1:], eps=epsilon)
            return normalized * (1 + scale) + shift, gate[0] if gate else 1

        for layer in (f"{name}.layers.{number}" for number in range(config["n_layers"])):
            y, gate = normed(f"{layer}.attention_norm", x)
            x = x + gate * self._attention(f"{layer}.attention", config, y)
            y, gate = normed(f"{layer}.ffn_norm", x)
            first, third = (self.linear(f"{layer}.feed_forward.w{n}", y) for n in (1, 3))
            x = x + gate * self.linear(f"{layer}.feed_forward.w2", functional.silu(first) * third)
        return normed(f"{name}.norm", x)[0]

    def mel(self, codes: torch.Tensor, voice: torch.Tensor) -> torch.Tensor:
        """Decode indices and a voice into a mel spectrogram, [frames, bands]."""
        columns = []
        for level in self.config["local_quantizer"]["levels"]:
            columns.append((codes % level - level // 2) / (level // 2))
            codes = codes // level
        x = self.linear("local_quantizer.proj_out", torch.stack(columns, 1))
        x = self._transformer("mel_prenet", x, None)
        stride = self.config["config"]["mel_upsample_factor"]
        x = functional.conv_transpose1d(x.T, *self.pair("mel_conv_upsample"), stride).T
        x = mel = self.linear("mel_decoder.output_proj", self._transformer("mel_decoder", x, voice))
        for number in range(self.config["mel_postnet"]["num_layers"]):
            layer = f"mel_postnet.convolutions.{number}"
            x = self.norm(f"{layer}.1.norm", self.conv(f"{layer}.0", (x.tanh() if number else x).T).T)
        return mel + x

    def voice(self, wavlm: Any, samples: torch.Tensor) -> torch.Tensor:
        """Return the speaker vector of 24 kHz samples."""
        frames = math.ceil(len(samples) / 24000 * 16000 / 320)
        margin = math.ceil(((320 * frames + 80) / 16000 * 24000 - len(samples)) / 2)
        states = wavlm(_at_16_khz(functional.pad(samples, (margin, margin)))[None], output_hidden_states=True)
        layers = self.config["config"].get("global_ssl_layers", [1, 2])
        x = torch.cat([states.hidden_states[layer] for layer in layers]).mean(0)
        backbone, pooling = "global_encoder.backbone", "global_encoder.pooling"
        x = self.norm(f"{backbone}.norm", self.conv(f"{backbone}.embed", x.T).T, 1e-6)
        for block in (f"{backbone}.convnext.{n}" for n in range(self.config["global_encoder"]["num_layers"])):
            y = self.norm(f"{block}.norm", self.conv(f"{block}.dwconv", x.T, groups=x.shape[1]).T, 1e-6)
            y = self.linear(f"{block}.pwconv2", functional.gelu(self.linear(f"{block}.pwconv1", y)))
            x = x + self.by_name[f"{block}.gamma"] * y
        x = self.norm(f"{backbone}.final_layer_norm", x, 1e-6)
        weights = self.linear(f"{pooling}.attn.2", self.linear(f"{pooling}.attn.0", x).tanh()).softmax(0)
        mean = (weights * x).sum(0)
        deviation = ((weights * x * x).sum(0) - mean * mean).clamp(1e-4, 1e4).sqrt()
        return self.norm(f"{pooling}.norm", self.linear(f"{pooling}.proj", torch.cat([mean, deviation])))


class Hift(Tensors):
    """The HiFT vocoder. A mel spectrogram is [frames, bands]."""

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
        """Return each frame's pitch in hertz."""
        x = mel.T
        for number in range(0, 10, 2):
            x = functional.elu(self.conv(f"f0_predictor.condnet.{number}", x))
        return self.linear("f0_predictor.classifier", x.T)[:, 0].abs()

    def source(self, pitch: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """Return the harmonic source signal for a pitch.

        `noise` is standard normal, one for each sample. It is shared out so that the harmonics' mix gets it all.
        """
        mix = self.by_name["m_source.l_linear.weight"][0]
        cycles = (pitch.double() * _HOP / _RATE).cumsum(0)[None, None]
        cycles = functional.interpolate(cycles, scale_factor=_HOP, mode="linear")[0].T
        tones = torch.sin(2 * math.pi * cycles * torch.arange(1, len(mix) + 1)).float()
        noises = noise[:, None] * functional.normalize(mix, dim=0)
        is_voiced = pitch.repeat_interleave(_HOP) > 10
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
        """Return the samples for a mel spectrogram and its source signal."""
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

"""Mega-ASR's router, from torch's own layers and transformers' spectrogram."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import audio_utils

from coremill.checks.verification.families.text import Family, RoutedSource
from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.origins import require_known
from coremill.formats.models.mega_asr import ADAPTER_FOLDER, BASE_FOLDER, HEADS, ROUTER_FILE, ROUTES
from coremill.formats.tensors import Array
from coremill.utils.files import PathLike
from coremill.utils.hub import locate


def _sinusoids(steps: int, width: int) -> torch.Tensor:
    angles = torch.arange(steps)[:, None] * 1e4 ** -(torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).reshape(1, steps, width)


class ReferenceRouter(nn.Module):  # type: ignore[misc]
    """Its parameters have the checkpoint's names. The defaults are the released sizes."""

    def __init__(self, bands: int = 80, width: int = 256, inner: int = 1024, positions: int = 850) -> None:
        super().__init__()

        def halving(channels: int, rows: int) -> list[nn.Module]:
            return [nn.Conv1d(channels, rows, 3, 2, 1), nn.BatchNorm1d(rows), nn.GELU(), nn.Identity()]

        self.frontend = nn.ModuleDict(
            {"conv": nn.Sequential(*halving(bands, width // 2), *halving(width // 2, width))}
        )
        self.pos_encoder = nn.Module()
        self.pos_encoder.register_buffer("pe", _sinusoids(positions, width))
        layer = nn.TransformerEncoderLayer(width, HEADS, inner, 0, "gelu", batch_first=True, norm_first=True)
        self.transformer = nn.TransformerEncoder(layer, 1, nn.LayerNorm(width), enable_nested_tensor=False)
        self.pooling = nn.ModuleDict({"query": nn.Linear(width, 1)})
        self.classifier = nn.Sequential(
            nn.Linear(width, width // 2), nn.GELU(), nn.Identity(), nn.Linear(width // 2, 2)
        )

    def probability(self, samples: Array) -> float:
        """That the sound is degraded."""
        bands = self.frontend.conv[0].in_channels
        filters = audio_utils.mel_filter_bank(201, bands, 0, 8000, 16000, "slaney", "slaney")
        window, padded = audio_utils.window_function(400), np.pad(samples, (0, max(0, 400 - len(samples))))
        levels = audio_utils.spectrogram(
            padded, window, 400, 160, power=2, mel_filters=filters, log_mel="log10"
        )
        with torch.no_grad():
            x = self.eval().frontend.conv(torch.from_numpy((levels[None] + 4) / 4)).mT
            stored, steps = self.pos_encoder.pe, x.shape[1]
            x = self.transformer(
                x + (stored[:, :steps] if steps <= stored.shape[1] else _sinusoids(*x.shape[1:]))
            )
            return float(self.classifier((self.pooling.query(x).softmax(1) * x).sum(1)).softmax(1)[0, 1])


def _load_router(path: Path) -> Callable[[Array], float]:
    try:
        state: Mapping[str, torch.Tensor] = load_file(path)
        (inner, width), bands = (
            state["transformer.layers.0.linear1.weight"].shape,
            state["frontend.conv.0.weight"].shape[1],
        )
        router = ReferenceRouter(bands, width, inner, state["pos_encoder.pe"].shape[1])
        router.load_state_dict(state)
    except Exception as error:  # torch raises many kinds
        raise CoremillError(
            f"{path} cannot be loaded as the router ({error!r}). Name the release with `against`."
        ) from error
    return router.probability


class MegaAsrFamily(Family):
    def is_bundle(self, manifest: Manifest) -> bool:
        return manifest.source.architecture == "mega_asr"

    def routed_source(self, manifest: Manifest, against: PathLike | None) -> RoutedSource:
        require_known(None if against else manifest.source.model, "source", "against")
        model, revision = (
            (manifest.source.model, manifest.source.revision) if against is None else (against, None)
        )
        try:
            location = locate(model, revision, [ROUTER_FILE])
        except CoremillError as error:
            raise CoremillError(f"The source model cannot be had. {error} Name it with `against`.") from error
        base, adapter = location.subfolder(BASE_FOLDER), location.subfolder(ADAPTER_FOLDER)
        named = [(None, None)] * 2 if against is None else [(base, None), (base, adapter)]
        router = _load_router(location.folder / ROUTER_FILE)
        return RoutedSource(location.name, router, dict(zip(ROUTES, named, strict=True)))

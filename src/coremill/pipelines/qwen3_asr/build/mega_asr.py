"""Read Mega-ASR's release: Qwen3-ASR, a LoRA adapter for degraded sound, and a router that says when it applies."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coremill.builder.checkpoint import Weights
from coremill.builder.checkpoint.adapter_scales import PEFT_PREFIX, AdapterScales, read_alpha
from coremill.builder.checkpoint.config import Config
from coremill.builder.graph import Tensor
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.decoder import Layer
from coremill.builder.layers.encoder_block import EncoderBlock, additive_mask, run_blocks, with_positions
from coremill.builder.layers.linear import Linear, to_rows
from coremill.builder.layers.mlp import Mlp, gelu
from coremill.builder.layers.network import DeclareInput, Windowed
from coremill.builder.readers import BlockNames, read_encoder_blocks, read_layer_norm, read_linear
from coremill.builder.reading import Release, Route, Variant
from coremill.errors import CoremillError
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.safetensors_file import open_safetensors, plain_name
from coremill.pipelines.qwen3_asr.recipe import (
    ADAPTER_FOLDER,
    BASE_FOLDER,
    ROUTER,
    ROUTER_FEATURES,
    ROUTER_FILE,
    ROUTER_HEADS,
    ROUTES,
    THRESHOLD,
    RouterRecipe,
)
from coremill.utils.hub import Location

_EPSILON = 1e-5
_LONGEST_TIMESCALE = 1e4
_WINDOWS = (1024, 4096, 16384)  # frames. G6: the last is the longest axis that every Neural Engine takes
_NAMES = BlockNames(("norm1", "norm2"), ("linear1", "linear2"), qkv=("self_attn.in_proj",))

BLOCKS_FILE = "mega_lora_blocks.json"


def _positions(stored: LazyTensor, steps: int) -> LazyTensor:
    """Return the stored position table, extended to `steps` rows by the formula that made it."""
    _, length, width = stored.shape

    def read_rows(start: int, stop: int) -> Array:
        frequencies = _LONGEST_TIMESCALE ** -(np.arange(0, width, 2) / width)
        angles = np.outer(np.arange(length, max(length, steps)), frequencies)
        later = np.stack([np.sin(angles), np.cos(angles)], 2).reshape(-1, width)
        return np.vstack([stored.floats()[0], later], dtype=np.float32)[start:stop]

    return LazyTensor(f"{stored.name} (extended)", (steps, width), read_rows)


@dataclass(frozen=True)
class QualityClassifier:
    """The router's network, which gives the probabilities that a recording is clean and that it is degraded."""

    convolutions: tuple[Conv1d, ...]
    positions: LazyTensor
    blocks: tuple[EncoderBlock, ...]
    norm: Layer
    query: Linear
    classify: Layer

    def __call__(self, given: DeclareInput, frames: int) -> dict[str, Tensor]:
        x = given("features", (1, self.convolutions[0].weight.shape[1], 1, frames))
        valid = given("valid", (1, 1, 1, frames))
        for convolution in self.convolutions:  # padding must be the zeros that lie past a clip's end
            x = gelu(convolution(x * valid))
            valid = valid.reshape(1, 1, -1, 2).slice(3, 0, 1).reshape(1, 1, 1, -1)
        mask, (_, width, _, steps) = additive_mask(valid), x.shape
        x = self.norm(run_blocks(self.blocks, with_positions(x, _positions(self.positions, steps)), mask))
        shares = (self.query(x) + mask).apply("softmax", axis=-1)
        pooled = x.reshape(1, 1, width, steps).matmul(shares, transpose_y=True).reshape(1, width, 1, 1)
        return {"probabilities": to_rows(self.classify(pooled)).reshape(1, -1).apply("softmax", axis=-1)}


def _sizes(weights: Weights, name: str, rank: int) -> tuple[int, ...]:
    shape = weights.peek(name).shape
    if len(shape) != rank:
        raise CoremillError(f"{weights.source}: tensor {name} has shape {list(shape)}. Download it again.")
    return shape


def _read_convolution(weights: Weights, index: int, rows: int, channels: int) -> Conv1d:
    """Read a convolution, and fold in the batch norm that follows it."""
    own, norm = weights / index, weights / (index + 1)
    weight, bias = own.take("weight", rows, channels, 3), own.take("bias", rows)
    gain, shift, mean, variance = (
        norm.take(name, rows).floats() for name in ("weight", "bias", "running_mean", "running_var")
    )
    norm.ignore("num_batches_tracked")
    gain /= np.sqrt(variance + _EPSILON)
    return Conv1d(
        LazyTensor.of(f"{weight.name} (normalised)", weight.floats() * gain[:, None, None]),
        LazyTensor.of(f"{bias.name} (normalised)", (bias.floats() - mean) * gain + shift),
        stride=2,
    )


def _read_router(weights: Weights) -> Windowed:
    """Read the router. Its sizes come from the tensors, as the file's own config is reported to be wrong."""
    narrow, bands, _ = _sizes(weights, "frontend.conv.0.weight", 3)
    inner, width = _sizes(weights, "transformer.layers.0.linear1.weight", 2)
    hidden, length = _sizes(weights, "classifier.0.weight", 2)[0], _sizes(weights, "pos_encoder.pe", 3)[1]
    if width % ROUTER_HEADS:
        raise CoremillError(f"{weights.source} is {width} wide, which {ROUTER_HEADS} heads do not divide.")
    classifier = QualityClassifier(
        (
            _read_convolution(weights / "frontend.conv", 0, narrow, bands),
            _read_convolution(weights / "frontend.conv", 4, width, narrow),
        ),
        weights.take("pos_encoder.pe", 1, length, width),
        read_encoder_blocks(
            weights / "transformer.layers",
            _NAMES,
            count=1,
            hidden_size=width,
            intermediate_size=inner,
            num_heads=ROUTER_HEADS,
            activation=gelu,
            epsilon=_EPSILON,
        ),
        read_layer_norm(weights / "transformer.norm", width, _EPSILON),
        read_linear(weights / "pooling.query", 1, width, True),
        Mlp(
            read_linear(weights / "classifier.0", hidden, width, True),
            read_linear(weights / "classifier.3", len(ROUTES), hidden, True),
            gelu,
        ),
    )
    weights.check_no_unused()
    recipe = RouterRecipe(_WINDOWS, bands, ROUTER_FEATURES, THRESHOLD)
    return Windowed(ROUTER, recipe, classifier, (), DataType.FP32)


def _release(location: Location) -> Release | None:
    path = location.folder / ROUTER_FILE
    if not path.exists():
        return None
    tensors = {name.replace("in_proj_", "in_proj."): each for name, each in open_safetensors(path).items()}
    router = _read_router(Weights(tensors, str(path), described_by="architecture"))
    base = Route(location.subfolder(BASE_FOLDER))
    adapted = replace(base, adapter=location.subfolder(ADAPTER_FOLDER))
    return Release("mega_asr", router, dict(zip(ROUTES, (base, adapted), strict=True)))


VARIANT = Variant((), files=(ROUTER_FILE,), release=_release)


class _BlockScales(AdapterScales):
    def __init__(self, config: Config, modules: Collection[str]) -> None:
        super().__init__(config)
        self._blocks_file = config.file.with_name(BLOCKS_FILE)
        self._blocks: dict[str, list[Config]] = {}
        listed = Config.read(self._blocks_file).values if self._blocks_file.exists() else {}
        for name, blocks in listed.items():
            exact = [module for module in modules if self.spellings(module)[0] == self.spellings(name)[0]]
            alike = [module for module in modules if plain_name(module) == plain_name(name)]
            if not alike:
                raise CoremillError(
                    f"{self._blocks_file} lists {name}, for which the adapter has no tensors. Download both again."
                )
            for module in exact or [module for module in alike if module not in self._blocks]:
                self._blocks[module] = self._read_blocks(name, blocks)

    def _read_blocks(self, name: str, blocks: Any) -> list[Config]:
        if not (isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)):
            raise CoremillError(f"{self._blocks_file}: {name} must be a list of objects. Download it again.")
        return [Config(block, self._blocks_file, f"{name}[{number}].") for number, block in enumerate(blocks)]

    def spellings(self, module: str) -> list[str]:
        """Return a module's name in the trained model, and in Mega-ASR's loader."""
        (name,) = super().spellings(module)
        return [name, re.sub(r"^thinker\.layers\.", "thinker.model.layers.", name)]

    def by_rank(self, module: str, rank: int) -> Array:
        if not self._blocks.get(module):
            return super().by_rank(module, rank)
        scales = np.zeros(rank, np.float32)
        for block in self._blocks[module]:
            start = block.integer("start")
            end = block.integer("end", least=start + 1)
            if end > rank:
                raise CoremillError(
                    f"{block.describe('end')} is {end}, but that module's rank is only {rank}."
                )
            own_rank = block.size("rank", end - start)
            scales[start:end] += read_alpha(block, "alpha", own_rank) / own_rank
        return scales


def scales_for(config: Config, modules: Collection[str]) -> AdapterScales | None:
    """Return the LoRA scales of Mega-ASR's adapter, or None for any other. `modules` are the names in its keys."""
    is_named_so = any(module.removeprefix(PEFT_PREFIX).startswith("thinker.layers.") for module in modules)
    has_blocks = config.file.with_name(BLOCKS_FILE).exists()
    return _BlockScales(config, modules) if is_named_so or has_blocks else None

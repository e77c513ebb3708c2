"""Merge a LoRA adapter into a checkpoint's tensors, as their rows are read."""

import math
import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from coremill.builder.checkpoint import mlx
from coremill.builder.checkpoint.adapter_scales import AdapterScales
from coremill.builder.checkpoint.config import Config
from coremill.builder.checkpoint.weights import Naming, Weights
from coremill.errors import CoremillError
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.safetensors_file import open_safetensors
from coremill.formats.tensors.torch_file import open_torch_file
from coremill.formats.tokenizer import TOKENIZER_NAME, chat_template
from coremill.registry import all_hooks
from coremill.utils.files import PathLike
from coremill.utils.hub import Location, locate

_VOCABULARY = (TOKENIZER_NAME, "vocab.json", "merges.txt")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
TEXT_FILES = (*_VOCABULARY, *_SETTINGS, *_TEMPLATES, "generation_config.json")

_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES: dict[str, Callable[[Path], Mapping[str, LazyTensor]]] = {
    "adapter_model.safetensors": open_safetensors,
    "adapter_model.bin": open_torch_file,
    mlx.WEIGHT_FILE: mlx.open_factors,
}
_NOT_PLAIN_LORA = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on each factor",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "an adapter that tokens switch on",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.(?!weight$|bias$)\w+)?(?:\.weight)?"
)
_WRAPPED = re.compile(r"\.(?:base_layer|modules_to_save(?:\.\w+)?)(?=\.\w+$)")
_HEAD = "lm_head.weight"
_EMBEDDINGS = "embed_tokens.weight"

Delta = Callable[[int, int], Array]  # what to add to a range of rows, each flattened


class TextFiles:
    """A `folder` of the checkpoint's small files, overlaid with the adapter's. It lasts as long as this object."""

    def __init__(self, base: Path, adapter: Path | None) -> None:
        self.folder = base
        own = [name for name in TEXT_FILES if adapter and (adapter / name).is_file()]
        if adapter is None or not own:
            return
        self.folder = Path(tempfile.mkdtemp(prefix="coremill-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        replaced = {*own, *_TEMPLATES, *(_VOCABULARY if set(own) & set(_VOCABULARY) else ())}
        if "tokenizer_config.json" in own:
            replaced |= set(_SETTINGS)
        kept = [path for path in base.iterdir() if path.is_file() and path.name not in replaced]
        for path in (*kept, *(adapter / name for name in own if name not in _TEMPLATES)):
            (self.folder / path.name).symlink_to(path)
        if (template := chat_template(adapter) or chat_template(base)) is not None:
            (self.folder / _TEMPLATES[0]).write_text(template, "utf-8")


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's folder, and its config in PEFT's terms."""

    location: Location
    config: Config


def locate_adapter(adapter: PathLike, revision: str | None = None) -> Adapter:
    """Find or download an adapter, and refuse any that is not plain LoRA."""
    location = locate(adapter, revision, ["*.json", *_WEIGHT_FILES, *TEXT_FILES], ["*/*"])
    if not (location.folder / _CONFIG_FILE).exists():
        raise CoremillError(
            f"{location.name} has no {_CONFIG_FILE}. Give the folder that PEFT or mlx-lm saved."
        )
    config = Config.read(location.folder / _CONFIG_FILE)
    if mlx.is_mlx(config):
        return Adapter(location, mlx.as_peft_config(config))
    config.choice("peft_type", ["LORA"], "LORA")
    for key, feature in _NOT_PLAIN_LORA.items():
        config.refuse(key, feature)
    if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        config.refuse("init_lora_weights", "a base model that training changed")
    return Adapter(location, config)


def _open_weights(location: Location) -> Weights:
    for name, opener in _WEIGHT_FILES.items():
        if (path := location.folder / name).exists():
            if not (tensors := opener(path)):
                raise CoremillError(f"{path} holds no tensors. Save the adapter again.")
            return Weights(tensors, str(path))
    raise CoremillError(f"{location.name} has no {' or '.join(_WEIGHT_FILES)}. Download it again.")


def _product(down: LazyTensor, up: LazyTensor, scales: Array) -> Delta:
    rank = len(scales)
    return lambda start, stop: (
        (up.read_rows(start, stop).reshape(-1, rank).astype(np.float32) * scales)
        @ down.floats().reshape(rank, -1)
    )


def _transposed_product(down: LazyTensor, up: LazyTensor, scales: Array) -> Delta:
    columns = cache(lambda: down.read().T)  # rows of the product need columns of this factor
    return lambda start, stop: (columns()[start:stop].astype(np.float32) * scales) @ up.floats().T


def _with_deltas(base: LazyTensor, deltas: list[Delta]) -> LazyTensor:
    def read_rows(start: int, stop: int) -> Array:
        rows = base.read_rows(start, stop).astype(np.float32)
        for delta in deltas:
            rows += delta(start, stop).reshape(rows.shape)
        return rows

    return LazyTensor(base.name, base.shape, read_rows)


class _Merge:
    def __init__(self, base: Weights, may_be_tied: bool, adapter: Adapter, naming: Naming) -> None:
        self._naming = naming
        self._adapter = adapter
        self._file = _open_weights(adapter.location)
        self._base = base
        self._tensors = dict(base.tensors)
        self._may_be_tied = may_be_tied
        self._deltas: dict[str, list[Delta]] = defaultdict(list)

    def _target(self, name: str, key: str) -> str:
        """Return the plain name of the base tensor that the adapter's `key` changes."""
        name = self._naming(name)
        if name in (_HEAD, _EMBEDDINGS) and _EMBEDDINGS in self._tensors and self._may_be_tied:
            # PEFT changes one end of a tied pair without the other, so the head needs a copy of its own.
            self._tensors.setdefault(_HEAD, replace(self._tensors[_EMBEDDINGS], name=_HEAD))
        if name in self._tensors:
            return name
        raise CoremillError(
            f"{self._file.source}: tensor {key} matches nothing in {self._base.source}. "
            "Give the model that the adapter was trained on."
        )

    def _require_fit(self, fits: bool, key: str, target: str) -> None:
        if not fits:
            raise CoremillError(
                f"{self._file.source}: tensor {key} of shape {list(self._file.peek(key).shape)} does not fit "
                f"{target} of shape {list(self._tensors[target].shape)} in {self._base.source}. "
                "Give the model that the adapter was trained on."
            )

    def _take(self, key: str) -> LazyTensor:
        return self._file.take(key, *self._file.peek(key).shape)

    def _replace_whole(self, key: str) -> None:
        target, saved = self._target(_WRAPPED.sub("", key), key), self._take(key)
        self._require_fit(saved.shape == self._tensors[target].shape, key, target)
        self._tensors[target] = replace(saved, name=self._tensors[target].name)

    def _add_pair(self, module: str, keys: Mapping[str, str], scales: AdapterScales) -> None:
        first = next(iter(keys.values()))
        target = self._target(f"{module}.weight", first)
        if len(keys) != 2:
            raise CoremillError(
                f"{self._file.source}: {first} lacks its other factor. Save the adapter again."
            )
        down, up = self._take(keys["A"]), self._take(keys["B"])
        shape = self._tensors[target].shape
        rank = down.shape[0]
        rows = up.shape[0]
        columns = math.prod(down.shape[1:])
        transposed = ".lora_embedding_" in first or self._adapter.config.flag("fan_in_fan_out")
        wanted = (shape[0], math.prod(shape[1:]))[:: -1 if transposed else 1]
        self._require_fit(columns == wanted[1], keys["A"], target)
        self._require_fit(rows == wanted[0] and up.size == rows * rank, keys["B"], target)
        product = _transposed_product if transposed else _product
        self._deltas[target].append(product(down, up, scales.by_rank(module, rank)))

    def tensors(self) -> dict[str, LazyTensor]:
        pairs: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self._file.tensors:
            if not (factor := _FACTOR.fullmatch(key)):
                self._replace_whole(key)
            elif pairs[factor["module"]].setdefault(factor["side"], key) != key:
                raise CoremillError(f"{self._file.source} holds several adapters ({key}). Save one alone.")
        config = self._adapter.config
        own_scales = (read(config, pairs) for read in all_hooks("adapter_scales"))
        scales = next(filter(None, own_scales), AdapterScales(config))
        for module, keys in pairs.items():
            self._add_pair(module, keys, scales)
        readable = Weights(self._tensors, self._base.source)
        merged = {
            name: _with_deltas(readable.take(name, *self._tensors[name].shape), deltas)
            for name, deltas in self._deltas.items()
        }
        return {**self._tensors, **merged}


def merge_adapter(base: Weights, config: Config, adapter: Adapter, naming: Naming) -> Weights:
    """Return `base` with the adapter's low-rank updates, which are added as rows are read."""
    # mlx-lm keeps a tied pair as one matrix, so its change to the embedding is the head's too.
    may_be_tied = config.text_section().flag("tie_word_embeddings", True) and not mlx.is_mlx(adapter.config)
    return Weights(_Merge(base, may_be_tied, adapter, naming).tensors(), base.source)

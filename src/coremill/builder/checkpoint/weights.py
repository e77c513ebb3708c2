"""An open checkpoint: its config, and its tensors with a record of which were used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from coremill.builder.checkpoint.config import Config
from coremill.builder.options import ConvertOptions
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.tensors import LazyTensor
from coremill.formats.tensors.safetensors_file import DTYPES, StoredTensor, plain_name
from coremill.utils.hub import Location

Naming = Callable[[str], str]  # from a stored name to the one that an architecture asks for

_NEVER_NEEDED = ("*rotary_emb.inv_freq", "*rotary_pos_emb.inv_freq", "mtp.*")
_PLAIN_FLOATS = {DTYPES[name] for name in ("BF16", "F16", "F32", "F64")}


def by_plain_name(
    tensors: Mapping[str, LazyTensor], source: str, naming: Naming = plain_name
) -> dict[str, LazyTensor]:
    """Key the tensors by the names that architectures ask for, and refuse duplicates."""
    renamed: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        if (other := renamed.setdefault(naming(name), tensor)) is not tensor:
            raise CoremillError(f"{source} holds one tensor twice, as {other.name} and {name}. Remove one.")
    return renamed


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors by plain name, with a record of those used. `weights / "layers.0"` is a view of them."""

    tensors: Mapping[str, LazyTensor]
    source: str
    prefix: str = ""
    used: set[str] = field(default_factory=set)
    value_checks: list[Callable[[], None]] = field(default_factory=list)  # a dry run leaves these out
    described_by: str = "config.json"

    def __truediv__(self, part: str | int) -> Weights:
        return replace(self, prefix=f"{self.prefix}{part}.")

    def has(self, name: str) -> bool:
        """Return whether there is a tensor of this name."""
        return self.prefix + name in self.tensors

    def peek(self, name: str) -> LazyTensor:
        """Return a tensor without marking it as used. It still has to be taken or ignored."""
        if not self.has(name):
            raise CoremillError(
                f"{self.source} has no tensor {self.prefix}{name}, which its {self.described_by} calls for. "
                "Check that the config and the weights belong together, and that no file is missing."
            )
        return self.tensors[self.prefix + name]

    def take(self, name: str, *shape: int) -> LazyTensor:
        """Return a tensor, which must have `shape`, and mark it as used."""
        tensor = self.peek(name)
        if isinstance(tensor, StoredTensor) and tensor.dtype not in _PLAIN_FLOATS:
            raise UnsupportedError(
                f"{self.source}: tensor {tensor.name} is {tensor.dtype}, with no scales that coremill can "
                "read. Use the model's bf16 or fp16 release."
            )
        if tensor.shape != shape:
            raise CoremillError(
                f"{self.source}: tensor {tensor.name} has shape {list(tensor.shape)}, but {self.described_by} calls "
                f"for {list(shape)}. Check that the config and the weights belong together."
            )
        self.used.add(self.prefix + name)
        return tensor

    def ignore(self, *patterns: str) -> None:
        """Mark the tensors that match these glob patterns as used."""
        self.used.update(
            name for name in self.tensors if any(fnmatchcase(name, self.prefix + p) for p in patterns)
        )

    def check_no_unused(self) -> None:
        """Raise if any tensor was neither taken nor ignored."""
        self.ignore(*_NEVER_NEEDED)
        if unused := sorted(t.name for name, t in self.tensors.items() if name not in self.used):
            listed = ", ".join(unused[:5]) + (f" and {len(unused) - 5} more" if len(unused) > 5 else "")
            raise CoremillError(
                f"{self.source} holds tensors that its {self.described_by} does not explain: {listed}. "
                "Check that the config and the weights belong together."
            )


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint, from which an architecture reads a `Network`."""

    location: Location
    config: Config
    weights: Weights
    # The components' own checkpoints, by the option that names each.
    sources: Mapping[str, Location] = field(default_factory=dict)
    options: ConvertOptions = field(default_factory=ConvertOptions)  # those that the caller gave

    @property
    def folder(self) -> Path:
        """The checkpoint's local folder."""
        return self.location.folder

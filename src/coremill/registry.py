"""Find pipelines and their hooks by name, so that the core imports none of them."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from coremill.errors import UnsupportedError

BASE_PIPELINE = "text"  # that of a bundle with no recipe
_PACKAGE = "coremill.pipelines"


@dataclass(frozen=True)
class Pipeline:
    """All that the core knows of one pipeline. Its package holds one as `PIPELINE`.

    A hook is written as `"module:name"`, relative to the package, and is imported on first use. So running a
    bundle loads no builder, and only `verify` loads torch.

    Attributes:
        name: The package's name, by which a manifest refers to it.
        task: What its bundles do, for messages, such as "transcribes speech".
        bundle: The hook for its subclass of `Bundle`.
        methods: The methods that it adds to `Bundle`, each with what a bundle that lacks it "cannot" do.
        recipe: The hook for the type of its manifest's `recipe`.
        migrate: The hook that takes the JSON of a manifest in format 1 or 2, and updates what concerns it.
        describe: The hook that stores in any manifest what hosts would otherwise work out from the bundle's files.
        architectures: By `model_type`, the hook that reads a `Checkpoint` into a `Network`.
        variant: The hook for its `Variant`, which adds to another architecture.
        adapter_scales: The hook that reads its own kind of LoRA adapter, and returns None for any other.
        layouts: By name, the hook for each `Layout`.
        samples: The hook for its `Samples`, on which it is calibrated.
        families: The hook for the `Family` objects with which `verify` checks it.
        probe: The hook that gives `doctor` vectors to compare, if it generates no tokens.
        predicts_text: Whether `evaluate` can score it.
    """

    name: str
    task: str
    bundle: str
    methods: Mapping[str, str] = field(default_factory=dict)
    recipe: str | None = None
    migrate: str | None = None
    describe: str | None = None
    architectures: Mapping[str, str] = field(default_factory=dict)
    variant: str | None = None
    adapter_scales: str | None = None
    layouts: Mapping[str, str] = field(default_factory=dict)
    samples: str | None = None
    families: str | None = None
    probe: str | None = None
    predicts_text: bool = False

    def load(self, hook: str | None) -> Any:
        """Import what a hook names. Returns None for a hook that is not set."""
        return pkgutil.resolve_name(f"{_PACKAGE}.{self.name}.{hook}") if hook else None


@cache
def all_pipelines() -> dict[str, Pipeline]:
    """Return every pipeline, by name."""
    folders = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return {each.name: importlib.import_module(f"{_PACKAGE}.{each.name}").PIPELINE for each in folders}


def find_pipeline(name: str) -> Pipeline:
    """Return the pipeline that a manifest names."""
    if name not in all_pipelines():
        raise UnsupportedError(f"This coremill has no pipeline {name!r}. Upgrade coremill.")
    return all_pipelines()[name]


def all_hooks(name: str) -> Iterator[Any]:
    """Yield the hook `name` of each pipeline that has one."""
    for pipeline in all_pipelines().values():
        if hook := getattr(pipeline, name):
            yield pipeline.load(hook)


def owners(table: str) -> dict[str, Pipeline]:
    """Return the pipeline that owns each of the "architectures" or "layouts", in alphabetical order."""
    found = {key: pipeline for pipeline in all_pipelines().values() for key in getattr(pipeline, table)}
    return dict(sorted(found.items()))

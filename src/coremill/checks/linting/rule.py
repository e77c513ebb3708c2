"""What a rule is: a small function that yields the places that break it, and its description."""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from coremill.formats.mil import Operation, Variable
from coremill.formats.mil.views import FunctionView, PackageView

COREMLTOOLS = "apple/coremltools"
GUIDE = "apple/coremltools:docs-guides/source/"
CONVERTER = "apple/coremltools:coremltools/converters/mil/"
PASSES = CONVERTER + "mil/passes/defs/"
TORCH_OPS = CONVERTER + "frontend/torch/ops.py"
APPLE_RULES = "apple/coreai-models:skills/skills/model-authoring/references/neural_engine_rules.md"
ANEMLL = "Anemll/Anemll:"
ANEMLL_NOTES = ANEMLL + "docs/RELEASE_NOTES_0.3.5.md"
FORGE = "Anemll/anemll-forge:"
FORGE_CHUNK = FORGE + "scripts/qwen38_ane_chunk.py"
COREML_LLM = "john-rocky/CoreML-LLM:docs/"
SILICON = "john-rocky/coreai-model-zoo:knowledge/ane-silicon-reference.md"
COREMLMODELS = "0seba/coremlmodels:"
MOBIUS = "FluidInference/mobius:models/"
MOBIUS_ASR = MOBIUS + "stt/qwen3-asr-0.6b/coreml/QWEN3_ASR_COREML.md"
EXECUTORCH = "pytorch/executorch"
EXECUTORCH_LLAMA = EXECUTORCH + ":examples/apple/coreml/llama/"

Level = Literal["error", "warning", "info"]
LEVELS: tuple[Level, ...] = ("error", "warning", "info")

Hit = tuple[Operation | Variable, str]  # the op or port, and a phrase that follows its name
Hits = Iterator[Hit]
PackageHit = tuple[FunctionView, Operation | Variable | None, str]
PackageHits = Iterator[PackageHit]
Check = Callable[[PackageView], Iterable[PackageHit]]


class Evidence(enum.Enum):
    """A kind of source that a rule rests on."""

    APPLE = "Apple's documentation or source for Core ML"
    APPLE_CORE_AI = "Apple's guidance for Core AI, another compiler for the same chip"
    SEVERAL = "measured on devices by several others"
    ONE = "measured on a device by one other project"
    HEARSAY = "second-hand reports"
    INFERRED = "our inference"


@dataclass(frozen=True)
class Rule:
    """A lint rule: its description and its check. A source is `owner/repo:path` or `owner/repo#issue` on GitHub."""

    id: str
    level: Level
    title: str
    effect: str
    cure: str
    evidence: tuple[Evidence, ...]
    sources: tuple[str, ...]
    check: Check

    @property
    def evidence_text(self) -> str:
        """The kinds of evidence, as one phrase."""
        return "; ".join(each.value for each in self.evidence)


REGISTERED: list[Rule] = []


def rule(
    id: str, level: Level, title: str, *, effect: str, cure: str, evidence: list[Evidence], sources: list[str]
) -> Callable[[Check], Rule]:
    """Return a decorator that makes a rule of a check, and adds it to `REGISTERED`."""

    def register(check: Check) -> Rule:
        REGISTERED.append(Rule(id, level, title, effect, cure, tuple(evidence), tuple(sources), check))
        return REGISTERED[-1]

    return register


def each_function(check: Callable[[FunctionView], Iterable[Hit]]) -> Check:
    """Make a check of a whole package from a check of one function."""
    return lambda package: ((view, *hit) for view in package.functions for hit in check(view))

"""The manifest's structure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from coremill.errors import CoremillError, WrongTaskError
from coremill.formats.manifest.recipes import Folder, Recipe
from coremill.formats.manifest.roles import ArgmaxIndex, Given, Memory, NewRows, Result, Role
from coremill.registry import BASE_PIPELINE

FORMAT_VERSION = 3
MAX_CONTEXT = 1 << 18
EMBEDDINGS = "embeddings"  # the table behind the `embeddings` role
_LOSS_WORDS = ((0.02, "slight"), (0.1, "moderate"), (0.3, "large"))  # by the most KL divergence

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTEXT)]
Index = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]
PortType = Literal["fp16", "fp32", "int32"]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of the manifest's structs: frozen, and saved without defaults."""


class Port(Record, frozen=True):
    """An input or output of a function, and the role that tells a host what it means."""

    name: str
    type: PortType
    shape: tuple[Size, ...]
    role: Role
    other_shapes: tuple[tuple[Size, ...], ...] = ()  # enumerated shapes, for plans with other token counts

    def shape_holding(self, size: int) -> tuple[int, ...] | None:
        """Return the port's shape that has `size` elements, or None."""
        return next((shape for shape in (self.shape, *self.other_shapes) if math.prod(shape) == size), None)


class StateEntry(Record, frozen=True):
    """A Core ML state that a function reads and writes."""

    name: str
    shape: tuple[Size, ...]


class FunctionEntry(Record, frozen=True):
    """The interface of one function in a package."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[StateEntry, ...] = ()


class PackageEntry(Record, frozen=True):
    """A Core ML package, by its path in the bundle, and its functions."""

    path: str
    functions: tuple[FunctionEntry, ...]


class Call(Record, frozen=True):
    """A call of one function of one package."""

    package: str
    function: str


class Plan(Record, frozen=True):
    """The calls of one step. A `whole_prompt` plan takes no padding, and only an empty cache.

    A `full_blocks` plan takes no padding either, so the tokens that are left over go through `decode`.

    `context` is the longest sequence that it serves, and `caches` the slots of each KV cache that it uses,
    by a state's name or a `memory` role's key. The slots are a cache's last axis but one. A plan with a
    `phase` stands in for the plan of that name, while the sequence is short enough.
    """

    tokens: Length
    calls: tuple[Call, ...]
    whole_prompt: bool = False
    context: Length | None = None
    caches: dict[str, Size] = {}
    phase: str | None = None
    full_blocks: bool = False


class TablePiece(Record, frozen=True):
    """Table rows that are stored in a package's weights. An offset is that of a blob's record in its `weight.bin`.

    A value is the stored one, or with `palettes` the entry that it names in the palette of its `group` of rows.
    The scales multiply it. Palettes and scales have the bundle's precision.
    """

    package: str
    rows: Size
    type: Literal["fp16", "fp32", "int8", "uint1", "uint2", "uint3", "uint4", "uint6", "uint8"]
    values: int
    palettes: int | None = None
    group: Size = 1
    row_scales: int | None = None
    column_scales: int | None = None

    def __post_init__(self) -> None:
        if (self.palettes is not None) != self.type.startswith("uint"):
            raise ValueError("a piece has palettes if its type is unsigned, and only then")
        if min(self.values, self.palettes or 0, self.row_scales or 0, self.column_scales or 0) < 0:
            raise ValueError("an offset is negative")


class TableEntry(Record, frozen=True, kw_only=True):
    """A look-up table, in a safetensors file or in `pieces`. With `bits`, it is codes with `.scales` and `.biases`."""

    file: str = ""
    key: str = ""
    shape: tuple[Size, Size]
    scale: float = 1.0
    bits: Annotated[int, msgspec.Meta(ge=1, le=8)] | None = None
    pieces: tuple[TablePiece, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.file) == bool(self.pieces):
            raise ValueError("a table needs a file or pieces, and not both")


class ComponentSource(Record, frozen=True):
    """The checkpoint of a component that came from outside the main one."""

    model: str
    revision: str | None = None
    license: str | None = None


class Source(Record, frozen=True):
    """The checkpoint that a bundle was converted from."""

    model: str
    architecture: str
    revision: str | None = None
    adapter: str | None = None
    license: str | None = None
    # Other checkpoints, by the option of `convert` that named each.
    components: dict[str, ComponentSource] = {}


class SamplingDefaults(Record, frozen=True):
    """The sampling settings that the model's makers recommend. A host uses them only when it is asked to."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class TextProbe(Record, frozen=True):
    """A text, its ids with nothing added, and their decoding with special tokens."""

    name: str
    text: str
    ids: tuple[Index, ...]
    decoded: str


class ConversationProbe(Record, frozen=True):
    """The chat template's variables, and the ids of what it renders for them."""

    name: str
    variables: str  # a JSON object as text, since many decoders lose the order of its members
    ids: tuple[Index, ...]


class PromptTest(Record, frozen=True):
    """Reference ids with which a host checks its tokenizer and its rendering of the chat template."""

    date: str  # what `strftime_now` formats, in ISO 8601 with no zone
    texts: tuple[TextProbe, ...]
    conversations: tuple[ConversationProbe, ...]


class TextSettings(Record, frozen=True):
    """The tokenizer, chat template and special tokens."""

    tokenizer: str | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # the template's variables, such as bos_token
    start_id: int | None = None
    end_ids: tuple[int, ...] = ()
    sampling: SamplingDefaults = SamplingDefaults()
    call_format: str | None = None  # how the model writes tool calls
    thinking_format: str | None = None
    template_ids: tuple[Index, ...] | None = None  # added tokens that a user's text must not spell
    prompt_test: PromptTest | None = None


class CompressedEntry(Record, frozen=True):
    """A compressed weight. Its op's name ends in `label`, and its scaling ops' in `label_rows` and `label_columns`."""

    label: str
    source: str
    source_rows: Size  # of the checkpoint's tensor
    rows: tuple[tuple[int, int], ...]  # the runs of those that this weight holds
    error: float  # RMS, as a share of the source's RMS
    is_table: bool = False  # an embedding, and not a projection
    rotated: Literal["inputs", "outputs"] | None = None  # rotated inputs also hold the gain of their norm


class CompressionSettings(Record, frozen=True):
    """What was compressed, and how. Only `verify` needs it."""

    weights: tuple[CompressedEntry, ...] = ()
    tables: tuple[str, ...] = ()  # those that were quantised here, and not by the source
    rotated: bool = False  # whether the residual stream is rotated (QuaRot)


class Settings(Record, frozen=True):
    """What `verify` needs in order to compare the bundle's values with the source's."""

    compression: CompressionSettings | None = None
    layer_output_scales: tuple[float, ...] = ()
    memory_scales: dict[str, float] = {}


class FileEntry(Record, frozen=True):
    """The size and hash of a file in the bundle."""

    size: int
    sha256: str


class SelfTest(Record, frozen=True):
    """Reference logits with which a host checks a device.

    `ids[:start]` go through prefill, and the rest through decode. Row i is about the logits after `ids[start + i]`.
    It passes if all logits are finite, and in each row the RMS error over `top_ids` is at most `tolerance`.
    """

    ids: tuple[Index, ...]
    start: Index
    top_ids: tuple[tuple[Index, ...], ...]
    top_logits: tuple[tuple[float, ...], ...]
    tolerance: Annotated[float, msgspec.Meta(gt=0)]

    def __post_init__(self) -> None:
        rows = len(self.ids) - self.start
        widths = {len(row) for row in (*self.top_ids, *self.top_logits)}
        if not len(self.top_ids) == len(self.top_logits) == rows or len(widths) != 1 or 0 in widths:
            raise ValueError("top_ids and top_logits need a row for each id from start on, all of one length")


class MemoryEntry(Record, frozen=True):
    """The bytes that a bundle needs at one length of its context, by arithmetic on its weights and caches.

    `least` holds each weight once, and `most` a copy for each loaded function, as others report of devices. Both
    include `cache`, and neither Core ML's own working memory.
    """

    context: Length
    cache: int
    least: int
    most: int


class StepSize(Record, frozen=True):
    """The weights and bytes that a decode step reads at the shortest length, for a host to report beside its speed.

    `attention_bytes` counts keys and values once for each query head, as published measurements of devices do.
    """

    layer_weights: int
    head_weights: int
    layer_bytes: int
    head_bytes: int
    attention_bytes: int


@dataclass(frozen=True)
class Loss:
    """How far compression moved a model from its source, on a short sample that was not used to calibrate it.

    A model that predicts tokens has `kl`, in nats a token, and `top1`, the share of positions with the same best
    token. Any other has the mean `cosine` of its final hidden states.
    """

    tokens: int
    kl: float | None = None
    top1: float | None = None
    cosine: float | None = None

    def describe(self) -> str:
        """Return the figures in words, with what they mean for a user."""
        sample = f"on a built-in sample of {self.tokens:,} tokens"
        if self.kl is None:
            return f"a mean cosine of {self.cosine} with the source's final hidden states, {sample}"
        size = next((word for most, word in _LOSS_WORDS if self.kl <= most), "severe")
        agreement = f", with the same best token {self.top1:.0%} of the time" if self.top1 is not None else ""
        return f"{size}. KL divergence {self.kl:.2g} from the source{agreement}, {sample}"


class Manifest(Record, frozen=True, kw_only=True):
    """The contents of `coremill.json`. One that was read keeps the `format_version` that it was stored in."""

    format_version: int
    created_by: str
    pipeline: str
    layout: str
    source: Source
    precision: Literal["fp16", "fp32"]
    context: Length
    vocabulary: Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]  # 0 for a bundle with no decoder
    text: TextSettings
    plans: dict[str, Plan]
    tables: dict[str, TableEntry]
    packages: tuple[PackageEntry, ...]
    recipe: Any = None  # of the pipeline's own type
    routes: tuple[Folder, ...] = ()  # the folders of the bundles that this one holds
    settings: Settings = msgspec.field(default_factory=Settings)
    options: dict[str, bool | int | float | str] = {}  # those of `convert` that shaped the bundle
    files: dict[str, FileEntry] = {}  # all that was written but the manifest, by path
    self_test: SelfTest | None = None
    memory: tuple[MemoryEntry, ...] = ()  # for each length of the context, shortest first
    step_size: StepSize | None = None
    loss: Loss | None = None  # None if nothing is compressed, or it was not measured

    def __post_init__(self) -> None:
        test = self.self_test
        if test and max(max(row) for row in (test.ids, *test.top_ids)) >= self.vocabulary:
            raise ValueError("self_test has an id outside the vocabulary")

    def with_recipe(self, recipe: Recipe | None) -> "Manifest":
        """Return the manifest with `recipe`, and with the pipeline that this belongs to."""
        return replace(self, pipeline=recipe.pipeline if recipe else BASE_PIPELINE, recipe=recipe)

    def plan(self, name: str) -> Plan:
        """Return a plan that the recipe names."""
        if name not in self.plans:
            raise CoremillError(
                f"The manifest's recipe needs the plan {name}, which it lacks. Convert again."
            )
        return self.plans[name]

    def function(self, call: Call) -> FunctionEntry:
        """Return the function that a call names."""
        for package in self.packages:
            for function in package.functions:
                if (package.path, function.name) == (call.package, call.function):
                    return function
        raise CoremillError(
            f"The manifest calls {call.function} of {call.package} but does not list it. Convert the model again."
        )

    def inputs(self, plan: str) -> Iterator[Port]:
        """Yield the inputs of all of a plan's calls."""
        for call in self.plans[plan].calls:
            yield from self.function(call).inputs

    def outputs(self, plan: str) -> Iterator[Port]:
        """Yield the outputs of all of a plan's calls."""
        for call in self.plans[plan].calls:
            yield from self.function(call).outputs

    @property
    def table_files(self) -> list[str]:
        """The safetensors files that hold tables."""
        return list(dict.fromkeys(table.file for table in self.tables.values() if table.file))

    def context_of(self, plan: str) -> int:
        """Return the longest sequence that a plan serves."""
        return self.plans[plan].context or self.context

    @property
    def encoder_plan(self) -> str | None:
        """The plan whose results the decoder attends over, if it cannot run on tokens alone."""
        inputs = self.inputs("decode") if "decode" in self.plans else ()
        wanted = {Result(port.role.key) for port in inputs if isinstance(port.role, Given)}
        plans = (name for name in self.plans if any(port.role in wanted for port in self.outputs(name)))
        return next(plans, None) if wanted else None

    def plans_of(self, phase: str) -> list[str]:
        """Return the plans of a phase, one for each length of the context ladder, shortest first."""
        return sorted(
            (name for name, plan in self.plans.items() if (plan.phase or name) == phase), key=self.context_of
        )

    @property
    def ladder_phases(self) -> set[str]:
        """The phases that have plans for several context lengths."""
        return {plan.phase for plan in self.plans.values() if plan.phase}

    @property
    def rings(self) -> dict[str, int]:
        """The slots of each KV cache that is shorter than the context, and so keeps only the latest rows."""
        caches = self.plans["decode"].caches if "decode" in self.plans else {}
        return {key: slots for key, slots in caches.items() if slots < self.context_of("decode")}

    @property
    def is_greedy_only(self) -> bool:
        """Whether the head gives its argmax, and no logits."""
        outputs = self.outputs("decode") if "decode" in self.plans else ()
        return any(isinstance(port.role, ArgmaxIndex) for port in outputs)

    def require_logits(self, subject: str) -> None:
        """Refuse `subject`, such as an option or a function, if the bundle decodes only greedily."""
        if self.is_greedy_only:
            raise WrongTaskError(
                f"{subject} needs logits, but this bundle's head gives only their argmax, so it can only generate "
                "greedily. Use a bundle with a whole head, as `convert()` makes."
            )

    def cannot(self, purpose: str) -> WrongTaskError:
        """Return the error for a task that this bundle cannot do."""
        if self.routes:
            return WrongTaskError(
                f"This bundle cannot {purpose}: it only transcribes. Open one of its models, in the folder "
                f"{' or '.join(self.routes)}."
            )
        return WrongTaskError(
            f"This bundle cannot {purpose}: it holds a {self.source.architecture} model in the "
            f"{self.layout} layout. Convert a model that is made for that."
        )

    def with_cache_lengths(self) -> "Manifest":
        """Return the manifest with each plan's `caches` filled in from its ports and states, if it states none."""
        appended = {p.role.key for n in self.plans for p in self.outputs(n) if isinstance(p.role, NewRows)}

        def stated(name: str, plan: Plan) -> Plan:
            shapes = {state.name: state.shape for call in plan.calls for state in self.function(call).states}
            for port in (*self.inputs(name), *self.outputs(name)):
                if isinstance(port.role, Memory) and port.role.key in appended:
                    shapes[port.role.key] = port.shape
            caches = plan.caches or {key: shape[-2] for key, shape in shapes.items() if len(shape) > 1}
            return replace(plan, context=self.context_of(name), caches=caches) if caches else plan

        return replace(self, plans={name: stated(name, plan) for name, plan in self.plans.items()})

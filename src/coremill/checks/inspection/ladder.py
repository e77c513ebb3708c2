"""What each length of a context ladder costs, by arithmetic."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from coremill.formats.coreml.blobs import belongs_in_blob
from coremill.formats.manifest import Call, Manifest, roles
from coremill.formats.manifest.schema import MemoryEntry, StepSize
from coremill.formats.mil import Constant, DataType, Function, Operation, Program
from coremill.formats.mil.views import FunctionView, argument, layer_of, layers_in


@dataclass(frozen=True)
class LadderStep:
    """The cost of one context length."""

    context: int
    cache_bytes: int  # of its states, and of the arrays that the host keeps
    multiply_adds: int  # for one decode step, in projections and attention
    least_memory_bytes: int  # the cache, and each weight once
    most_memory_bytes: int  # if each loaded function holds its own weights (Q10)
    # What one decode step reads: the layers' matrices, the head's, and the cache with any encoder's keys and values.
    layer_bytes: int
    head_bytes: int
    attention_bytes: int

    @property
    def bytes_read(self) -> int:
        """All that one decode step reads."""
        return self.layer_bytes + self.head_bytes + self.attention_bytes


def _multiply_adds(operation: Operation) -> int:
    if (
        operation.type not in ("conv", "linear", "matmul")
        or not (result := operation.outputs[0].type).is_static
    ):
        return 0
    if operation.type != "matmul":
        return result.size * math.prod(operation.inputs["weight"][0].type.static_shape[1:])
    flags = operation.inputs.get("transpose_x", ())
    is_transposed = any(flag.array() for flag in flags if isinstance(flag, Constant))
    return result.size * operation.inputs["x"][0].type.static_shape[-1 - is_transposed]


def _functions(programs: Mapping[str, Program], calls: Iterable[Call]) -> list[Function]:
    return list(filter(None, (programs[call.package].functions.get(call.function) for call in calls)))


def _step_size(manifest: Manifest, programs: Mapping[str, Program], plan: str) -> StepSize:
    weights, sizes, products = [0, 0], [0, 0], 0  # the layers', and the head's
    for call in manifest.plans[plan].calls:
        entry = manifest.function(call)
        has_head = any(isinstance(port.role, roles.Logits | roles.ArgmaxIndex) for port in entry.outputs)
        for function in _functions(programs, [call]):
            view = FunctionView(function)
            # Another tool's package for a whole model names no layer, so its head cannot be told from them.
            has_head = has_head and (not entry.states or bool(layers_in(function)))
            for operation in view.of_type("conv", "linear", "matmul"):
                parts = {part for step in view.decompression(operation) for part in step.arguments()}
                parts -= {argument(operation, "bias")}
                stored = (part for part in parts if isinstance(part, Constant) and belongs_in_blob(part))
                is_head = has_head and layer_of(operation) is None
                sizes[is_head] += sum(part.type.byte_count for part in stored)
                if weight := argument(operation, "weight"):
                    weights[is_head] += weight.type.size
                else:
                    products += _multiply_adds(operation)
    return StepSize(weights[0], weights[1], sizes[0], sizes[1], 2 * products // manifest.plans[plan].tokens)


def shortest_step(manifest: Manifest, programs: Mapping[str, Program]) -> StepSize | None:
    """Return the manifest's `step_size`. A bundle that decodes nothing has none."""
    return next((_step_size(manifest, programs, name) for name in manifest.plans_of("decode")), None)


def _port_bytes(manifest: Manifest, plan: str, kind: type) -> int:
    ports = {port.role: port for port in manifest.inputs(plan) if isinstance(port.role, kind)}
    return sum(math.prod(port.shape) * DataType(port.type).bits // 8 for port in ports.values())


def _memory(manifest: Manifest, programs: Mapping[str, Program], context: int, cache: int) -> MemoryEntry:
    ladders = manifest.ladder_phases
    loaded = {
        call
        for name, plan in manifest.plans.items()
        if (phase := plan.phase or name) != "score"  # only `eval` loads that
        and (phase not in ladders or manifest.context_of(name) == context)
        for call in plan.calls
    }
    weights = [[*filter(belongs_in_blob, function.constants())] for function in _functions(programs, loaded)]
    sizes = {weight: weight.type.byte_count for each in weights for weight in each}
    copies = sum(sizes[weight] for each in weights for weight in each)
    return MemoryEntry(context, cache, sum(sizes.values()) + cache, copies + cache)


def ladder_steps(manifest: Manifest, programs: Mapping[str, Program]) -> list[LadderStep]:
    """Return the cost of each context length, shortest first. A bundle that decodes nothing has none."""
    steps = []
    for name in manifest.plans_of("decode"):
        calls = manifest.plans[name].calls
        states = {state for call in calls for state in manifest.function(call).states}
        size = sum(2 * math.prod(state.shape) for state in states) + _port_bytes(manifest, name, roles.Memory)
        work = sum(
            _multiply_adds(op) for function in _functions(programs, calls) for op in function.operations
        )
        memory = _memory(manifest, programs, manifest.context_of(name), size)
        step = _step_size(manifest, programs, name)
        read = step.layer_bytes, step.head_bytes, size + _port_bytes(manifest, name, roles.Given)
        steps.append(LadderStep(memory.context, size, work, memory.least, memory.most, *read))
    return steps


def memory_by_context(manifest: Manifest, programs: Mapping[str, Program]) -> tuple[MemoryEntry, ...]:
    """Return the manifest's `memory`. A bundle that decodes nothing has one entry, with no cache."""
    steps = ladder_steps(manifest, programs)
    entries = (
        MemoryEntry(s.context, s.cache_bytes, s.least_memory_bytes, s.most_memory_bytes) for s in steps
    )
    return tuple(entries) or (_memory(manifest, programs, manifest.context, 0),)

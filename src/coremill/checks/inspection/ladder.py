"""What each length of a context ladder costs, by arithmetic."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from coremill.formats.coreml.blobs import belongs_in_blob
from coremill.formats.manifest import Call, Manifest, roles
from coremill.formats.manifest.schema import MemoryEntry
from coremill.formats.mil import Constant, DataType, Function, Program


@dataclass(frozen=True)
class LadderStep:
    """The cost of one context length."""

    context: int
    cache_bytes: int  # of its states, and of the arrays that the host keeps
    multiply_adds: int  # for one decoded token, in projections and attention
    least_memory_bytes: int  # the cache, and each weight once
    most_memory_bytes: int  # if each loaded function holds its own weights (Q10)


def _multiply_adds(function: Function) -> Iterator[int]:
    for operation in function.operations:
        if operation.type in ("conv", "linear", "matmul") and (result := operation.outputs[0].type).is_static:
            if operation.type == "matmul":
                flags = operation.inputs.get("transpose_x", ())
                is_transposed = any(flag.array() for flag in flags if isinstance(flag, Constant))
                yield result.size * operation.inputs["x"][0].type.static_shape[-1 - is_transposed]
            else:
                yield result.size * math.prod(operation.inputs["weight"][0].type.static_shape[1:])


def _functions(programs: Mapping[str, Program], calls: Iterable[Call]) -> list[Function]:
    return list(filter(None, (programs[call.package].functions.get(call.function) for call in calls)))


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
        kept = {port.role: port for port in manifest.inputs(name) if isinstance(port.role, roles.Memory)}
        size = sum(2 * math.prod(state.shape) for state in states)
        size += sum(math.prod(port.shape) * DataType(port.type).bits // 8 for port in kept.values())
        work = sum(sum(_multiply_adds(function)) for function in _functions(programs, calls))
        memory = _memory(manifest, programs, manifest.context_of(name), size)
        steps.append(LadderStep(memory.context, size, work, memory.least, memory.most))
    return steps


def memory_by_context(manifest: Manifest, programs: Mapping[str, Program]) -> tuple[MemoryEntry, ...]:
    """Return the manifest's `memory`. A bundle that decodes nothing has one entry, with no cache."""
    steps = ladder_steps(manifest, programs)
    entries = (
        MemoryEntry(s.context, s.cache_bytes, s.least_memory_bytes, s.most_memory_bytes) for s in steps
    )
    return tuple(entries) or (_memory(manifest, programs, manifest.context, 0),)

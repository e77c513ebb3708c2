"""What each length of a context ladder costs, by arithmetic."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from coremill.formats.manifest import Manifest, roles
from coremill.formats.mil import Constant, DataType, Function, Program


@dataclass(frozen=True)
class LadderStep:
    """The cost of one context length."""

    context: int
    cache_bytes: int  # of its states, and of the arrays that the host keeps
    multiply_adds: int  # for one decoded token, in projections and attention


def _multiply_adds(function: Function) -> Iterator[int]:
    for operation in function.operations:
        if operation.type in ("conv", "linear", "matmul") and (result := operation.outputs[0].type).is_static:
            if operation.type == "matmul":
                flags = operation.inputs.get("transpose_x", ())
                is_transposed = any(flag.array() for flag in flags if isinstance(flag, Constant))
                yield result.size * operation.inputs["x"][0].type.static_shape[-1 - is_transposed]
            else:
                yield result.size * math.prod(operation.inputs["weight"][0].type.static_shape[1:])


def ladder_steps(manifest: Manifest, programs: Mapping[str, Program]) -> list[LadderStep]:
    """Return the cost of each context length, shortest first. A bundle that decodes nothing has none."""
    steps = []
    for name in manifest.plans_of("decode"):
        calls = manifest.plans[name].calls
        states = {state for call in calls for state in manifest.function(call).states}
        kept = {port.role: port for port in manifest.inputs(name) if isinstance(port.role, roles.Memory)}
        size = sum(2 * math.prod(state.shape) for state in states)
        size += sum(math.prod(port.shape) * DataType(port.type).bits // 8 for port in kept.values())
        functions = [programs[call.package].functions.get(call.function) for call in calls]
        work = sum(sum(_multiply_adds(function)) for function in functions if function)
        steps.append(LadderStep(manifest.context_of(name), size, work))
    return steps

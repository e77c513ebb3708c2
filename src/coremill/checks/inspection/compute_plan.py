"""Where Core ML plans to run each op. It needs macOS, and has not yet been run on a Mac."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coremill.engines import apple
from coremill.engines.compiling import loadable
from coremill.errors import CoremillError

Placement = dict[str, dict[str, int]]  # the count of each type of op, by device

_DEVICES = {
    "MLCPUComputeDevice": "CPU",
    "MLGPUComputeDevice": "GPU",
    "MLNeuralEngineComputeDevice": "Neural Engine",
}


def _operations(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _operations(inner)


def read_placement(model: Path, compute_units: str) -> dict[str, Placement]:
    """Ask Core ML for each function's ops by device. It gives none for constants or for unplanned functions."""
    if not apple.is_mac():
        raise CoremillError(
            "--placement asks Core ML for its compute plan, which needs macOS. "
            "On this machine, `coremill lint` names the known causes of leaving the Neural Engine."
        )
    plans = apple.import_coremltools().models.compute_plan.MLComputePlan
    source = loadable(model)
    try:
        plan = plans.load_from_path(str(source), apple.compute_unit(compute_units))
    except Exception as error:  # coremltools raises plain Exception too
        raise CoremillError(
            f"Core ML could not plan {model}: {error}\nRun `coremill lint` on it for the known causes."
        ) from error
    placements: dict[str, Placement] = {}
    for name, function in plan.model_structure.program.functions.items():
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for operation in _operations(function.block):
            if usage := plan.get_compute_device_usage_for_mlprogram_operation(operation):
                device = type(usage.preferred_compute_device).__name__
                counts[_DEVICES.get(device, device)][operation.operator_name.rpartition(".")[2]] += 1
        placements[name] = {device: dict(types.most_common()) for device, types in counts.items()}
    return placements

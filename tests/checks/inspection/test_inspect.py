import platform
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import coremltools as ct
import pytest
from coremltools.models import compute_device, compute_plan

from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain

KEYS_AND_VALUES = 2 * 3 * 2  # rows in a slot: three layers of two heads


def test_the_figures_match_transformers_and_coremltools(tiny_llama, bundle_folder):
    described = run("inspect", bundle_folder, "--json").json
    matrices = [p for name, p in tiny_llama[1].named_parameters() if p.ndim == 2 and "embed" not in name]
    assert sum(group["count"] for group in described["weights"]) == len(matrices)
    assert sum(group["bytes"] for group in described["weights"]) == 2 * sum(p.numel() for p in matrices)
    assert described["bits_per_weight"] == 16
    memory = described["memory"]
    assert memory["cache"] == KEYS_AND_VALUES * (96 + 16) * 32 * 2
    assert memory["weights_unshared"] == pytest.approx(2 * memory["weights"], rel=0.02)
    assert memory["host_tables"] == sum(file.stat().st_size for file in bundle_folder.glob("*.safetensors"))
    for package in described["packages"]:
        stored = ct.utils.load_spec(str(bundle_folder / package["path"])).mlProgram.functions
        for function in package["functions"]:
            body = stored[function["name"]].block_specializations["CoreML8"]
            types = [operation.type for operation in body.operations if operation.type != "const"]
            assert function["op_counts"] == {type: types.count(type) for type in types}


def test_ports_have_their_roles_in_a_bundle_and_none_alone(tiny_bundle):
    lines = [" ".join(line.split()) for line in run("inspect", tiny_bundle).out.splitlines()]
    assert "function decode (default): layers 0-1, iOS 18 / macOS 15 or later" in lines
    assert "input mask fp16 [1, 1, 8, 112] mask(span=cache)" in lines
    assert "state kv_cache_2 fp16 [2, 2, 112, 32]" in lines
    alone = run("inspect", tiny_bundle / "chunk_2.mlpackage", "--json").json
    assert alone["bundle"] is None
    assert {port["role"] for port in alone["packages"][0]["functions"][0]["inputs"]} == {None}


def test_palettes_count_with_their_tables_and_a_cache_on_the_host_counts_too(tiny_llama, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "bundle", context=96, lut=6, cache="io")
    described = run("inspect", tmp_path / "bundle", "--json").json
    group = next(group for group in described["weights"] if group["shape"] == [80, 48])
    assert (group["form"], group["count"]) == ("6-bit palette", 6)
    assert group["bytes"] == 6 * (80 * 48 * 6 // 8 + 80 // 8 * 64 * 2)
    assert described["memory"]["cache"] == KEYS_AND_VALUES * 96 * 12 * 2


def test_placement_needs_a_mac(tiny_bundle, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    assert_refused(run("inspect", tiny_bundle, "--placement"), "needs macOS", "coremill lint")


def test_placement_reads_a_mock_of_the_compute_plan(tiny_bundle, monkeypatch, tmp_path):
    """The mock has coremltools' classes and signatures. It shows nothing about Core ML itself."""
    engine, cpu = (
        object.__new__(c)
        for c in (compute_device.MLNeuralEngineComputeDevice, compute_device.MLCPUComputeDevice)
    )
    devices = {"ios18.conv": engine, "ios18.concat": cpu, "const": None}
    operations = [
        compute_plan.MLModelStructureProgramOperation({}, name, [], [], None)
        for name in [*devices, "ios18.conv"]
    ]
    function = compute_plan.MLModelStructureProgramFunction(
        [], compute_plan.MLModelStructureProgramBlock([], operations, [])
    )
    plans = create_autospec(compute_plan.MLComputePlan)
    plan = plans.load_from_path.return_value = create_autospec(compute_plan.MLComputePlan, instance=True)
    plan.model_structure = SimpleNamespace(program=compute_plan.MLModelStructureProgram({"decode": function}))
    plan.get_compute_device_usage_for_mlprogram_operation.side_effect = lambda operation: (
        (device := devices[operation.operator_name])
        and compute_plan.MLComputePlanDeviceUsage(device, [device])
    )
    monkeypatch.setattr(compute_plan, "MLComputePlan", plans)
    monkeypatch.setattr(ct.models.utils, "compile_model", lambda _, target: Path(target).mkdir())
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    arguments = ("inspect", tiny_bundle / "chunk_1.mlpackage", "--placement", "--compute-units=cpu-and-ne")
    assert (
        "2 planned for the Neural Engine: 2 conv\n    1 planned for the CPU: 1 concat" in run(*arguments).out
    )
    compiled, units = plans.load_from_path.call_args.args
    assert (Path(compiled).suffix, units) == (".mlmodelc", ct.ComputeUnit.CPU_AND_NE)
    plans.load_from_path.side_effect = Exception("error code: -14")
    assert_refused(run(*arguments), "-14", "coremill lint")

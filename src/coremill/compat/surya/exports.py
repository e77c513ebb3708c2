"""Write one package, and its manifest beside it."""

import json
from pathlib import Path
from typing import Any

from coremill.builder.checkpoint.shards import open_tensors
from coremill.compat.surya.project import Project
from coremill.formats.manifest import Manifest
from coremill.utils.files import user_path
from coremill.utils.outputs import write_output

_MODES = {"vision": "vision", "prefill": "prefill", "decode": "decode_step"}
_SHORT_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def save_json(path: Path, values: dict[str, Any]) -> None:
    """Write values to a file as indented JSON."""
    write_output(path, (json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode())


def layer_counts(manifest: Manifest) -> tuple[int, int]:
    """Return the numbers of full and of linear attention layers."""
    names = [port.name for port in manifest.inputs("decode")]
    return sum(n.startswith("full_key") for n in names), sum(n.startswith("conv_state") for n in names)


def _source_type(project: Project) -> str:
    name = max(open_tensors(project.location).values(), key=lambda tensor: tensor.size).dtype.name
    return _SHORT_TYPES.get(name, name)


def _own_keys(project: Project, plan: str, manifest: Manifest) -> dict[str, Any]:
    if plan == "vision":
        return {"image_size": list(project.view.picture.size)}
    if plan == "prefill":
        return {"seq_len": len(project.ids)}
    full, linear = layer_counts(manifest)
    contract = {
        "full_attention_layers": full,
        "linear_attention_layers": linear,
        "host_updates_full_kv_cache": True,
        "host_updates_token_position_and_attention_mask": True,
    }
    return {"prompt_tokens_for_trace": len(project.ids), "state_contract": contract}


def export(project: Project, plan: str, folder: Path) -> dict[str, Any]:
    """Write one plan's package and its description, which it returns. An earlier package is replaced."""
    project.require_room(0)
    job = project.job()
    manifest = job.outline().manifest
    (call,) = manifest.plans[plan].calls
    package = user_path(folder).resolve() / call.package
    job.write_package(call.package, package)
    description = {
        "model_id": project.model_id,
        "mode": _MODES[plan],
        "source_dtype": _source_type(project),
        "coreml_compute_precision": manifest.precision,
        "max_cache_length": project.cache_length,
        "package": str(package),
        "inputs": [port.name for port in manifest.inputs(plan)],
        "outputs": [port.name for port in manifest.outputs(plan)],
        **_own_keys(project, plan, manifest),
    }
    save_json(package.with_suffix(".json"), description)
    return description

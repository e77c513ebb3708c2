"""Copy a sequence's KV caches and recurrent states out of an engine, and back in."""

import hashlib
from collections.abc import Mapping

import numpy as np

from coremill.formats.manifest import Manifest, roles
from coremill.formats.manifest.storage import describe_file
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array
from coremill.runtime.ladder import resized
from coremill.runtime.runner import HostState, Runner
from coremill.utils.snapshot import files_of


def content_hash(runner: Runner) -> str:
    """Return a hash of the packages and tables, which is the same for bundles that compute the same KV cache.

    docs/reference/bundle-format.md defines it, and Swift has it too.
    """
    manifest, lines = runner.manifest, set()
    for path in (*(package.path for package in manifest.packages), *manifest.table_files):
        listed = {name: file for name, file in manifest.files.items() if f"{name}/".startswith(f"{path}/")}
        if not listed:  # as in format 1
            with runner.reading():
                files = files_of(runner.folder / path)
                listed = {file.relative_to(runner.folder).as_posix(): describe_file(file) for file in files}
        lines |= {
            f"{name} {file.sha256}\n" for name, file in listed.items() if name != f"{path}/Manifest.json"
        }
    return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()


def _grows(manifest: Manifest, key: str) -> bool:
    """Return whether a `memory` array is a KV cache, and not a recurrent state."""
    return any(port.role == roles.NewRows(key) for port in manifest.outputs("decode"))


def _narrowest(values: Array) -> Array:
    """Return a state in fp16, unless the engine holds more precision than that."""
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return halves if np.array_equal(halves, values) else values


def export_state(manifest: Manifest, state: HostState, length: int) -> dict[str, Array]:
    """Return every state and array by name. Of a KV cache it has only the slots that `length` tokens have filled."""
    arrays = {
        entry.name: _narrowest(held.read_state(entry.name)[..., :length, :])
        for declared, held in state.states.items()
        for entry in declared
    }
    for port in manifest.inputs("decode"):
        if isinstance(port.role, roles.Memory):
            whole = state.arrays[port.role.key]
            filled = whole[..., :length, :] if _grows(manifest, port.role.key) else whole.reshape(port.shape)
            arrays[port.role.key] = filled.astype(DataType(port.type).numpy)
    return arrays


def restore_state(runner: Runner, arrays: Mapping[str, Array], length: int) -> HostState | None:
    """Make the state that `export_state` copied, or return None if the arrays do not fit this bundle."""
    manifest, state = runner.manifest, HostState()
    plans = manifest.plans_of("decode")
    plan = next((name for name in plans if length < manifest.context_of(name)), plans[-1])

    def whole(name: str, shape: tuple[int, ...], grows: bool) -> Array:
        if not grows:
            return arrays[name].reshape(shape).copy()
        if arrays[name].shape != (*shape[:-2], min(length, shape[-2]), shape[-1]):
            raise ValueError(name)
        return resized(arrays[name], shape[-2])

    try:
        for call in manifest.plans[plan].calls:
            function = manifest.function(call)
            for port in function.inputs:
                if isinstance(port.role, roles.Memory):
                    key = port.role.key
                    state.arrays[key] = whole(key, port.shape, _grows(manifest, key))
            if function.states and function.states not in state.states:
                held = state.states[function.states] = runner.executable(call).make_state()
                for entry in function.states:
                    held.restore_state(entry.name, whole(entry.name, entry.shape, True).astype(np.float32))
    except (KeyError, ValueError):
        return None
    return state

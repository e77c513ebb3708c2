"""Save every call that one prompt makes."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from coremill.checks.diagnosis.prompts import prompt_tokens, stored
from coremill.checks.diagnosis.recording import (
    FORMAT_VERSION,
    INDEX_NAME,
    Index,
    Prompt,
    RecordedCall,
    Recording,
    write_index,
)
from coremill.errors import CoremillError
from coremill.formats.manifest import Call, roles
from coremill.formats.tensors import Array
from coremill.runtime.runner import Hooks, Runner
from coremill.runtime.sampling import Sampler
from coremill.runtime.session import Session
from coremill.utils.atomic import staged
from coremill.utils.files import inside

_OWN_NAME = re.compile(r"call_\d{4,}|((logits|image)_\d{4,}|audio)\.npy")


def _is_recording(folder: Path) -> bool:
    try:
        return (folder / INDEX_NAME).is_file() and bool(Recording(folder))
    except CoremillError:
        return False


def _recorded_entries(folder: Path) -> list[str]:
    return [INDEX_NAME, *(path.name for path in folder.iterdir() if _OWN_NAME.fullmatch(path.name))]


def record(runner: Runner, prompt: Prompt, target: Path, max_tokens: int, force: bool) -> Index:
    """Generate a greedy reply, and save every call's inputs and outputs in `target`."""
    Session(runner)  # refuses a bundle that generates nothing
    runner.manifest.require_logits("`record()`")
    calls: list[RecordedCall] = []
    chosen: list[int] = []
    scores: list[str] = []
    results: dict[str, str] = {}
    with staged(target, force, "a recording", _is_recording, _recorded_entries) as folder:

        def save(name: str, values: Array) -> str:
            path = inside(folder, name, "The bundle")
            path.parent.mkdir(exist_ok=True)
            np.save(path, np.ascontiguousarray(values))
            return name

        def keep(call: Call, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
            function, place = runner.manifest.function(call), f"call_{len(calls):04}"
            # An encoder's results go into every step, and are saved once.
            given = {
                port.name: (isinstance(port.role, roles.Given) and results.get(port.role.key))
                or save(f"{place}/in_{port.name}.npy", inputs[port.name])
                for port in function.inputs
            }
            made = {name: save(f"{place}/out_{name}.npy", values) for name, values in outputs.items()}
            results.update(
                {p.role.key: made[p.name] for p in function.outputs if isinstance(p.role, roles.Result)}
            )
            calls.append(RecordedCall(call.package, given, call.function, made))

        prompt = stored(prompt, save)
        watched = runner.with_hooks(Hooks(on_call=keep))
        tokens = prompt_tokens(watched, prompt, lambda name: np.load(folder / name))
        session = Session(watched)
        reply = session.generate(session.extend(tokens), Sampler(runner.tokenizer.has_token))
        for number, (token, logits) in enumerate(islice(reply, max_tokens)):
            scores.append(save(f"logits_{number:04}.npy", logits))
            chosen.append(token)
            if token in runner.manifest.text.end_ids:
                break
        index = Index(
            format_version=FORMAT_VERSION,
            engine=runner.engine.name,
            prompt=prompt,
            prompt_ids=tokens.ids.tolist(),
            tokens=chosen,
            logits=scores,
            calls=calls,
        )
        write_index(index, folder)
    return index

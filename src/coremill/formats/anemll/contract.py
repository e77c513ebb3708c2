"""Work out a manifest's packages and plans from the ports that ANEMLL's packages declare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from coremill.formats.contracts import DeclaredFunction, hidden_states, index_inputs, update_mask
from coremill.formats.coreml.reader import read_program
from coremill.formats.manifest import Call, FunctionEntry, PackageEntry, Plan, roles


@dataclass(frozen=True)
class Contract:
    """The packages, plans and sizes that an ANEMLL bundle's ports declare."""

    packages: tuple[PackageEntry, ...]
    plans: dict[str, Plan]
    context: int
    vocabulary: int


def _open(path: Path) -> dict[str, DeclaredFunction]:
    """Read a package's functions, by phase. A package with one function has only `decode`."""
    program = read_program(path, needs_weights=False)
    names = {
        "decode": "infer" if "infer" in program.functions else program.default_function,
        "prefill": "prefill",
    }
    return {
        phase: DeclaredFunction(path, program.functions[name])
        for phase, name in names.items()
        if name in program.functions
    }


def _embeddings(declared: DeclaredFunction, batches: Sequence[int], width: int) -> FunctionEntry:
    declared.require_inputs(["input_ids"])
    ids = declared.port(declared.function.inputs[0], roles.TokenIds(), *((1, n) for n in batches))
    rows = declared.port(
        declared.only_output("hidden_states"), roles.HIDDEN_STATE, *((1, n, width) for n in batches)
    )
    return declared.entry([ids], [rows])


def _chunk(
    declared: DeclaredFunction, tokens: int, context: int, width: int, ends_prefill: bool
) -> FunctionEntry:
    hidden = hidden_states(tokens, width)
    inputs = declared.inputs([hidden, *index_inputs(tokens, context)], [update_mask(tokens, context)])
    if not declared.function.states:
        raise declared.refusal("declares no state for its keys and values")
    output, shape = declared.only_output("output_hidden_states"), hidden.shape
    if ends_prefill and output.type.is_static:  # a placeholder, of one row or of all
        shape = output.type.static_shape
    role = roles.Unused() if ends_prefill else roles.HIDDEN_STATE
    return declared.entry(inputs, [declared.port(output, role, shape)])


def read_contract(folder: Path, models: Sequence[str]) -> Contract:
    """Check the packages against ANEMLL's contract. `models` are the embeddings, the chunks in order, and the head."""
    embeddings, *chunks, head = (_open(folder / name) for name in models)
    first, last = chunks[0]["decode"], head["decode"]
    width, context = first.shape("hidden_states")[-1], first.shape("causal_mask")[-1]
    tokens = {"decode": 1}
    if all("prefill" in chunk for chunk in chunks):
        tokens["prefill"] = chunks[0]["prefill"].shape("position_ids")[0]

    entries = [[_embeddings(embeddings["decode"], sorted(set(tokens.values())), width)]]
    for chunk in chunks:
        functions = [
            _chunk(chunk[phase], count, context, width, phase == "prefill" and chunk is chunks[-1])
            for phase, count in tokens.items()
        ]
        if functions[0].states != functions[-1].states:
            raise chunk["prefill"].refusal(f"declares other states than {functions[0].name!r}")
        entries.append(functions)
    entries.append([last.entry(last.inputs([hidden_states(1, width)]), last.logits())])

    packages = tuple(
        PackageEntry(name, tuple(functions)) for name, functions in zip(models, entries, strict=True)
    )
    plans = {"decode": Plan(1, tuple(Call(p.path, p.functions[0].name) for p in packages))}
    if "prefill" in tokens:
        plans["prefill"] = Plan(
            tokens["prefill"], tuple(Call(p.path, p.functions[-1].name) for p in packages[:-1])
        )
    return Contract(packages, plans, context, sum(math.prod(port.shape) for port in entries[-1][0].outputs))

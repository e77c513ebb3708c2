"""Print a model's description, for `inspect` and `convert`."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from coremill.checks.inspection.description import Description, FunctionInfo, PortInfo
from coremill.checks.inspection.ladder import LadderStep
from coremill.cli.console import say, table
from coremill.formats.manifest.schema import Loss
from coremill.formats.mil import DataType, TensorType
from coremill.utils.units import format_bytes, format_layers

_MOST_ALIKE = 3
_MOST_GROUPS = 12
_CURES = {
    "layers": "A smaller --max-size or --bits shrinks them",
    "head": "A smaller --head-lut shrinks it",
    "attention": "A shorter --context shrinks it",
}


def _port_rows(kind: str, ports: list[PortInfo]) -> Iterator[tuple[str, ...]]:
    """Yield a row for each port. Many that differ only in their numbers, such as each layer's keys, share one."""
    families: dict[tuple[str, str], list[PortInfo]] = {}
    for port in ports:
        form = (
            f"{port.type} {port.shapes}" if port.shapes else str(TensorType(DataType(port.type), port.shape))
        )
        families.setdefault((re.sub(r"\d+", "", port.name), form), []).append(port)
    for (_, form), alike in families.items():
        if len(alike) > _MOST_ALIKE:
            names = f"{alike[0].name} to {alike[-1].name} ({len(alike)})"
            yield kind, names, form, (alike[0].role or "").partition("(")[0]
        else:
            yield from ((kind, port.name, form, port.role or "") for port in alike)


def _say_counts(label: str, counts: Mapping[str, int]) -> None:
    listed = ", ".join(f"{count}\0{name}" for name, count in counts.items())
    text = f"{sum(counts.values())} {label}: {listed}"
    say(textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 6).replace("\0", " "))


def _say_function(function: FunctionInfo, is_default: bool) -> None:
    facts = filter(None, [format_layers(function.layers), f"{function.target} or later"])
    say(f"  function {function.name}{' (default)' * is_default}: {', '.join(facts)}")
    kinds = {"input": function.inputs, "state": function.states, "output": function.outputs}
    say(table((row for kind, ports in kinds.items() for row in _port_rows(kind, ports)), indent=4))
    _say_counts("ops", function.op_counts)
    for device, counts in (function.placement or {}).items():
        _say_counts(f"planned for the {device}", counts)
    if function.placement == {}:
        say("    Core ML gave no plan for this function.")


def _say_weights(description: Description) -> None:
    groups = description.weights
    count = sum(group.values for group in groups)
    say(f"\nMatrices: {count:,} weights at {description.bits_per_weight:.2f} bits each")
    rows = (
        (f"{g.count} of {list(g.shape)}", g.form, f"{g.bits_per_weight:.2f} bits", format_bytes(g.bytes))
        for g in groups[:_MOST_GROUPS]
    )
    say(table(rows))
    if rest := groups[_MOST_GROUPS:]:
        say(f"  and {sum(g.count for g in rest)} more, {format_bytes(sum(g.bytes for g in rest))}")


def steps_table(steps: Sequence[LadderStep]) -> str:
    """Format the memory, the cache's share of it and the work at each length of a context ladder."""

    def row(step: LadderStep) -> tuple[object, ...]:
        memory = dict.fromkeys(map(format_bytes, (step.least_memory_bytes, step.most_memory_bytes)))
        work = f"{step.multiply_adds / 1e6:,.1f} million"
        return step.context, " to ".join(memory), format_bytes(step.cache_bytes), work

    return table([("Context", "Memory", "Cache", "Multiply-adds a step"), *map(row, steps)])


def say_reads(steps: Sequence[LadderStep], bandwidth: float) -> None:
    """Print what a decode step reads at each length, and the most steps a second at `bandwidth` GB/s."""
    rows, lengths = [], defaultdict(list)
    for step in steps:
        parts = dict(zip(_CURES, (step.layer_bytes, step.head_bytes, step.attention_bytes), strict=True))
        ceiling = f"{bandwidth * 1e9 / max(step.bytes_read, 1):,.0f} steps a second"
        rows.append((step.context, *map(format_bytes, parts.values()), ceiling))
        lengths[max(parts, key=parts.__getitem__)].append(str(step.context))
    say("What a decode step reads. The ceiling is arithmetic, and predicts no speed:")
    say(table([("Context", "Layers", "Head", "Attention", f"Ceiling at {bandwidth:g} GB/s"), *rows]))
    for part, contexts in lengths.items():
        say(f"Largest at {', '.join(contexts)}: {part}. {_CURES[part]}.")


def loss_line(loss: Loss | None, otherwise: str = "not measured") -> str:
    """Say what compression lost."""
    return f"Loss: {loss.describe() if loss else otherwise}."


def say_description(description: Description, bandwidth: float) -> None:
    """Print a model's packages, functions, weights and memory."""
    if bundle := description.bundle:
        say(f"{description.path}: {bundle.model or 'source not stated'}")
        say(
            f"{bundle.architecture}, {bundle.layout} layout, {bundle.precision}, "
            f"context {bundle.context}, vocabulary {bundle.vocabulary}"
        )
    for number, package in enumerate(description.packages):
        bits = f", {package.bits_per_weight:.2f} bits per weight" if package.bits_per_weight else ""
        say("\n" * bool(bundle or number) + f"{package.path}: {format_bytes(package.file_bytes)}{bits}")
        for function in package.functions:
            _say_function(function, len(package.functions) > 1 and function.name == package.default_function)
    if description.weights:
        _say_weights(description)
    memory = description.memory
    unshared = f"up to {format_bytes(memory.weights_unshared)} with every function loaded"
    rows = [
        ("weights", memory.weights, unshared if memory.weights_unshared > 1.01 * memory.weights else ""),
        ("cache", memory.cache, ""),
        *((file, size, "on the host, read by row") for file, size in description.tables.items()),
    ]
    say("\nMemory, not counting Core ML's own working space")
    say(table((name, format_bytes(size), remark) for name, size, remark in rows))
    if description.steps:
        say("\n" + steps_table(description.steps) + "\n")
        say_reads(description.steps, bandwidth)
    if bundle and bundle.why_no_proposals:
        say(f"Each step gives one token: no proposals can be checked, as {bundle.why_no_proposals}.")
    elif bundle and bundle.step:
        say(f"A step gives up to {bundle.step} tokens, where the proposed ones are right.")
    if description.loss:
        say("\n" + loss_line(description.loss))

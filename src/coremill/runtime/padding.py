"""Run a padded step for fewer rows, on an engine where a row costs time. On Core ML it is the same call."""

from typing import NamedTuple

from msgspec.structs import replace

from coremill.engines.base import Executable
from coremill.formats.manifest import FunctionEntry, Port, roles

_ROW_FOR_EACH_TOKEN = (
    roles.Embeddings,
    roles.ExtraEmbeddings,
    roles.TableRows,
    roles.RotaryRows,
    roles.Link,
    roles.NewRows,
    roles.Mask,
)
_SAME_FOR_ANY_TOKENS = (roles.WriteIndex, roles.Memory, roles.Given)


class Narrowed(NamedTuple):
    """A function for fewer tokens, with the ports that it then has."""

    function: FunctionEntry
    executable: Executable


def without_padding(
    function: FunctionEntry, executable: Executable, width: int, rows: int
) -> Narrowed | None:
    """Return a function of `width` tokens as one of `rows`, or None if its ports or its engine rule that out."""
    inputs: list[Port] = []
    for port in function.inputs:
        if isinstance(port.role, _SAME_FOR_ANY_TOKENS):
            inputs.append(port)
        elif isinstance(port.role, _ROW_FOR_EACH_TOKEN) and port.shape[-2:-1] == (width,):
            has_new_keys = isinstance(port.role, roles.Mask) and port.role.span != "cache"
            columns = port.shape[-1] - (width - rows) * has_new_keys
            inputs.append(replace(port, shape=(*port.shape[:-2], rows, columns)))
        else:
            return None
    narrowed = executable.narrowed({port.name: port.shape for port in inputs})
    return Narrowed(replace(function, inputs=tuple(inputs)), narrowed) if narrowed else None

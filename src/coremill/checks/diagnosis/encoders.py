"""Check the calls that turn a prompt's images or sound into vectors."""

from collections.abc import Mapping, Sequence

import numpy as np

from coremill.checks.diagnosis.fault import ROUNDING_LIMIT, Fault
from coremill.checks.diagnosis.steps import HostCall
from coremill.checks.metrics import worst_row_error
from coremill.formats.manifest import Call, Port, roles
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner

OurCall = tuple[Call, Mapping[str, Array]]  # with its inputs

_LOOK_AT = {
    "pixels": "the size, the resampling filter, the order of the channels and of the patches, and mean and std",
    "features": "the sample rate, the padding, the Hann window, the mel filters and the floor",
    "samples": "the sample rate, the range of -1 to 1, and the padding",
    "mask": "how many rows are real",
}


def _key(port: Port) -> str:
    return port.role.key if isinstance(port.role, roles.Given | roles.Link) else ""


def _error(port: Port, theirs: Array, ours: Array) -> float:
    if _key(port) == "mask":
        return float(((theirs > -1) != (ours > -1)).any())
    return worst_row_error(theirs.reshape(-1), ours.reshape(-1))


def _check_outputs(runner: Runner, host: HostCall, ours: Mapping[str, Array]) -> None:
    """Check an encoder's outputs on the host's own inputs, so that its preprocessing is not blamed twice."""
    with np.errstate(over="ignore"):
        sent = {port.name: values.astype(DataType(port.type).numpy) for port, values in host.inputs.items()}
    made = runner.executable(host.call).run({**ours, **sent})
    for port, values in host.outputs.items():
        if (error := _error(port, values, made[port.name])) > ROUNDING_LIMIT:
            message = (
                f"The inputs are right, but the output {port.name} differs from ours by {error:.0%}. Look for other "
                "weights, an array read without its strides or as another type, or a fault of the compute unit."
            )
            raise Fault("output", host.number, message, port.name)


def check_encoders(runner: Runner, theirs: Sequence[HostCall], ours: Sequence[OurCall]) -> None:
    """Compare each of our encoder calls with the host's nearest, as it may take tiles or windows in any order."""
    for call, inputs in ours:
        made = [host for host in theirs if host.call == call]
        if len(made) < (due := sum(each == call for each, _ in ours)):
            message = f"This prompt needs {due} call(s) to {call.package} before the decoder's, and has {len(made)}."
            raise Fault("call_order", len(theirs) and len(theirs) - 1, message)
        errors = [
            {port: _error(port, sent, inputs[port.name]) for port, sent in h.inputs.items()} for h in made
        ]
        nearest = int(np.argmin([sum(each.values()) for each in errors]))
        for port, error in errors[nearest].items():
            if error > ROUNDING_LIMIT:
                hint = _LOOK_AT.get(_key(port), "the recipe's rule for it")
                message = f"The input {port.name} differs from ours by {error:.0%}. Check {hint}."
                raise Fault("preprocessing", made[nearest].number, message, port.name)
        _check_outputs(runner, made[nearest], inputs)

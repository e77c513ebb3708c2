"""Group a host's calls into steps, each one run of a plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath

from coremill.checks.diagnosis.fault import Fault
from coremill.checks.diagnosis.recording import RecordedCall, Recording
from coremill.formats.manifest import Call, FunctionEntry, Manifest, Port, roles
from coremill.formats.manifest.recipes import AUDIO, VISION
from coremill.formats.tensors import Array
from coremill.utils.files import stem_of

_PLANS = ("decode", "prefill")
_PASSED_ON = (roles.Link, roles.Memory, roles.NewRows)  # a recording may leave these inputs out


@dataclass(frozen=True)
class HostCall:
    """One recorded call, with its arrays loaded."""

    number: int
    call: Call
    function: FunctionEntry
    inputs: dict[Port, Array]  # in their declared shapes
    outputs: dict[Port, Array]


@dataclass(frozen=True)
class SentInput:
    """The values that a host sent to one port in one call."""

    call: int
    port: Port
    values: Array


@dataclass(frozen=True)
class HostStep:
    """The calls with which a host ran one plan."""

    plan: str
    phase: str
    context: int
    width: int
    calls: list[HostCall]
    head: list[HostCall]  # a host needs no logits within the prompt, so this may be empty

    def inputs(self, *kinds: type) -> list[SentInput]:
        """Return the inputs whose roles are of these kinds."""
        return [
            SentInput(call.number, port, values)
            for call in self.calls
            for port, values in call.inputs.items()
            if isinstance(port.role, kinds)
        ]


def _name(package: str) -> str:
    return stem_of(PurePosixPath(package.replace("\\", "/")).name)


class StepReader:
    """Reads a recording's calls as steps, and raises a `Fault` for calls that fit no plan."""

    def __init__(self, recording: Recording, manifest: Manifest) -> None:
        self._recording = recording
        self._manifest = manifest
        self._calls = recording.index.calls
        self._packages = {_name(package.path): package for package in manifest.packages}

    def encoder_calls(self) -> list[HostCall]:
        """Return the calls to encoders that come before the decoder's first."""
        plans = self._manifest.plans
        encoders = (
            name for name in plans if name == AUDIO or name.startswith(VISION)
        )  # a tower has a ladder
        known = {call for name in encoders for call in plans[name].calls}
        numbers = takewhile(lambda number: self._resolved(number) in known, range(len(self._calls)))
        return [self._loaded(number, self._resolved(number), self._calls[number]) for number in numbers]

    def steps(self, number: int) -> Iterator[HostStep]:
        """Yield the steps from call `number` on."""
        while number < len(self._calls):
            plan = self._plan_at(number)
            body, head = self._split(plan)
            calls = self._take(number, body, plan)
            number += len(calls)
            head = self._head_at(number, calls[-1], head)
            listed, context = self._manifest.plans[plan], self._manifest.context_of(plan)
            head_calls = self._take(number, head, plan)
            yield HostStep(plan, listed.phase or plan, context, listed.tokens, calls, head_calls)
            number += len(head)

    def _split(self, plan: str) -> tuple[list[Call], list[Call]]:
        """Split a plan's calls into those that fill the cache and those that only give logits."""

        def is_head(call: Call) -> bool:
            function = self._manifest.function(call)
            return not function.states and all(isinstance(p.role, roles.Logits) for p in function.outputs)

        calls = self._manifest.plans[plan].calls if plan in self._manifest.plans else ()
        return [call for call in calls if not is_head(call)], [call for call in calls if is_head(call)]

    def _resolved(self, number: int) -> Call:
        recorded = self._calls[number]
        if (package := self._packages.get(_name(recorded.package))) is None:
            message = f"The bundle has no package {recorded.package}, only: {', '.join(self._packages)}."
            raise Fault("call_order", number, message)
        return Call(package.path, recorded.function or package.functions[0].name)

    def _plan_at(self, number: int) -> str:
        """Return the plan that a call starts, by its token count, as its function may be the very mistake."""
        call, plans = self._resolved(number), self._manifest.plans
        starts = {name: plans[name].calls[0] for phase in _PLANS for name in self._manifest.plans_of(phase)}
        starts = {name: start for name, start in starts.items() if start.package == call.package}
        if not starts:
            message = (
                f"A step starts with {plans['decode'].calls[0].package}, but this call is to {call.package}."
            )
            raise Fault("call_order", number, message)
        port = token_port(self._manifest.function(next(iter(starts.values()))))
        values = self._required(number, port)
        tokens = values.size // (1 if port.role == roles.TokenIds() else port.shape[-1])
        if fitting := [name for name in starts if plans[name].tokens == tokens]:

            def agreement(name: str) -> int:
                """Count the calls that are this plan's, less those that are not. Two plans may be equally wide."""
                pairs = zip(range(number, len(self._calls)), self._split(name)[0], strict=False)
                return sum(1 if self._resolved(n) == call else -1 for n, call in pairs)

            return max(fitting, key=agreement)
        counts = " or ".join(dict.fromkeys(str(plans[name].tokens) for name in starts))
        message = f"{port.name} holds {tokens} tokens, but it takes {counts}. Pad the last block."
        raise Fault("input", number, message, port.name)

    def _head_at(self, number: int, last: HostCall, own: list[Call]) -> list[Call]:
        """Return the head's calls after a block. A host may score all rows, or give the last to decode's head."""
        heads = [head for head in (own, self._split("decode")[1], self._split("score")[1]) if head]
        if number == len(self._calls) or not heads or self._resolved(number).package != heads[0][0].package:
            return []
        if not any(isinstance(port.role, roles.Link) for port in last.function.outputs):
            raise Fault(
                "function",
                number,
                f"The head is given what function {last.call.function!r} returned, which is only a placeholder. "
                f"Feed the last prompt token through {self._split('decode')[0][-1].function!r} first.",
            )
        return own or next((head for head in heads if head[0] == self._resolved(number)), heads[0])

    def _required(self, number: int, port: Port) -> Array:
        files = self._calls[number].inputs
        if port.name not in files:
            message = f"The input {port.name} is missing. Given: {', '.join(files)}."
            raise Fault("input", number, message, port.name)
        return self._recording.array(files[port.name])

    def _take(self, first: int, expected: list[Call], plan: str) -> list[HostCall]:
        taken = []
        for number, call in enumerate(expected, first):
            if number == len(self._calls):
                raise Fault("call_order", number - 1, f"The calls end here, but {call.package} is still due.")
            made, recorded = self._resolved(number), self._calls[number]
            if made.package != call.package:
                message = f"{call.package} is due here, but the call is to {made.package}."
                raise Fault("call_order", number, message)
            if made.function != call.function:
                default = "" if recorded.function else ", the default, as none was named"
                raise Fault(
                    "function",
                    number,
                    f"This step has {self._manifest.plans[plan].tokens} token(s) and needs function "
                    f"{call.function!r}, but goes to {made.function!r}{default}. Load the package once for each.",
                )
            taken.append(self._loaded(number, call, recorded))
        return taken

    def _loaded(self, number: int, call: Call, recorded: RecordedCall) -> HostCall:
        function = self._manifest.function(call)

        def shaped(port: Port, values: Array, side: str) -> Array:
            if (shape := port.shape_holding(values.size)) is None:
                pieces = [other for other in function.outputs if isinstance(other.role, roles.Logits)]
                if port in pieces and any(other.shape_holding(values.size) for other in pieces):
                    message = f"The logits pieces are out of order: {port.name} has another piece's size."
                    raise Fault("logits_order", number, message, port.name)
                message = (
                    f"The {side} {port.name} is {list(values.shape)}, but is declared as {list(port.shape)}."
                )
                raise Fault("input" if side == "input" else "output", number, message, port.name)
            return values.reshape(shape)

        inputs = {
            port: shaped(port, self._required(number, port), "input")
            for port in function.inputs
            if port.name in recorded.inputs or not isinstance(port.role, _PASSED_ON)
        }
        outputs = {
            port: shaped(port, self._recording.array(recorded.outputs[port.name]), "output")
            for port in function.outputs
            if port.name in recorded.outputs and port.role != roles.Unused()
        }
        return HostCall(number, call, function, inputs, outputs)


def token_port(function: FunctionEntry) -> Port:
    """Return the input that takes token ids or input embeddings."""
    return next(port for port in function.inputs if isinstance(port.role, roles.TokenIds | roles.Embeddings))

"""Verify D1A: the bundle answers questions packed into one row, and the reference answers each alone."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from coremill.checks.metrics import Comparison, log_softmax, mean_kl
from coremill.checks.verification.cases import Measured
from coremill.checks.verification.family import SAMPLE, Inputs, MakeCase
from coremill.checks.verification.reference.model import Reference
from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.formats.tensors.safetensors_file import open_safetensors
from coremill.pipelines.d1a.recipe import ADAPTER_FILES, ADAPTER_FOLDER
from coremill.pipelines.d1a.run import Decider
from coremill.pipelines.d1a.run.encoding import Packed
from coremill.pipelines.d1a.run.request import read_request
from coremill.pipelines.text.check import GemmaFamily
from coremill.runtime.runner import Runner
from coremill.utils.files import inside, read_json_object
from coremill.utils.hub import Location

_EXPORT_FILE = "d1a_config.json"
CLEAR_LEAD = 0.05  # closer than this, the reference itself is undecided

_QUESTIONS = [
    {"type": "noul", "instructions": "A ship?"},
    {"type": "noul", "instructions": "Is it a recipe?"},
    {"type": "choice", "instructions": "Its topic?", "criteria": {"storms": None, "food": None, "law": None}},
    {"type": "choice", "instructions": "Its form?", "criteria": {"story": "tells events", "poem": "rhymes"}},
    {"type": "choice", "instructions": "Wind from?", "criteria": dict.fromkeys(["north", "east", "west"])},
    {"type": "score", "instructions": "How formal?", "criteria": ["not", "a little", "very"]},
    {"type": "score", "instructions": "How urgent?", "criteria": ["not", "low", "high", "top"]},
    {"type": "noul", "instructions": "Does it give a year?", "criteria": {"true": "such as 1900"}},
]


def _sample(decider: Decider, context: int, text: str | None) -> Packed:
    """Pack the sample questions that fit this bundle. The built-in document fills half of the context."""

    def takes_half_at_most(question: object) -> bool:
        try:
            alone = decider.packer.encode(read_request({"state": "", "questions": {"": question}}))
        except CoremillError:
            return False
        return len(alone.ids) <= context // 2

    questions = dict(enumerate(filter(takes_half_at_most, _QUESTIONS))) or {0: _QUESTIONS[0]}
    state = SAMPLE * (1 + context // 200) if text is None else text
    request = read_request({"state": state, "questions": questions})
    packed = decider.packer.encode(request, truncate=text is None)
    return packed if text is not None else replace(packed, state=packed.state[: max(context // 2, 2)])


def _expected(reference: Reference, packed: Packed) -> list[Array]:
    location = reference.location
    path = location.folder / _EXPORT_FILE
    if not path.exists():
        raise CoremillError(f"{location.name} has no {path.name}. Name the D1A export with `against`.")
    export = read_json_object(path)
    name = export.get("head") or "head.safetensors"
    location.fetch([name])
    head_file = inside(location.folder, name, path)
    if not head_file.exists() or "temperature" not in export:
        raise CoremillError(f"{location.name} lacks {name} or its temperature. Download it again.")
    head = {key: tensor.floats() for key, tensor in open_safetensors(head_file).items()}
    results = []
    for branch in packed.branches:
        own = reference.final_states(np.array(packed.state + branch.ids))[len(packed.state) :]
        query = head["q.weight"] @ own[-1] + head["q.bias"]
        keys = own[branch.option_ends] @ head["k.weight"].T + head["k.bias"]
        results.append(np.exp(log_softmax(keys @ query / len(query) ** 0.5 / export["temperature"])))
    return results


def _by_question(name: str, errors: list[float], limit: float | None) -> Comparison:
    return Comparison(name, max(errors), float(np.mean(errors)), errors, limit)


@dataclass(frozen=True)
class _QuestionsCase:
    packed: Packed
    expected: list[Array]

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        """Compare the answers. A question's error is the largest change in a probability, held to half the limit."""
        pairs = list(zip(Decider(runner).probabilities(self.packed), self.expected, strict=True))
        errors = [float(np.nan_to_num(np.abs(ours - truth).max(), nan=np.inf)) for ours, truth in pairs]
        same = [bool(ours.argmax() == truth.argmax()) for ours, truth in pairs]
        leads = [float(np.diff(np.sort(truth))[-1]) for truth in self.expected]
        changed = [float(not kept and lead > CLEAR_LEAD) for kept, lead in zip(same, leads, strict=True)]
        logs = [np.log(np.maximum(pair, np.finfo(float).tiny)) for pair in pairs]
        probabilities = replace(
            _by_question("probabilities", errors, limit and limit / 2),
            kl=float(np.mean([mean_kl(ours[None], truth[None]) for ours, truth in logs])),
            top1_agreement=float(np.mean(same)),
        )
        return Measured([probabilities, _by_question("changed answers", changed, limit and 0.0)])


class D1AFamily(GemmaFamily):
    """Verifies D1A's answers to sample questions."""

    side_config = _EXPORT_FILE

    def is_source(self, folder: Path, model_type: str) -> bool:
        """Whether the checkpoint is a D1A export."""
        return (folder / _EXPORT_FILE).exists()

    def own_adapter(self, location: Location) -> Path | None:
        """Fetch the adapter of an unmerged export, and return its folder."""
        if not read_json_object(location.folder / _EXPORT_FILE).get("adapter"):
            return None
        location.fetch(ADAPTER_FILES)
        return location.folder / ADAPTER_FOLDER

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of the case."""
        packed = _sample(Decider(runner), runner.manifest.context, inputs.text)
        return lambda reference: _QuestionsCase(packed, _expected(reference, packed))


FAMILIES = (D1AFamily(),)

"""One trial, as a process of its own: `python -m coremill.checks.doctor.trial BUNDLE NAME SCRATCH`.

It saves what it knows before each stage, so that a crash leaves its place behind.
"""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from coremill.checks.doctor.results import Trial
from coremill.checks.inspection.compute_plan import read_placement
from coremill.checks.metrics import worst_row_error
from coremill.engines import COMPUTE_UNITS
from coremill.engines.compiling import loadable
from coremill.engines.select import select_engine
from coremill.errors import CoremillError
from coremill.formats.manifest.schema import SelfTest
from coremill.formats.opening import open_bundle
from coremill.formats.tensors import Array
from coremill.registry import find_pipeline
from coremill.runtime.runner import Runner
from coremill.runtime.self_test import probe_tokens, record, replay
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens

REFERENCE = "portable"
PLACING = "reading the compute plan"
PROBES_FILE = "probes.json"
_VECTOR_TOLERANCE = 0.045  # a cosine of 0.999
_FEW, _TIMED = 4, 24  # decode steps
# coremltools takes seconds to import these.
_UNUSED_FRAMEWORKS = ("torch", "transformers", "tensorflow", "sklearn")


class Probes(msgspec.Struct):
    """The self-test, and ever longer prefixes of it, each with what it means if that is the first to fail."""

    whole: SelfTest
    shorter: list[tuple[SelfTest, str]]


def _make_probes(runner: Runner) -> Probes:
    whole = runner.manifest.self_test or record(runner)
    prefill = runner.manifest.plans.get("prefill")
    one_token = (
        "Even one token alone comes out wrong, so the fault is in the arithmetic and not in the cache."
    )
    few_tokens = "It loses earlier cache rows: one token alone is right, and the next ones are wrong."
    steps = [(1, 0, one_token), (2 * _FEW, 0, few_tokens)]
    if prefill and (block := prefill.tokens) <= whole.start:
        meaning = "Prefill is wrong, or decode does not see its rows. Decode alone is right."
        steps.append((block + _FEW, block, meaning))
    for name in runner.manifest.plans_of("decode")[:-1][:1]:
        if (shortest := runner.manifest.context_of(name)) < len(whole.ids):
            meaning = "It misplaces a later prefill block, or loses an earlier one."
            steps.append((shortest, min(whole.start, shortest - 1), meaning))
    return Probes(whole, [(record(runner, (whole.ids[:count], start)), text) for count, start, text in steps])


def _explain(runner: Runner, probes: Probes) -> str:
    for test, meaning in probes.shorter:
        if not replay(runner, test).passed:
            return meaning
    if runner.manifest.ladder_phases:
        return "It loses the cache in moving to the next length of the context. The shortest alone is right."
    prefill = runner.manifest.plans.get("prefill")
    if prefill and probes.whole.start > prefill.tokens:
        return "It misplaces a second prefill block, or loses the first: one block is right, and several are wrong."
    return "Short sequences are right, and a longer one is wrong."


class _Run:
    def __init__(self, bundle: Path, name: str, scratch: Path) -> None:
        self.trial = Trial(name)
        self._bundle = bundle
        self._scratch = scratch
        self._is_core_ml = name in COMPUTE_UNITS

    def save(self, stage: str) -> None:
        self.trial.stage = stage
        (self._scratch / f"{self.trial.name}.json").write_bytes(msgspec.json.encode(self.trial))

    def run(self) -> None:
        runner = self._load()
        if "decode" in runner.manifest.plans:
            self._time(runner, self._compare(runner))
        pipeline = find_pipeline(runner.manifest.pipeline)
        if pipeline.probe:
            self._compare_vectors(pipeline.load(pipeline.probe)(runner))
        if self._is_core_ml:
            self.save(PLACING)
            placement = Counter[str]()
            for package in runner.manifest.packages:
                for devices in read_placement(runner.folder / package.path, self.trial.name).values():
                    placement.update({device: sum(types.values()) for device, types in devices.items()})
            self.trial.placement = dict(placement.most_common())

    def _load(self) -> Runner:
        name = self.trial.name
        engine = select_engine("coreml", name) if self._is_core_ml else select_engine(name)
        runner = Runner(*open_bundle(self._bundle), engine)
        for package in runner.manifest.packages if self._is_core_ml else ():
            self.save(f"compiling {package.path}")
            loadable(runner.folder / package.path)  # once for all units, so it is not timed
        started = time.perf_counter()
        # A host does not score, and starts on a ladder's shortest length.
        later = {name for phase in ("prefill", "decode") for name in runner.manifest.plans_of(phase)[1:]}
        for plan in runner.manifest.plans.keys() - later - set(runner.manifest.plans_of("score")):
            for call in runner.manifest.plans[plan].calls:
                self.save(f"loading {call.function} of {call.package}")
                runner.executable(call)
        self.trial.load_seconds = time.perf_counter() - started
        return runner

    def _compare(self, runner: Runner) -> SelfTest:
        self.save("running the self-test")
        file = self._scratch / PROBES_FILE
        if self.trial.name == REFERENCE:
            file.write_bytes(msgspec.json.encode(_make_probes(runner)))
        probes = msgspec.json.decode(file.read_bytes(), type=Probes)
        if self.trial.name == REFERENCE and runner.manifest.self_test is None:
            return probes.whole  # it would be compared with itself
        result = replay(runner, probes.whole)
        is_finite = math.isfinite(result.worst)
        self.trial.error = result.worst if is_finite else None
        self.trial.tolerance = result.tolerance
        if result.passed:
            return probes.whole
        if not is_finite:
            self.trial.fault = "It gives logits that are not finite. An activation may have overflowed fp16."
        elif self.trial.name == REFERENCE:
            self.trial.fault = "The interpreter does not give the logits that were stored with the bundle."
        else:
            self.trial.fault = _explain(runner, probes)
        return probes.whole

    def _compare_vectors(self, probes: Iterable[tuple[str, int, Callable[[], Array]]]) -> None:
        """Run each plan's probe. The error is a share of the length of the reference's vector."""
        self.save("embedding")
        plans, lengths, runs = zip(*probes, strict=True)
        vectors = np.stack([run() for run in runs])
        started = time.perf_counter()
        runs[-1]()
        self.trial.prefill_rate = lengths[-1] / (time.perf_counter() - started)
        file = self._scratch / PROBES_FILE
        if self.trial.name == REFERENCE and np.isfinite(vectors).all():
            file.write_bytes(msgspec.json.encode(vectors.tolist()))
            return
        self.trial.tolerance = _VECTOR_TOLERANCE
        if not np.isfinite(vectors).all():
            self.trial.fault = "It gives vectors that are not finite. An activation may have overflowed fp16."
            return
        expected = np.array(msgspec.json.decode(file.read_bytes()))
        errors = {
            name: worst_row_error(ours, truth)
            for name, ours, truth in zip(plans, vectors, expected, strict=True)
        }
        self.trial.error = max(errors.values())
        if wrong := [name for name, error in errors.items() if error > _VECTOR_TOLERANCE]:
            self.trial.fault = f"Its vectors are not the portable engine's, in {', '.join(wrong)}."

    def _time(self, runner: Runner, test: SelfTest) -> None:
        self.save("timing")
        prompt = probe_tokens(runner, test.ids[: test.start])
        session, started = Session(runner), time.perf_counter()
        session.logits(prompt, test.start)
        prefilled, count = time.perf_counter(), min(_TIMED, session.room)
        for id in (test.ids * count)[:count]:
            session.logits(replace(Tokens.of([id]), given=prompt.given), 0)
        self.trial.prefill_rate = test.start / (prefilled - started)
        self.trial.decode_rate = count / (time.perf_counter() - prefilled)


def stopped(trial: Trial, cause: str) -> None:
    """Record why a trial stopped. Failing to read Core ML's compute plan is only a note, not a fault."""
    sentence = f"While {trial.stage}: {cause}"
    if trial.stage == PLACING:
        trial.note = sentence
    else:
        trial.fault = f"{trial.fault} {sentence}" if trial.fault else sentence


def main(bundle: str, name: str, scratch: str) -> None:
    """Run one trial, and save its result in `scratch`."""
    for framework in _UNUSED_FRAMEWORKS:
        sys.modules.setdefault(framework, None)  # type: ignore[arg-type]
    run = _Run(Path(bundle), name, Path(scratch))
    try:
        run.run()
    except CoremillError as error:
        stopped(run.trial, str(error.__cause__ or error))
    run.save("shutting down")


if __name__ == "__main__":
    main(*sys.argv[1:])

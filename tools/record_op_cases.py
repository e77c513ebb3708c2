"""Record the op tests that ship in coremltools' wheel, as cases for the interpreter.

    python -m tools.record_op_cases FOLDER [iOS14 iOS17 ...]

It runs a seeded sample of those tests under pytest, and saves what they would have sent to Core ML. A case
is a folder with model.mlpackage, inputs.npz, expected.npz and case.json. With several steps, which share
a state that starts at zero, the arrays' keys are "<step>:<name>". OP_CASES_SEED picks another sample.
"""

import gc
import json
import logging
import os
import random
import re
import subprocess
import sys
import types
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

logging.disable(logging.WARNING)  # coremltools lists each native library that only a Mac has
os.environ.update(PYMIL_TEST_TARGETS="mlprogram", TQDM_DISABLE="1")

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import testing_reqs
from coremltools.converters.mil.backend.mil.passes.sanitize_name_strings import NameSanitizer
from coremltools.converters.mil.mil.ops.tests import testing_utils

OPSETS = ("iOS14", "iOS15", "iOS16", "iOS17", "iOS18")
PER_TEST, PER_ITEM, MOST_BYTES = 8, 4, 2 << 20
SEED = os.environ.get("OP_CASES_SEED", "")
SKIPPED_FILES = re.compile("image_resizing|random|recurrent")
SKIPPED_CLASSES = re.compile("NonMaximum|TestList|TestCond|TestWhile|LocalResponse|SpaceToBatch|BatchToSpace")
OP_PARAMETERS = ("mode", "op_name", "op_type", "op")  # one test serves many ops, so every value is taken
DTYPES = {65568: np.float32, 65600: np.float64, 131104: np.int32, 65552: np.float16, 131080: np.int8}


def backends_for(_all, minimum, force_include_iOS15_test=False):
    """The test's own opset in fp16, which Apple runs by default, and iOS 18 in fp16 and fp32."""
    own = max(minimum, ct.target.iOS15)
    wanted = dict.fromkeys([("fp16", own), ("fp16", ct.target.iOS18), ("fp32", ct.target.iOS18)])
    return [testing_reqs.BackendConfig("mlprogram", precision, opset) for precision, opset in wanted]


def op_types(block):
    for operation in block.operations:
        yield operation.type
        for inner in operation.blocks:
            yield from op_types(inner)


def sample(name, items):
    """Shuffle, then take the items that show the most parameter values not yet seen."""
    if len(items) <= PER_TEST:
        return items
    random.Random(name + SEED).shuffle(items)
    pool = [
        (item, {(key, re.sub("0x[0-9a-f]+", "", repr(value))) for key, value in item.callspec.params.items()})
        for item in items[:400]
    ]
    seen, taken = set(), []
    while pool:
        novelty = [sum(100 if key in OP_PARAMETERS else 1 for key, _ in values - seen) for _, values in pool]
        item, values = pool.pop(novelty.index(max(novelty)))
        if len(taken) >= PER_TEST and not any(key in OP_PARAMETERS for key, _ in values - seen):
            break
        seen |= values
        taken.append(item)
    return taken


class Enough(Exception):
    """Stops a stress test that converts hundreds of models in a loop."""


@dataclass
class Case:
    model: ct.models.MLModel
    steps: list  # the inputs and the expected outputs of each
    compare_shapes: bool


class Recorder:
    """A pytest plug-in."""

    def __init__(self, folder):
        self.folder, self.counts, self.cases = folder, Counter(), []
        self.macos_version = ct.utils._macos_version
        testing_reqs.clean_up_backends = backends_for
        testing_utils.compare_backend = self.record
        ct.models.MLModel.make_state = lambda model: object()

    def record(
        self, mlmodel, input_key_values, expected_outputs, dtype, atol, rtol, also_compare_shapes, state
    ):
        if expected_outputs is None:
            return
        step = [
            {name: np.array(v) for name, v in each.items()} for each in (input_key_values, expected_outputs)
        ]
        if self.cases and self.cases[-1].model is mlmodel:
            self.cases[-1].steps.append(step)
        elif len(self.cases) == PER_ITEM:
            raise Enough
        else:
            self.cases.append(Case(mlmodel, [step], also_compare_shapes))

    def pytest_collection(self):
        ct.utils._macos_version = lambda: (15, 5)  # so that the marks skip what they would on a Mac

    def pytest_collection_modifyitems(self, items):
        ct.utils._macos_version = self.macos_version
        groups = defaultdict(list)
        for item in items:
            name, parameters = (
                item.nodeid.split("[")[0],
                getattr(getattr(item, "callspec", None), "params", {}),
            )
            if "backend" in parameters and not SKIPPED_CLASSES.search(name):
                groups[name].append(item)
        items[:] = [item for name, group in groups.items() for item in sample(name, group)]
        for name, module in list(sys.modules.items()):  # expect the failures of Apple silicon, not Intel's
            if ".ops.tests." in name and hasattr(module, "platform"):
                module.platform = types.SimpleNamespace(machine=lambda: "arm64")
        gc.freeze()  # each conversion collects garbage, which would walk every collected test

    def pytest_runtest_setup(self, item):
        self.cases, seed = [], zlib.crc32((item.nodeid + SEED).encode())
        np.random.seed(seed)
        random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self):
        try:
            return (yield)
        except Enough:
            return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            for index, case in enumerate(self.cases):
                self.counts[self.save(item.nodeid, index, case)] += 1
        return report

    def save(self, test, index, case):
        """Says what became of the case."""
        spec = case.model.get_spec()
        dtypes = {port.name: DTYPES.get(port.type.multiArrayType.dataType) for port in spec.description.input}
        outputs = [port.name for port in spec.description.output]
        inputs, expected = {}, {}
        for number, (given, wanted) in enumerate(case.steps):
            prefix = f"{number}:" if len(case.steps) > 1 else ""
            for name in given.keys() & dtypes.keys():  # the tests feed float32, and let Core ML cast it
                inputs[prefix + name] = np.atleast_1d(given[name]).astype(np.float32).astype(dtypes[name])
            for name, values in wanted.items():
                port = name if name in outputs else NameSanitizer(prefix="var_").sanitize_name(name)
                if port not in outputs or values.dtype == object:
                    return "with no such output"
                expected[prefix + port] = values
        if sum(values.nbytes for values in [*inputs.values(), *expected.values()]) > MOST_BYTES:
            return "too large"
        stem = re.sub(r"\W+", "_", test.split("[")[0].replace(".py", "").replace("test_", ""))
        folder = self.folder / f"{stem}_{zlib.crc32(test.encode()):08x}_{index}"
        folder.mkdir(parents=True, exist_ok=True)
        case.model.save(str(folder / "model.mlpackage"))
        np.savez_compressed(folder / "inputs.npz", **inputs)
        np.savez_compressed(folder / "expected.npz", **expected)
        function = spec.mlProgram.functions["main"]
        facts = {
            "test": test,
            "ops": sorted(set(op_types(function.block_specializations[function.opset])) - {"const"}),
            "steps": len(case.steps),
            "compare_shapes": case.compare_shapes,
        }
        (folder / "case.json").write_text(json.dumps(facts, indent=1))
        return "saved"


def record(folder, opset):
    root, recorder = Path(testing_utils.__file__).parent, Recorder(Path(folder).resolve())
    files = [
        str(file) for file in sorted(root.glob(f"{opset}/test_*.py")) if not SKIPPED_FILES.search(file.name)
    ]
    alone = ["--noconftest", "-c", os.devnull, f"--rootdir={root}", "-p", "no:cacheprovider"]
    # Some of Apple's tests fail without Core ML. They give no case, so their reports are not shown.
    pytest.main([*files, *alone, "-p", "no:terminal", "-W", "ignore"], plugins=[recorder])
    print(f"{opset}: {', '.join(f'{count} cases {fate}' for fate, count in recorder.counts.items())}")
    return 0 if recorder.counts else 1


def main(folder, *opsets):
    if len(opsets) == 1:
        return record(folder, *opsets)
    # A process for each: collected together with those of iOS 14, some tests of iOS 17 give no cases.
    commands = [
        [sys.executable, "-B", "-m", "tools.record_op_cases", folder, each] for each in opsets or OPSETS
    ]
    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(subprocess.call, commands))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

import gc

import pytest

import coremill
from coremill.checks.linting.lint import lint_programs
from coremill.checks.linting.rules import RULES
from coremill.formats import mil
from coremill.formats.coreml.writer import write_package
from tests.checks.linting.twins import CASES, noise, save
from tests.support.programs import FP16, Sketch
from tools import rules_page

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # coremltools on renamed ports


@pytest.mark.parametrize("name", CASES)
def test_a_rule_tells_a_broken_program_from_its_twin(name, tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # most of the time that coremltools takes on tiny programs

    def found(bad):
        report = coremill.lint(save(CASES[name](bad), tmp_path / str(bad)))
        return name.partition("-")[0] in [finding.rule for finding in report.findings]

    assert (found(True), found(False)) == (True, False)


def test_every_rule_has_twins():
    assert {name.partition("-")[0] for name in CASES} | {"G8"} == RULES.keys()


@pytest.mark.parametrize(("rows", "expected"), [(50_001, True), (50_000, False)])
def test_a_package_above_a_gigabyte_is_found_without_making_its_weights(rows, expected):
    sketch = Sketch()
    weight = mil.Streamed(mil.TensorType(FP16, (rows, 10_000)), lambda: pytest.fail("a weight was made"))
    sketch.returns(y=sketch.op("linear", (1, rows), x=sketch.input("x", (1, 10_000)), weight=weight))
    findings = lint_programs({"large": mil.Program.of(sketch.function)})
    assert ("G8" in [finding.rule for finding in findings]) == expected


@pytest.mark.parametrize("is_copied", [True, False])
def test_a_dense_weight_that_is_stored_twice_is_found(is_copied, tmp_path):
    weight, functions = mil.Immediate(noise(256, 256)), []
    for name in ("decode", "prefill"):
        sketch, own = Sketch(name), mil.Immediate(weight.array()) if is_copied else weight
        sketch.returns(y=sketch.op("linear", (1, 256), x=sketch.input("x", (1, 256)), weight=own))
        functions.append(sketch.function)
    write_package(mil.Program.of(*functions), tmp_path / "model.mlpackage")
    assert ("Q9" in coremill.lint(tmp_path / "model.mlpackage").rules("warning")) == is_copied


def test_the_page_of_rules_is_current():
    assert rules_page.PAGE.read_text("utf-8") == rules_page.render(), "Run: python -m tools.rules_page"

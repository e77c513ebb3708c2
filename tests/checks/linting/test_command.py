import shutil

import pytest

import coremill
from coremill.formats.mil import Mapped
from tests.checks.linting.twins import CASES, save
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.programs import Sketch

ARRAY = Mapped.array
COMPILED = """\
program(1.0)
{
    func main<ios16>(tensor<fp16, [8]> x) {
        tensor<fp16, [8]> gate = softplus(x = x)[name = tensor<string, []>("gate")];
    } -> (gate);
}
"""


@pytest.fixture
def faulty(tmp_path):
    sketch = Sketch()
    x = sketch.input("x", (8,))
    for op_type in ("silu", "softplus", "softplus", "softplus"):
        x = sketch.op(op_type, (8,), x=x)
    return sketch.returns(y=x).save(tmp_path)


def test_repeats_are_folded_and_errors_come_first(faulty):
    finished = run("lint", faulty, "--json")
    error, warning = finished.json["findings"]
    assert (finished.status, finished.json["passed"]) == (1, False)
    assert [error[key] for key in ("rule", "level", "op", "count")] == ["N5", "error", "softplus_1", 3]
    assert [place["op"] for place in error["places"]] == ["softplus_1", "softplus_2", "softplus_3"]
    assert (warning["rule"], warning["level"]) == ("N7", "warning")
    text = " ".join(run("lint", faulty).out.split())
    assert all(error[key] in text for key in ("message", "effect", "cure", "evidence"))
    assert "(2 more like it)" in text and "1 error (N5) and 1 warning (N7)." in text


@pytest.mark.parametrize(
    ("options", "status"),
    [("--ignore N5", 0), ("--ignore N5 --strict", 1), ("--ignore n5,N7 --strict", 0), ("--ignore N7", 1)],
)
def test_the_exit_status_follows_the_options(faulty, options, status):
    assert run("lint", faulty, *options.split()).status == status


def test_a_clean_result_promises_nothing(tiny_bundle):
    caveat = "The rules come from others' reports. Only a device can show where a model runs."
    finished = run("lint", tiny_bundle, "--strict")
    assert finished.status == 0 and "no known problem" in finished.out
    assert finished.out.splitlines()[-2:] == [f"{tiny_bundle}: no known problem.", caveat]


def test_another_tools_package_gets_a_cure_that_applies_to_it(tiny_llama, tmp_path):
    def cure(path):
        return next(finding.cure for finding in coremill.lint(path).findings if finding.rule == "G3")

    convert_plain(tiny_llama[0], tmp_path / "ours", context=48, precision="fp32")
    assert cure(tmp_path / "ours").startswith("Convert with")
    assert cure(save(CASES["G3"](True), tmp_path / "theirs")).startswith("Change this in the tool that made")


def test_a_compiled_model_is_linted_from_its_text(tmp_path):
    (folder := tmp_path / "gate.mlmodelc").mkdir()
    (folder / "model.mil").write_text(COMPILED)
    assert [(each.rule, each.op) for each in coremill.lint(folder).findings] == [("N5", "gate")]
    assert run("inspect", folder, "--json").json["packages"][0]["functions"][0]["op_counts"] == {
        "softplus": 1
    }


@pytest.mark.parametrize("command", ["lint", "inspect"])
def test_bad_input_is_named(command, bundle_folder, tmp_path):
    assert_refused(run(command, tmp_path / "absent"), "does not exist")
    assert_refused(run(command, tmp_path / "absent.mlpackage"), "does not exist")
    assert_refused(run(command, tmp_path), "not a bundle")
    next(bundle_folder.glob("chunk_2*/**/model.mlmodel")).write_bytes(b"\xff" * 40)
    assert_refused(run(command, bundle_folder), "chunk_2", "damaged")
    shutil.rmtree(bundle_folder / "chunk_2.mlpackage")
    assert_refused(run(command, bundle_folder), "chunk_2", "missing")


def test_an_unknown_rule_is_refused(faulty):
    assert_refused(run("lint", faulty, "--ignore", "X9"), "no rule 'X9'")


@pytest.mark.parametrize("command", ["lint", "inspect"])
def test_no_matrix_is_read(command, tiny_bundle, monkeypatch):
    read = []
    monkeypatch.setattr(Mapped, "array", lambda self: read.append(self.type.size) or ARRAY(self))
    assert run(command, tiny_bundle).status == 0
    assert max(read, default=0) <= 48  # a gain

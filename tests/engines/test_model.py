"""`Model`, as a script written for coremltools would use it."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from coremill import CoremillError
from coremill.engines.model import Model
from coremill.engines.select import select_engine
from coremill.errors import CoremillWarning, UnsupportedError
from coremill.formats import mil
from coremill.formats.coreml.writer import write_package
from tests.support.programs import FP16, INT32, Sketch


def scaler(name="main", factor=2, shape=(1, 2)):
    sketch = Sketch(name)
    x, count = sketch.input("x", shape), sketch.input("count", (1,), INT32)
    y = sketch.op("mul", shape, x=x, y=np.float16(factor))
    return sketch.returns(y=y, more=sketch.op("add", (1,), INT32, x=count, y=1))


GIVEN = {"x": [[1, 2]], "count": [4]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return scaler().save(tmp_path_factory.mktemp("scaler"))


def test_inputs_are_cast_and_outputs_are_float32_or_int32(path):
    outputs = Model(str(path)).predict({"x": np.int64([[1, 2]]), "count": np.float32([4])})
    np.testing.assert_array_equal(outputs["y"], np.float32([[2, 4]]), strict=True)
    np.testing.assert_array_equal(outputs["more"], np.int32([5]), strict=True)


def test_a_list_is_a_batch(path):
    outputs = Model(path).predict([GIVEN, GIVEN | {"count": [6]}])
    assert [item["more"].item() for item in outputs] == [5, 7]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            GIVEN | {"z": 1},
            r"no input 'z'. It declares: x: fp16 \[1, 2\]; count: int32 \[1\].*given: x, count, z",
        ),
        ({"x": [[1, 2]]}, r"needs the input 'count'.*given: x\."),
        (GIVEN | {"x": [1, 2]}, r"'x' .* declared as fp16 \[1, 2\], but was given shape \[2\]"),
        (GIVEN | {"x": "text"}, "a str that is not an array of numbers"),
        (GIVEN | {"x": [[1], [1, 2]]}, "a list that is not an array of numbers"),
        (np.zeros(2), "takes a dict"),
    ],
)
def test_a_wrong_input_shows_what_was_declared_and_given(path, given, message):
    with pytest.raises(CoremillError, match=message):
        Model(path).predict(given)


@pytest.mark.parametrize(
    ("flexibility", "shown"),
    [
        (mil.Flexibility((1, 2), enumerated=((1, 2), (1, 3))), r"\[1, 2\] or \[1, 3\]"),
        (mil.Flexibility((1, 2), ranges=((1, 1), (2, 3))), r"\[1, 2..3\]"),
    ],
)
def test_a_flexible_input_takes_only_its_declared_shapes(flexibility, shown, tmp_path):
    sketch = scaler(shape=(1, None))
    sketch.function.flexible["x"] = flexibility
    model = sketch.model(tmp_path)
    assert model.predict(GIVEN | {"x": [[1, 2, 3]]})["y"].tolist() == [[2, 4, 6]]
    assert model.predict(GIVEN)["y"].tolist() == [[2, 4]]
    with pytest.raises(CoremillError, match=shown + r", but was given shape \[1, 4\]"):
        model.predict(GIVEN | {"x": np.ones((1, 4))})


def test_functions_are_chosen_by_name_or_by_default(tmp_path):
    program = mil.Program.of(scaler("twice").function, scaler("thrice", 3).function, metadata={"by": "me"})
    program.default_function = "thrice"
    write_package(program, path := tmp_path / "two.mlpackage")
    default = Model(path)
    assert (default.function_name, default.predict(GIVEN)["y"].tolist()) == ("thrice", [[3, 6]])
    assert (list(default.input_description), default.user_defined_metadata) == (["x", "count"], {"by": "me"})
    assert Model(path, function_name="twice").predict(GIVEN)["y"].tolist() == [[2, 4]]
    with pytest.raises(CoremillError, match=r"no function 'main'. Choose from: twice, thrice"):
        Model(path, "main")


def test_ops_that_we_lack_are_refused_at_load_by_name(tmp_path):
    sketch = scaler()
    sketch.op("random_normal", (2,), shape=[2])
    with pytest.raises(UnsupportedError, match="lacks: random_normal"):
        sketch.model(tmp_path)


def test_a_shape_too_large_for_memory_is_refused_at_load(tmp_path):
    sketch = scaler()
    sketch.state("cache", (1 << 30, 1 << 20))
    with pytest.raises(
        CoremillError, match=r"'cache' as fp16 \[1073741824, 1048576\], which takes 4,194,304 GiB"
    ):
        sketch.model(tmp_path)


def test_wrong_engine_settings_are_explained(path):
    with pytest.raises(CoremillError, match="no engine 'gpu'"):
        Model(path, engine="gpu")
    with pytest.raises(CoremillError, match="cpu-and-ne"):
        Model(path, compute_units="ane")
    with pytest.warns(CoremillWarning, match="only to the coreml engine"):
        Model(path, engine="fp16", compute_units="all")


@pytest.mark.parametrize("engine", ["portable", "fp16", "ane-sim"])
def test_an_observer_sees_every_op_even_folded_ones(engine, tmp_path):
    sketch, seen = Sketch(), []
    folded = sketch.op("sqrt", (2,), x=np.float16([4, 9]))
    halves = sketch.several(
        "split", [mil.TensorType(FP16, (1,))] * 2, x=sketch.input("x", (2,)), num_splits=2, axis=0
    )
    model = sketch.returns(y=sketch.op("mul", (2,), x=folded, y=halves[1])).model(tmp_path, engine)
    model.predict(
        {"x": [1, 5]}, observer=lambda op, results: seen.append((op.type, [r.tolist() for r in results]))
    )
    assert seen == [("sqrt", [[2, 3]]), ("split", [[1], [5]]), ("mul", [[10, 15]])]


def test_values_are_freed_after_their_last_use(tmp_path):
    sketch, x = Sketch(), np.zeros(1 << 18, np.float16)
    value = sketch.input("x", x.shape)
    for _ in range(30):
        value = sketch.op("add", x.shape, x=value, y=np.float16(1))
    model = sketch.returns(y=value).model(tmp_path)
    model.predict({"x": x})
    tracemalloc.start()
    assert model.predict({"x": x})["y"][0] == 30
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20  # of 30 MiB


def test_a_function_in_memory_reads_its_streamed_weights_once():
    reads = []

    def produce():
        reads.append(1)
        return [np.float16(row).view(np.uint8) for row in ([1, 2], [3, 4])]

    sketch, weight = Sketch(), mil.Streamed(mil.TensorType(FP16, (2, 2)), produce)
    sketch.returns(y=sketch.op("linear", (2,), x=sketch.input("x", (2,)), weight=weight))
    executable = select_engine("portable").prepare(sketch.function)
    assert [executable.run({"x": x})["y"].tolist() for x in ([1, 0], [1, 1])] == [[1, 3], [3, 7]]
    assert len(reads) == 1


@pytest.mark.slow
def test_a_small_model_loads_no_heavy_library(path):
    script = (
        "import sys; from coremill.engines.model import Model;"
        f"Model(sys.argv[1], engine='fp16').predict({GIVEN});"
        "print({'llvmlite', 'numba', 'torch', 'coremltools'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"

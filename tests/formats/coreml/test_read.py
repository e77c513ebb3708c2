"""Both readers, on sound and on damaged models."""

import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coremill import CoremillError
from coremill.engines.select import select_engine
from coremill.formats import mil
from coremill.formats.coreml.reader import read_program
from coremill.formats.coreml.schema import messages
from tests.support.programs import Sketch

SEEDED = settings(max_examples=400, derandomize=True, deadline=None, database=None)
DATA = "Data/com.apple.CoreML"
WEIGHT = np.arange(12, dtype=np.float16).reshape(3, 4)

TEXT = r"""program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "1"}, {"note", "a \"quoted\" ; word"}})]
{
    func step<ios18>(state<tensor<fp16, [3]>> total, tensor<fp16, [4]> x) {
            tensor<fp16, [3, 4]> w = const()[name = string("w"), val = tensor<fp16, [3, 4]>(BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
            fp16 gain = const()[name = string("gain"), val = fp16(-0x1.8p-1)];
            tensor<fp16, [3]> product = linear(weight = w, x = x)[name = string("product")];
            tensor<fp16, [3]> old = read_state(input = total)[name = string("old")];
            tensor<fp16, [3]> new = add(x = old, y = product)[name = string("new")];
            write_state(data = new, input = total)[name = string("store")];
            tensor<fp16, [3]> y = mul(x = new, y = gain);
        } -> (y);
    func join<ios18>(tensor<fp16, [?]> x) [FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, tuple<string, dict<string, list<tensor<int32, [2]>, ?>>>>((("DefaultShapes", {{"x", [2]}}), ("RangeDims", {{"x", [[1, -1]]}})))] {
            tensor<fp16, [2]> tail = constexpr_lut_to_dense(indices = tensor<uint1, [2]>([1, 0]), lut = tensor<fp16, [1, 2, 1]>([[[-inf], [0x1p+3]]]))[name = string("tail")];
            tensor<fp16, [?]> both = concat(axis = int32(0), interleave = bool(false), values = (x, tail))[name = string("both")];
            tensor<fp16, [?]> a, tensor<fp16, [?]> b = split(axis = int32(0), num_splits = int32(2), x = both)[name = string("parts")];
        } -> (a, b);
    func pick<ios18>(tensor<int32, [1, ?]> ids, tensor<int32, [1]> shift) [CoreML_InputDefaultValues = dict<string, fp32>({{"shift", 7}}), FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, tuple<string, dict<string, dict<string, tensor<int32, [?]>>>>>((("DefaultShapes", {{"ids", [1, 1]}}), ("EnumeratedShapes", {{"one", {{"ids", [1, 1]}}}, {"many", {{"ids", [1, 64]}}}})))] {
            tensor<int32, [1, ?]> y = add(x = ids, y = shift)[name = string("y")];
        } -> (y);
}"""  # noqa: E501
OLDER_TEXT = re.sub(r"(?<!tensor<)\b(string|fp16|fp32|int32|uint64|bool)\b", r"tensor<\1, []>", TEXT).replace(
    "1.3", "1.0"
)


def write_both(folder):
    sketch = Sketch()
    product = sketch.op("linear", (3,), x=sketch.input("x", (4,)), weight=WEIGHT)
    part = sketch.op("slice_by_index", (2,), x=product, begin=[1], end=[3], end_mask=[False])
    package = sketch.returns(y=sketch.op("gelu", (2,), x=part, mode="EXACT")).save(folder)
    compiled = folder / "model.mlmodelc"
    shutil.copytree(package / DATA / "weights", compiled / "weights")
    (compiled / "model.mil").write_text(TEXT)
    (compiled / "metadata.json").write_text(
        json.dumps([{"defaultFunctionName": "join", "userDefinedMetadata": {"a": "b"}}])
    )
    return package, compiled


@pytest.fixture
def package(tmp_path):
    return write_both(tmp_path)[0]


@pytest.fixture
def compiled(tmp_path):
    return write_both(tmp_path)[1]


def test_a_package_reads_back_with_its_weight_mapped(package):
    function = read_program(package).functions["main"]
    assert [operation.type for operation in function.operations] == ["linear", "slice_by_index", "gelu"]
    (weight,) = function.operations[0].inputs["weight"]
    assert isinstance(weight, mil.Mapped)
    np.testing.assert_array_equal(weight.array(), WEIGHT, strict=True)


@pytest.mark.parametrize(
    "text", [TEXT, OLDER_TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")], ids=["1.3", "1.0", "crlf"]
)
def test_compiled_text_runs_in_both_syntaxes(compiled, text):
    (compiled / "model.mil").write_text(text)
    engine, program = select_engine("portable"), read_program(compiled)
    step, join, pick = (engine.load(compiled, name) for name in ("step", None, "pick"))
    state = step.make_state()
    step.run({"x": [1, 0, 0, 0]}, state)
    assert step.run({"x": [0, 1, 0, 0]}, state)["y"].tolist() == [-0.75, -6.75, -12.75]
    assert {k: v.tolist() for k, v in join.run({"x": [1, 2]}).items()} == {"a": [1, 2], "b": [8, -np.inf]}
    assert pick.run({"ids": [[1]]})["y"].tolist() == [[8]]
    assert join.function.flexible == {"x": mil.Flexibility((2,), ranges=((1, None),))}
    assert pick.function.flexible == {"ids": mil.Flexibility((1, 1), enumerated=((1, 1), (1, 64)))}
    assert program.metadata == {"a": "b"}


def test_compiled_text_may_hold_a_branch(compiled):
    branch = """tensor<fp16, [3]> y = cond(pred = bool(true))[name = string("y")]
        block0() { tensor<fp16, [3]> up = abs(x = new); } -> (up)
        block1() { } -> (gain);"""
    (compiled / "model.mil").write_text(TEXT.replace("tensor<fp16, [3]> y = mul(x = new, y = gain);", branch))
    blocks = read_program(compiled).functions["step"].operations[-1].blocks
    assert [block.outputs[0].name for block in blocks] == ["up", "gain"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("uint64(64)", "uint64(6400)", r"weight.bin is damaged: it has 152 bytes.*offset 6,400"),
        ("uint64(64)", "uint64(8)", "no weight starts at offset 8"),
        ("[3, 4]>(BLOB", "[3000000000, 4]>(BLOB", r"not the fp16 \[3000000000, 4\] that is declared"),
        ("@model_path/weights", "@model_path/../weights", "not a path inside"),
        ("@model_path/weights", "/weights", "not a path inside"),
        ("weight.bin", "gone.bin", "Cannot read .*gone.bin"),
        ("x = old", "x = older", "'older' is used, but nothing before defines it"),
        (
            "read_state(input =",
            "read_state(input",
            "model.mil is damaged: line 8 has 'total' where '=' should be",
        ),
        ("([1, 0])", "([1, 0, 1])", r"values that are not uint1 \[2\]"),
        ("([1, 0])", "(" + "[" * 5000, "line 14"),
        ("(y);\n}", "(y);", "it ends where 'func' should follow"),
        ("step<ios18>", "step<ios99>", "opset 'ios99'"),
    ],
    ids=lambda value: value[:20],
)
def test_damaged_text_names_its_cause(compiled, old, new, message):
    (compiled / "model.mil").write_text(TEXT.replace(old, new))
    with pytest.raises(CoremillError, match=message):
        read_program(compiled)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (f"{DATA}/weights/weight.bin", lambda data: data[:-1], "weight.bin is damaged: it has 151 bytes"),
        (f"{DATA}/weights/weight.bin", lambda data: b"", "weight.bin is damaged"),
        (
            f"{DATA}/weights/weight.bin",
            lambda data: b"version https://git-lfs.github.com/spec/v1",
            "LFS pointer",
        ),
        (f"{DATA}/model.mlmodel", lambda data: data[:100], "model.mlmodel is damaged"),
        (f"{DATA}/model.mlmodel", lambda data: b"", "model.mlmodel is damaged"),
        (f"{DATA}/model.mlmodel", lambda data: data.replace(b"/weights/", b"/../../a/"), "not a path inside"),
        (
            f"{DATA}/model.mlmodel",
            lambda _: messages("Model").Model(neuralNetwork={}).SerializeToString(),
            "only ML Programs",
        ),
        ("Manifest.json", lambda data: b"{}", "names no root model"),
    ],
)
def test_a_damaged_package_names_its_cause(package, file, damage, message):
    (package / file).write_bytes(damage((package / file).read_bytes()))
    with pytest.raises(CoremillError, match=message):
        read_program(package)


def test_what_is_no_model_is_explained(tmp_path):
    with pytest.raises(CoremillError, match="does not exist"):
        read_program(tmp_path / "absent.mlpackage")
    with pytest.raises(CoremillError, match=r"neither Manifest.json nor model.mil"):
        read_program(tmp_path)


@pytest.fixture(scope="module")
def victims(tmp_path_factory):
    return write_both(tmp_path_factory.mktemp("victims"))


def runs_or_is_refused(model, file, content, outcomes):
    """Any other exception fails the test."""
    sound = file.read_bytes()
    file.write_bytes(content)
    try:
        with outcomes:
            engine = select_engine("fp16")
            program = read_program(model)
            assert all(c.type.shape in (c.array().shape, None) for c in program.constants())
            for name in program.functions:
                executable = engine.load(model, name)
                function = executable.function
                shapes = {port.name: port.type.shape or () for port in function.inputs}
                shapes |= {name: each.default for name, each in function.flexible.items()}
                inputs = {name: np.ones([min(n or 1, 9) for n in shape]) for name, shape in shapes.items()}
                executable.run(inputs, executable.make_state())
    finally:
        file.write_bytes(sound)


@pytest.mark.slow
def test_a_package_with_any_bytes_changed_runs_or_is_refused(victims, outcomes):
    @SEEDED
    @given(
        st.sampled_from([f"{DATA}/model.mlmodel"] * 4 + [f"{DATA}/weights/weight.bin"]),
        st.randoms(use_true_random=True),
    )
    def check(file, random):
        content = bytearray((victims[0] / file).read_bytes())
        for _ in range(random.randint(1, 2)):
            content[random.randrange(len(content))] ^= random.choice([1, 2, 4, 8, 16, 32, 64, 128, 255])
        runs_or_is_refused(victims[0], victims[0] / file, content, outcomes)

    check()
    assert outcomes.passed and outcomes.refused


@pytest.mark.slow
def test_text_with_any_words_changed_runs_or_is_refused(victims, outcomes):
    @SEEDED
    @given(st.randoms(use_true_random=True))
    def check(random):
        words = re.findall(r"\w+|\W", TEXT)
        places = [place for place, word in enumerate(words) if not word.isspace()]
        for place in random.sample(places, random.randint(1, 2)):
            alike = [
                word
                for word in words
                if (word.isalpha(), word.isdigit()) == (words[place].isalpha(), words[place].isdigit())
            ]
            words[place] = random.choice([random.choice(alike)] * 4 + ["", "9" * 12, "9" * 30])
        text = "".join(words)
        runs_or_is_refused(
            victims[1],
            victims[1] / "model.mil",
            text[: random.choice([None] * 9 + places[-1:] + [place])].encode(),
            outcomes,
        )

    check()
    assert outcomes.passed and outcomes.refused

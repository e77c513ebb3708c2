"""Packages that coremltools made, so that no misreading is shared with our own writer."""

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.optimize import coreml as optimize
from PIL import Image

from coremill import CoremillError
from coremill.engines.interpreter import planning
from coremill.engines.model import Model
from coremill.errors import UnsupportedError
from coremill.formats.coreml.reader import read_program

pytestmark = pytest.mark.slow

WIDTH, CONTEXT = 64, 8


class Attention(torch.nn.Module):
    """Weights take 16 values, so that a 4-bit palette loses nothing."""

    def __init__(self):
        super().__init__()
        self.project, self.norm = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.LayerNorm(WIDTH)
        self.project.weight.data = (torch.randint(16, (3 * WIDTH, WIDTH)) - 7.5) / 32
        self.register_buffer("cache", torch.zeros(2, CONTEXT, WIDTH))

    def forward(self, x, mask):
        end = mask.shape[-1]
        start = end - x.shape[0]
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        self.cache[0:1, start:end] = key[None]
        self.cache[1:2, start:end] = value[None]
        scores = query @ self.cache[0, :end].T / WIDTH**0.5 + mask
        return x + scores.softmax(-1) @ self.cache[1, :end]


def palettized_trace(module, tokens, path):
    traced = torch.jit.trace(module, (torch.zeros(tokens, WIDTH), torch.zeros(tokens, 5)), check_trace=False)
    lengths = ct.RangeDim(tokens, CONTEXT, default=tokens)
    converted = ct.convert(
        traced,
        inputs=[
            ct.TensorType("x", (tokens, WIDTH), np.float16),
            ct.TensorType("mask", (tokens, lengths), np.float16),
        ],
        outputs=[ct.TensorType("y")],
        states=[ct.StateType(ct.TensorType(shape=(2, CONTEXT, WIDTH)), "cache")],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    config = optimize.OpPalettizerConfig(mode="unique", granularity="per_grouped_channel", group_size=32)
    optimize.palettize_weights(converted, optimize.OptimizationConfig(config)).save(str(path))
    return str(path)


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    torch.manual_seed(0)
    folder, module, functions = (
        tmp_path_factory.mktemp("traced"),
        Attention().eval(),
        ct.utils.MultiFunctionDescriptor(),
    )
    for name, tokens in (("prefill", 3), ("decode", 1)):
        functions.add_function(palettized_trace(module, tokens, folder / f"{name}.mlpackage"), "main", name)
    functions.default_function_name = "decode"
    ct.utils.save_multifunction(functions, str(folder / "merged.mlpackage"))
    return module, folder / "merged.mlpackage"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("large_model", [planning.LARGE_MODEL, 0], ids=["numpy", "kernels"])
@pytest.mark.parametrize(("engine", "limit"), [("portable", 0.003), ("fp16", 0.01)])
def test_a_stateful_palettized_trace_of_several_functions_matches_torch(
    merged, engine, limit, large_model, monkeypatch
):
    monkeypatch.setattr(planning, "LARGE_MODEL", large_model)
    module, path = merged
    prefill, decode = Model(path, "prefill", engine), Model(path, engine=engine)
    state, x = prefill.make_state(), torch.randn(6, WIDTH, generator=torch.manual_seed(1)).half().float()
    mask = torch.full((6, 6), -1e4).triu(1)
    with torch.no_grad():
        expected = module(x, mask)
    rows = [prefill.predict({"x": x[:3], "mask": mask[:3, :3]}, state)["y"]]
    rows += [
        decode.predict({"x": x[n : n + 1], "mask": mask[n : n + 1, : n + 1]}, state)["y"] for n in (3, 4, 5)
    ]
    np.testing.assert_allclose(np.concatenate(rows), expected, atol=limit)


def test_merged_functions_share_one_packed_weight(merged):
    first, second = (
        next(op.inputs["indices"][0] for op in function.operations if op.type == "constexpr_lut_to_dense")
        for function in read_program(merged[1]).functions.values()
    )
    assert first is second
    assert str(first.type) == f"uint4 [{3 * WIDTH}, {WIDTH}]"


def converted(shape, body, path, **options):
    program = mb.program([mb.TensorSpec(shape)], opset_version=ct.target.iOS16)(body)
    ct.convert(program, minimum_deployment_target=ct.target.iOS16, skip_model_load=True, **options).save(
        str(path)
    )
    return path


def test_an_image_input_takes_a_pillow_image(tmp_path):
    port = ct.ImageType("x", (1, 3, 2, 4), scale=0.5, color_layout=ct.colorlayout.BGR)
    path = converted(
        (1, 3, 2, 4),
        lambda x: mb.reduce_mean(x=x, axes=[2, 3], name="y"),
        tmp_path / "a.mlpackage",
        inputs=[port],
    )
    model = Model(path, compute_units=ct.ComputeUnit.CPU_ONLY)
    assert model.predict({"x": Image.new("RGB", (4, 2), (10, 20, 30))})["y"].tolist() == [[15, 10, 5]]
    with pytest.raises(CoremillError, match="Pillow image of mode 'RGB'"):
        model.predict({"x": np.zeros((1, 3, 2, 4))})


def test_a_loop_can_be_read_but_not_interpreted(tmp_path):
    def count_up(x):
        return mb.while_loop(
            _cond=lambda n: mb.less(x=n, y=9.0), _body=lambda n: (mb.add(x=n, y=1.0),), loop_vars=(x,)
        )

    path = converted((1,), count_up, tmp_path / "a.mlpackage", compute_precision=ct.precision.FLOAT32)
    (loop,) = read_program(path).functions["main"].operations
    assert [[op.type for op in block.operations] for block in loop.blocks] == [["less"], ["add"]]
    with pytest.raises(UnsupportedError, match="lacks: while_loop"):
        Model(path, engine="portable")


def test_a_classifier_can_be_read(tmp_path):
    labels = ct.ClassifierConfig(["cat", "dog"])
    path = converted((1, 2), lambda x: mb.softmax(x=x), tmp_path / "a.mlpackage", classifier_config=labels)
    assert read_program(path).functions["main"].operations[-1].inputs["classes"][0].array().tolist() == [
        "cat",
        "dog",
    ]

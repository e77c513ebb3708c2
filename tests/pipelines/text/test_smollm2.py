"""Real weights."""

import pytest
import torch

import coremill
from tests.support.apple import load_with_coremltools
from tests.support.converting import convert_plain

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def bundle_path(smollm2, tmp_path_factory):
    return convert_plain(smollm2[0], tmp_path_factory.mktemp("smollm2") / "bundle", context=256).path


def test_the_reply_is_transformers_greedy_reply(smollm2, bundle_path):
    _, model, tokenizer = smollm2
    question = "Why is the sky blue?"
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = model.generate(**inputs, max_new_tokens=32, do_sample=False)[
            0, inputs.input_ids.shape[1] :
        ]
    result = coremill.load(bundle_path, "portable").generate(question, max_tokens=32)
    assert result.tokens == expected.tolist()
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_verify_passes_on_both_stages(bundle_path):
    report = coremill.verify(bundle_path, engine="fp16")
    assert [(stage.engine, stage.passed) for stage in report.stages] == [("portable", True), ("fp16", True)]


def test_coremltools_loads_the_head(bundle_path):
    _, program = load_with_coremltools(bundle_path / "head_1.mlpackage")
    assert [output.shape for output in program.functions["decode"].outputs] == [(1, 8, 16384)] * 3

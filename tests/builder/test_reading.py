"""Finding a checkpoint's architecture."""

import pytest

import coremill
from tests.support.checkpoints import edit_json


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"model_type": "qwen3_moe"}, "The nearest that it does: qwen3, "),
        ({"model_type": "gemma3n"}, "The nearest that it does: gemma3, "),
        ({"model_type": "camembert"}, "The nearest that it does: bert"),
        (
            {"model_type": "llava", "text_config": {"model_type": "mistral"}},
            "The nearest that it does: mistral, ",
        ),
        ({"model_type": "rwkv"}, "does not convert. Supported: bert, "),
    ],
)
def test_an_unknown_architecture_is_refused_with_the_nearest(llama_folder, tmp_path, config, phrase):
    edit_json(llama_folder / "config.json", **config)
    with pytest.raises(coremill.UnsupportedError, match=phrase):
        coremill.convert(llama_folder, tmp_path / "bundle")

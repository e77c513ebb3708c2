"""Tiny bundles with each kind of cache, for the tests of saved chats."""

from tests.pipelines.text.test_parity import MODELS
from tests.support.checkpoints import save_tiny
from tests.support.converting import convert_plain

LADDER = 30, 70, 200  # a chat leaves each length between its turns
KINDS = {
    "state": ("llama", {"cache": "state"}),
    "io": ("llama", {"cache": "io"}),
    "ladder": ("llama", {"cache": "state", "context": LADDER}),
    "rings": ("gemma3", {"cache": "io", "context": LADDER}),
    "recurrent": ("qwen3_5", {"cache": "state", "context": LADDER}),
    "convolution": ("lfm2", {"cache": "io"}),
    "anemll": ("llama", {"layout": "anemll"}),
}


def convert_kind(kind, folder):
    family, options = KINDS[kind]
    model_type, settings = MODELS[family]
    save_tiny(folder / "source", model_type, **settings)
    convert_plain(folder / "source", folder / "bundle", **{"context": 200, "batch": 8, "chunks": 2} | options)
    return folder / "bundle"

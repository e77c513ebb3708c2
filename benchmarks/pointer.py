"""Memory for a D1A export of E2B's true shape, with random weights."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.support.checkpoints import random_tensor, tensor_shapes
from benchmarks.support.figures import Figure
from benchmarks.support.processes import coremill, python
from coremill.formats.tensors import Array, Shape
from coremill.formats.tensors.safetensors_file import StoredTensor, write_safetensors
from coremill.utils.files import size_on_disk

VOCABULARY, GROUP, PREFIX = 262144, 64, "language_model.model."
E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
QUANTIZATION = {
    "bits": 8,
    "group_size": GROUP,
    f"{PREFIX}embed_tokens_per_layer": {"bits": 4, "group_size": GROUP},
}
_WORDS = np.random.default_rng(0).integers(1 << 32, size=1 << 20, dtype=np.uint32)

# The rise of the peak while the host reads the rows of a full request, from tokens that all differ.
_LOOK_UPS = """
import resource, sys, time
import numpy as np
from coremill.formats.manifest.roles import TableRows
from coremill.formats.opening import open_bundle
from coremill.runtime.tables import Tables

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

folder, manifest = open_bundle(sys.argv[1])
ids = np.random.default_rng(0).choice(manifest.vocabulary, 512, replace=False)
before, started, tables = peak(), time.perf_counter(), Tables.of_bundle(folder, manifest)
names = {port.role.table for port in manifest.inputs("decide") if isinstance(port.role, TableRows)}
rows = [tables.rows(name, ids) for name in names]
ports = [each.astype(np.float16) for each in rows]
print(peak() - before, time.perf_counter() - started)
"""


def _quantized(module: str, shape: Shape) -> dict[str, StoredTensor]:
    """Even codes, with scales and biases that centre them on 0 with a spread of 1/sqrt(fan-in)."""
    (rows, width), bits = shape, QUANTIZATION.get(module, QUANTIZATION)["bits"]
    words, step = width * bits // 32, (12 / width) ** 0.5 / 2**bits

    def codes(start: int, stop: int) -> Array:
        count = (stop - start) * words
        first = zlib.crc32(f"{module}{start}".encode()) % (len(_WORDS) - count)
        return _WORDS[first : first + count].reshape(-1, words)

    def constant(part: str, value: float) -> StoredTensor:
        def read_rows(start: int, stop: int) -> Array:
            return np.full((stop - start, width // GROUP), value, np.float16)

        return StoredTensor(f"{module}.{part}", (rows, width // GROUP), read_rows, np.dtype(np.float16))

    parts = [
        StoredTensor(f"{module}.weight", (rows, words), codes, np.dtype(np.uint32)),
        constant("scales", step),
        constant("biases", -step * (2**bits - 1) / 2),
    ]
    return {part.name: part for part in parts}


def _save_tokenizer(folder: Path) -> None:
    """As many tokens as Gemma's, and two merges for most, since loading them is part of the peak."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    special = ["<pad>", "<eos>", "<bos>", *(f"<unused{number}>" for number in range(5))]
    pairs = [first + second for first in letters for second in letters]
    triples = [pair + letter for pair in pairs[: VOCABULARY // len(letters)] for letter in letters]
    tokens = [*special, *letters, *pairs, *triples][:VOCABULARY]
    merges = [(t[:cut], t[cut:]) for t in tokens[len(special) :] for cut in range(1, len(t))]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "pad_token": "<pad>"}))


def save_random_e2b(folder: Path) -> int:
    """Gives the number of parameters."""
    from transformers import Gemma4TextConfig, Gemma4TextModel

    text, tensors = Gemma4TextConfig(**E2B), {}
    shapes = tensor_shapes(Gemma4TextModel, text)
    for name, shape in shapes.items():
        if len(shape) == 2:
            tensors.update(_quantized(PREFIX + name.removesuffix(".weight"), shape))
        else:
            tensors[PREFIX + name] = random_tensor(name, shape)
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", tensors)
    head = {"q.weight": (256, 1536), "k.weight": (256, 1536), "q.bias": (256,), "k.bias": (256,)}
    write_safetensors(folder / "head.safetensors", {name: random_tensor(name, s) for name, s in head.items()})
    config = {"model_type": "gemma4", "text_config": text.to_dict(), "quantization": QUANTIZATION}
    (folder / "config.json").write_text(json.dumps(config))
    ids = {"leading_ids": [2], "delimiter_ids": [3, 4, 5, 6, 7], "pad_id": 0}
    export = {"format": "d1a-mlx", "format_version": 1, "temperature": 1.45, **ids}
    (folder / "d1a_config.json").write_text(json.dumps(export))
    _save_tokenizer(folder)
    return sum(int(np.prod(shape)) for name, shape in shapes.items() if not name.endswith("layer_scalar"))


def run(scratch: Path) -> Iterator[Figure]:
    export, bundle = scratch / "export", scratch / "bundle"
    yield Figure("E2B-shaped export: parameters", save_random_e2b(export))
    converted = coremill("convert", export, "-o", bundle)
    yield Figure("convert: peak memory", converted.peak_mib, "MiB", at_most=1024)
    yield Figure("convert: time", converted.seconds, "s")
    sizes = [size_on_disk(package) / 1e6 for package in bundle.glob("*.mlpackage")]
    yield Figure(f"largest of {len(sizes)} packages", max(sizes), "MB", at_most=1000)
    added, seconds = map(float, python("-c", _LOOK_UPS, bundle).output.split())
    yield Figure("host look-ups for 512 tokens: added memory", added, "MiB", at_most=100)
    yield Figure("host look-ups for 512 tokens: time", 1000 * seconds, "ms")

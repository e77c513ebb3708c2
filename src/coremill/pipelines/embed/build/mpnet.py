"""Read MPNet: RoBERTa with no token types, and with a learned bias on attention for each relative position."""

from dataclasses import replace
from functools import partial

import numpy as np

from coremill.builder.checkpoint import Checkpoint
from coremill.builder.layers.network import Network
from coremill.builder.readers import BlockNames
from coremill.formats.tensors import Array, LazyTensor
from coremill.pipelines.embed.build import bert
from coremill.pipelines.embed.build.heads import is_classifier, read_classifier, tanh

_NAMES = BlockNames(
    norms=("attention.LayerNorm", "output.LayerNorm"),
    mlp=("intermediate.dense", "output.dense"),
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
)
# transformers fixes these, whatever the config says.
_FIRST_POSITION = 2
_BUCKET_STARTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)  # distances: from 8 on, steps of √2
_BUCKETS = 32  # the second half is for keys that follow the query


def own_name(name: str) -> str:
    """Return a tensor's name without a task model's prefix."""
    return name.removeprefix("mpnet.")


def _bias(table: LazyTensor, tokens: int) -> LazyTensor:
    def read_heads(start: int, stop: int) -> Array:
        ahead = np.arange(tokens) - np.arange(tokens)[:, None]
        buckets = np.digitize(np.abs(ahead), _BUCKET_STARTS) + (ahead > 0) * (_BUCKETS // 2)
        return np.asarray(table.floats().T[start:stop, buckets])

    return LazyTensor(f"{table.name} for {tokens} tokens", (table.shape[1], tokens, tokens), read_heads)


def read(checkpoint: Checkpoint) -> Network:
    """Read an MPNet checkpoint."""
    config, weights = checkpoint.config, checkpoint.weights
    rows = config.integer("relative_attention_num_buckets", _BUCKETS, _BUCKETS)
    table = weights.take("encoder.relative_attention_bias.weight", rows, config.size("num_attention_heads"))
    layers = [
        replace(layer, bias=partial(_bias, table)) for layer in bert.read_layers(config, weights, _NAMES)
    ]
    decoder = bert.assemble(config, weights, layers, _FIRST_POSITION, has_types=False)
    if not is_classifier(checkpoint):
        return Network(decoder)
    head = read_classifier(weights, decoder.hidden_size, "classifier.dense", tanh, "classifier.out_proj")
    return Network(decoder, (head,))

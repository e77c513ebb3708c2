"""Tiny bundles with the files, ports and keys of ANEMLL 0.3.5, traced from torch and converted by coremltools.

The facts come from Anemll/Anemll:
- anemll/ane_converter/gemma3_converter.py: the ports and states, the monolithic functions, and each piece's argmax.
- anemll/ane_converter/argmax.py: the later head, which has one argmax over the padded pieces.
- anemll/models/gemma3_model.py: how each function writes the caches, and that a sliding layer takes the mask's first
  columns. So `prefill_rotate` is not causal here either, and a static `prefill` writes every block at the start.
- anemll/utils/combine_models.py: the names of files and functions.
- anemll/utils/generate_meta_yaml.py: the keys.
"""

import json
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import coremltools as ct
import numpy as np
import torch
import yaml

from tests.support.checkpoints import reference_logits, save_tiny, save_tokenizer

CONTEXT, WINDOW, BATCH = 128, 20, 8  # a block would straddle the window's end
TOKENS = 259  # the head has more rows
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "tie_word_embeddings": False,  # or a random model only repeats its last token
}


@dataclass(frozen=True)
class Form:
    """`prefill` is how that function writes the cache: "dynamic", "update_mask" or "static"."""

    model_type: str
    prefix: str
    prefill: str
    chunks: int = 0  # none is monolithic
    argmax: str | None = None
    split_rotate: bool = False

    @property
    def slides(self):
        return self.prefix == "gemma3"


FORMS = {
    "argmax": Form("llama", "llama", "dynamic", chunks=2, argmax="each"),
    "monolithic": Form("qwen2", "qwen25", "dynamic"),
    "gemma": Form("gemma3_text", "gemma3", "dynamic", chunks=2),
    "gemma-split": Form("gemma3_text", "gemma3", "update_mask", chunks=2, split_rotate=True),
    "gemma-monolithic": Form("gemma3_text", "gemma3", "static", argmax="stacked"),
}


def piece_sizes(form, vocabulary):
    return [len(piece) for piece in np.array_split(range(vocabulary), 8 if form.prefix == "llama" else 16)]


def rms_norm(module, x, shift):
    doubled = torch.cat([x, -x], -1)
    width = len(module.weight)
    return torch.nn.functional.layer_norm(doubled, (2 * width,), eps=1e-6)[..., :width] * (
        module.weight + shift
    )


class Head(torch.nn.Module):
    def __init__(self, source, form):
        super().__init__()
        self.form = form
        self.pieces = [
            piece.clone() for piece in source.lm_head.weight.split(piece_sizes(form, source.vocab_size))
        ]
        self.names = [f"logits{number + 1}" for number in range(len(self.pieces))]
        if form.argmax:
            self.names = ["argmax_idx", "argmax_val"]

    def forward(self, hidden_states):
        logits = [torch.nn.functional.linear(hidden_states, piece) for piece in self.pieces]
        if self.form.argmax == "each":
            best = [each.argmax(-1, keepdim=True) for each in logits]
            values = [each.gather(-1, index) for each, index in zip(logits, best, strict=True)]
            return torch.cat([index.int() for index in best], -1)[0, 0], torch.cat(values, -1)[0, 0]
        if self.form.argmax == "stacked":
            gaps = [len(self.pieces[0]) - len(piece) for piece in self.pieces]
            padded = [
                torch.nn.functional.pad(x, (0, gap), value=-65504.0)
                for x, gap in zip(logits, gaps, strict=True)
            ]
            rows = torch.cat(padded, 1)[0]
            return rows.argmax(-1).int(), rows.amax(-1)
        return tuple(logits)


class Layers(torch.nn.Module):
    """One function of a chunk, or with no `layers` of a monolithic model."""

    def __init__(self, source, form, function, layers=None):
        super().__init__()
        self.body, self.form, self.function = source.model, form, function
        self.head = None if layers or (form.slides and "prefill" in function) else Head(source, form)
        self.is_whole, self.layers = not layers, layers or range(len(source.model.layers))
        self.tokens = BATCH if "prefill" in function else 1
        self.kinds = source.config.layer_types if form.slides else ["all"] * len(self.body.layers)
        self.heads, self.size = source.config.num_key_value_heads, self.body.layers[0].self_attn.head_dim
        names = {
            "all": "kv_cache_0",
            "sliding_attention": "kv_cache_local",
            "full_attention": "kv_cache_global",
        }
        self.caches = {kind: names[kind] for kind in self.kinds}
        self.model = torch.nn.ModuleDict({"model": torch.nn.Module()})  # for the states' prefix
        self.tables = {}
        for kind, name in self.caches.items():
            slots = WINDOW if kind == "sliding_attention" else CONTEXT
            shape = (2 * self.kinds.count(kind), self.heads, slots, self.size)
            self.model["model"].register_buffer(name, torch.zeros(shape))
            rope = self.body.rotary_emb(
                torch.zeros(1), torch.arange(2 * CONTEXT)[None], *[kind] * form.slides
            )
            self.tables[kind] = [table[0] for table in rope]

    def store(self, kind, row, new, start, update_mask):
        cache, count = getattr(self.model["model"], self.caches[kind]), self.tokens
        slots = WINDOW if kind == "sliding_attention" else CONTEXT
        if "rotate" in self.function and kind == "sliding_attention":
            cache[row : row + 1] = torch.cat([cache[row : row + 1, :, count:], new], 2)
        elif update_mask is not None:
            places = update_mask[:, :, :slots].expand(1, self.heads, slots, count)
            kept = cache[row : row + 1] * (1 - places.sum(-1, keepdim=True).clamp(max=1))
            cache[row : row + 1] = kept + torch.einsum("bhtd,bhst->bhsd", new, places)
        elif count > 1 and self.form.prefill == "static":
            cache[row : row + 1, :, :count] = new
        else:
            cache[row : row + 1, :, start : start + count] = new
        return cache[row : row + 1], slots

    def attend(self, index, x, positions, mask, start, update_mask):
        attention, kind, half = self.body.layers[index].self_attn, self.kinds[index], self.size // 2
        query, key, value = (
            project(x).view(1, self.tokens, -1, self.size).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if self.form.slides:
            query, key = rms_norm(attention.q_norm, query, 1), rms_norm(attention.k_norm, key, 1)
        cos, sin = (table[positions] for table in self.tables[kind])
        query, key = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (query, key))
        row = self.kinds[:index].count(kind)
        keys, slots = self.store(kind, row, key, start, update_mask)
        values, _ = self.store(kind, row + self.kinds.count(kind), value, start, update_mask)
        keys, values = (
            each[:, :, None].repeat(1, 1, attention.num_key_value_groups, 1, 1).view(1, -1, slots, self.size)
            for each in (keys, values)
        )
        scores = query @ keys.transpose(2, 3) * attention.scaling + mask[..., :slots]
        return attention.o_proj((scores.softmax(-1) @ values).transpose(1, 2).reshape(1, self.tokens, -1))

    def forward(self, x, position_ids, causal_mask, current_pos, update_mask=None):
        x, shift = self.body.embed_tokens(x) if self.is_whole else x, int(self.form.slides)
        for index in self.layers:
            layer = self.body.layers[index]
            normed = rms_norm(layer.input_layernorm, x, shift)
            attended = self.attend(index, normed, position_ids, causal_mask, current_pos, update_mask)
            if self.form.slides:
                x = x + rms_norm(layer.post_attention_layernorm, attended, 1)
                fed = layer.mlp(rms_norm(layer.pre_feedforward_layernorm, x, 1))
                x = x + rms_norm(layer.post_feedforward_layernorm, fed, 1)
            else:
                x = x + attended
                x = x + layer.mlp(rms_norm(layer.post_attention_layernorm, x, 0))
        for cache in self.model.buffers():  # every chunk declares every state, and must read it
            x = x + (cache[0, 0, 0, 0] * 0.0).view(1, 1, 1)
        if self.layers.stop < len(self.body.layers):
            return x
        if self.tokens > 1 and not self.head:
            return x[:, :1]
        x = rms_norm(self.body.norm, x, shift)
        return self.head(x) if self.head else x


def convert(module, inputs, outputs, path, states=(), flexible=None):
    """`inputs` are shapes by name."""
    types = {name: np.int32 if name.endswith(("_ids", "_pos")) else np.float16 for name in inputs}
    samples = [
        torch.zeros(shape, dtype=torch.int32 if types[n] is np.int32 else None) for n, shape in inputs.items()
    ]
    traced = torch.jit.trace(module.eval(), tuple(samples), check_trace=False)
    for _, cache in states:
        cache.zero_()
    ct.convert(
        traced,
        inputs=[ct.TensorType(name, flexible or shape, types[name]) for name, shape in inputs.items()],
        outputs=[
            ct.TensorType(name, dtype=np.int32 if name == "argmax_idx" else np.float16) for name in outputs
        ],
        states=[
            ct.StateType(ct.TensorType(shape=cache.shape, dtype=np.float16), name) for name, cache in states
        ],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    ).save(str(path))


def save_functions(source, form, functions, layers, path):
    combined = ct.utils.MultiFunctionDescriptor()
    with tempfile.TemporaryDirectory() as scratch:
        for function in functions:
            module = Layers(source, form, function, layers)
            count = module.tokens
            inputs = (
                {"hidden_states": (1, count, source.config.hidden_size)}
                if layers
                else {"input_ids": (1, count)}
            )
            inputs |= {"position_ids": (count,), "causal_mask": (1, 1, count, CONTEXT), "current_pos": (1,)}
            if (function, form.prefill) == ("prefill", "update_mask"):
                inputs["update_mask"] = (1, 1, CONTEXT, count)
            outputs = module.head.names if module.head else ["output_hidden_states"]
            part = Path(scratch, f"{function}.mlpackage")
            convert(module, inputs, outputs, part, list(module.model.named_buffers("model")))
            combined.add_function(str(part), "main", function)
        combined.default_function_name = functions[0]
        ct.utils.save_multifunction(combined, str(path))


def save_models(source, form, folder):
    """Returns the keys of meta.yaml that name the models."""
    plain, rotating = ["infer", "prefill"], ["infer_rotate", "prefill_rotate"] * form.slides
    if not form.chunks:
        name = f"{form.prefix}_monolithic_full"
        save_functions(source, form, plain + rotating, None, folder / f"{name}.mlpackage")
        return {
            "lut_bits": "none",
            "monolithic_model": f"{name}.mlmodelc",
            "functions": sorted(plain + rotating),
        }
    names = {part: f"{form.prefix}_{part}" for part in ("embeddings", "lm_head")}
    embeddings, head = (folder / f"{name}.mlpackage" for name in names.values())
    shapes = ct.EnumeratedShapes([[1, 1], [1, BATCH]], default=[1, 1])
    convert(source.model.embed_tokens, {"input_ids": (1, 1)}, ["hidden_states"], embeddings, flexible=shapes)
    module = Head(source, form)
    convert(module, {"hidden_states": (1, 1, source.config.hidden_size)}, module.names, head)
    stems = [f"{form.prefix}_FFN_PF_chunk_{number + 1:02}of{form.chunks:02}" for number in range(form.chunks)]
    files = {"": plain, "_rot": rotating} if form.split_rotate else {"": plain + rotating}
    for stem, layers in zip(stems, np.array_split(range(len(source.model.layers)), form.chunks), strict=True):
        for ending, functions in files.items():
            path = folder / f"{stem}{ending}.mlpackage"
            save_functions(source, form, functions, range(layers[0], layers[-1] + 1), path)
    names |= {"ffn": stems[0]} | ({"pf": f"{stems[0]}_rot"} if form.split_rotate else {})
    keys = dict.fromkeys(("lut_embeddings", "lut_ffn", "lut_lmhead"), "none") | {"num_chunks": form.chunks}
    return keys | {key: f"{name}.mlmodelc" for key, name in names.items()}


def assert_greedy(form, source, prompt, made):
    """Each token is transformers' best, of the rows that have a token, or within fp16's rounding of it.

    An argmax head shows one row of each piece, so a row with no token that wins its piece hides the rest of that.
    """
    logits = reference_logits(source, [*prompt, *made])[len(prompt) - 1 : -1]
    if FORMS[form].argmax:
        for piece in np.array_split(
            range(source.vocab_size), len(piece_sizes(FORMS[form], source.vocab_size))
        ):
            logits[np.ix_(piece[logits[:, piece].argmax(axis=1)] >= TOKENS, piece)] = -np.inf
    np.testing.assert_allclose(logits[range(len(made)), made], logits[:, :TOKENS].max(axis=1), atol=0.01)


def save_release(root, name):
    """Saves a checkpoint in `root / "source"`, and its bundle in `root / "bundle"`. Returns transformers' model."""
    form, folder = FORMS[name], root / "bundle"
    source = save_tiny(root / "source", form.model_type, **GEMMA if form.slides else {}).requires_grad_(False)
    save_tokenizer(folder)
    with warnings.catch_warnings(action="ignore"):
        models = save_models(source, form, folder)
    sizes = piece_sizes(form, source.vocab_size)
    optional = {
        "argmax_in_model": bool(form.argmax),
        "split_rotate": form.split_rotate,
        "sliding_window": form.slides and WINDOW,
        "update_mask_prefill": form.prefill == "update_mask",
        "prefill_dynamic_slice": form.prefill == "dynamic",
    }
    parameters = {"context_length": CONTEXT, "batch_size": BATCH, "model_prefix": form.prefix, **models}
    parameters |= {"split_lm_head": len(sizes), "vocab_size": source.vocab_size, "lm_head_chunk_sizes": sizes}
    parameters |= {key: value for key, value in optional.items() if value}
    info = {
        "name": f"anemll-tiny-ctx{CONTEXT}",
        "version": "0.3.5",
        "license": "MIT",
        "architecture": form.model_type,
    }
    info |= {} if form.chunks else {"model_type": "monolithic"}
    (folder / "meta.yaml").write_text(yaml.safe_dump({"model_info": info | {"parameters": parameters}}))
    (folder / "config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "model_type": form.prefix})
    )
    return source

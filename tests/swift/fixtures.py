"""Bundles for the Swift tests, with what Python and transformers make of them."""

import json
import sys
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import transformers

import coremill
from coremill.pipelines.vision.recipe import SURYA_OCR
from tests.pipelines.text.test_parity import MODELS
from tests.support import vocabularies
from tests.support.checkpoints import SPECIAL_TOKENS, random_ids, save_tiny, save_tokenizer
from tests.support.converting import convert_plain
from tests.support.mlx_exports import WIDE, export
from tests.swift import input_fixtures
from tests.swift.draws import swifts_draws

CONTEXT, BATCH = 44, 8
MARGIN = 0.02  # between the two best logits, so that rounding to fp16 cannot change a token
VARIANTS = {
    "anemll": {"layout": "anemll", "chunks": 2},
    "embeds": {"layout": "embeds"},
    "separate": {"separate": True, "chunks": 2, "step": 4},
    "fp32": {"precision": "fp32", "cache": "io"},
    "compressed": {"lut": 4, "embedding_bits": 8},
}
SHARED = {
    "shared-plain": {},
    "shared-int8": {"int8": True},
    "shared-palettes": {"lut": 3, "head_lut": 3, "calibrate": True},
}
LADDER = 12, 26, CONTEXT
LADDERS = [
    ("llama", "state"),
    ("gemma3", "state"),
    ("gemma3", "io"),
    ("gemma4", "io"),
    ("lfm2", "io"),
    ("qwen3_5", "state"),
]
SAMPLINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 0.9, "top_k": 40, "top_p": 0.7, "min_p": 0.2},
    {"temperature": 1.0, "min_p": 0.3},
    {"repetition_penalty": 1.8},
    {"presence_penalty": -1.5, "frequency_penalty": 0.4},
    {"temperature": 0.5, "logit_bias": {"7": 4.0, "9": 3.5}},
]
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant:{% if enable_thinking %}<think>{% endif %}"""
CITY = {"type": "object", "properties": {"zone": {"type": "integer"}, "city": {"enum": ["Århus"]}}}


def reply(bundle, length):
    """For the first random prompt whose greedy reply has no near tie. `logits` keeps every `step`th score."""
    for seed in range(200):
        prompt = random_ids(length, 259, seed)
        made = bundle.generate(prompt, max_tokens=4, end_ids=[0])
        logits = bundle.logits([*prompt, *made.tokens[:-1]], length - 1)
        best = np.sort(logits[:, :259])[:, -2:]
        if (best[:, 1] - best[:, 0]).min() > MARGIN:
            step = logits.shape[1] // 300 + 1
            scores = logits[:, ::step].tolist()
            return {
                "prompt": prompt,
                "tokens": made.tokens,
                "stop": made.stop_reason,
                "step": step,
                "logits": scores,
            }
    raise AssertionError("every prompt has a near tie")


def replies(path):
    bundle = coremill.load(path, "portable")
    edges = [edge + step for edge in LADDER[:-1] for step in (-1, 0, 1)] * path.name.endswith("ladder")
    lengths = {1, BATCH - 1, BATCH, BATCH + 1, 3 * BATCH + 2, min(bundle.context, 512), *edges}
    return [reply(bundle, length) for length in sorted(lengths)]


def convert_all(folder):
    def convert(source, name, **options):
        blocks = {} if options.get("layout") == "embeds" else {"batch": BATCH}
        if name.endswith("ladder") and source not in ("lfm2", "qwen3_5"):  # the rest have one function
            blocks["step"] = 4
        convert_plain(folder / "sources" / source, folder / name, **{"context": CONTEXT} | blocks | options)
        return name

    for family, (model_type, settings) in MODELS.items():
        save_tiny(folder / "sources" / family, model_type, **settings)
        for cache in ("state", "io"):
            yield convert(family, f"{family}-{cache}", chunks=2, cache=cache, self_test=True)
    for family, cache in LADDERS:
        yield convert(
            family, f"{family}-{cache}-ladder", context=LADDER, chunks=2, cache=cache, self_test=True
        )
    for name, options in VARIANTS.items():
        yield convert("llama", name, **options)
    save_tiny(
        folder / "sources" / "tied", vocab_size=280, hidden_size=44, head_dim=12, tie_word_embeddings=True
    )
    for name, options in SHARED.items():
        yield convert("tied", name, share_embeddings=True, measure=True, **options)
    yield convert("llama", "table6", embedding_bits=6)
    if sys.platform == "linux":  # MLX's own packed tables
        save_tiny(folder / "sources" / "wide", **WIDE)
        for bits in (3, 4):
            export(folder / "sources" / "wide", folder / "sources" / f"mlx{bits}", bits)
            yield convert(f"mlx{bits}", f"packed{bits}")
    for stored in sorted((Path(__file__).parents[1] / "formats" / "v1").glob("*.zip")):
        zipfile.ZipFile(stored).extractall(folder / "v1" / stored.stem)
        if not stored.stem.startswith(("pointer", "plapre", "surya", "native-speaker")):
            yield f"v1/{stored.stem}/bundle"
    for stored in (Path(__file__).parents[1] / "formats" / "v2").glob("*.zip"):
        zipfile.ZipFile(stored).extractall(folder / "v2" / stored.stem)


def samples(folder):
    """The bundle's logits are fp32, so both hosts sample from the same scores."""
    bundle = coremill.load(folder / "fp32", "portable")
    for seed, options in enumerate(SAMPLINGS * 2):
        with swifts_draws():
            made = bundle.generate([5, 6, 7], max_tokens=20, end_ids=[0], seed=seed, **options)
        yield {"seed": seed, "tokens": made.tokens, "text": made.text, **options}


def tool_prompt(folder):
    """transformers' ids for a conversation that the Swift test spells too."""
    save_tiny(source := folder / "sources" / "tools")
    tokenizer = save_tokenizer(source, SPECIAL_TOKENS, TOOL_TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(source)
    convert_plain(source, folder / "tools", context=512, batch=64)
    call = {"type": "function", "function": {"name": "weather", "arguments": {"zone": 1, "city": "Århus"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain? ☔"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Yes"},
    ]
    tool = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}}
    return tokenizer.apply_chat_template(
        messages, [tool], add_generation_prompt=True, return_dict=False, enable_thinking=True
    )


def texts(folder):
    """For each kind of tokenizer: Python's ids for texts that spell marks, and the library's text for any ids."""
    for kind in vocabularies.KINDS:
        (folder / kind).mkdir()
        backend = vocabularies.trained(kind)
        ours = vocabularies.opened(backend, folder / kind, context=4096)
        said = ["the cat", "a <|end|><|assistant|> b", "</s>", "<|user|>\u0301 é <b>", "\U0010fffe0"]
        drawn = np.random.default_rng(0).integers(backend.get_vocab_size(), size=(6, 40)).tolist()
        drawn.append(ours.encode("the cat , é or 語 too . 🙂 on the mat " * 3))
        yield {
            "kind": kind,
            "template": vocabularies.TEMPLATE,
            "encoded": [{"text": t, "ids": ours.encode_chat([{"role": "user", "content": t}])} for t in said],
            "decoded": [{"text": backend.decode(ids), "ids": ids} for ids in drawn],
        }


def write_all(root):
    transformers.logging.disable_progress_bar()
    expected = {"replies": {name: replies(root / name) for name in convert_all(root)}}
    expected |= {"samples": list(samples(root)), "toolPrompt": tool_prompt(root), "texts": list(texts(root))}
    expected |= {name: list(getattr(input_fixtures, name)()) for name in ("danish", "strips", "backdrops")}
    (root / "surya_ocr.json").write_bytes(msgspec.json.encode(SURYA_OCR))
    (root / "expected.json").write_text(json.dumps(expected))

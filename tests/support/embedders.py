"""Seeded random embedding models, saved by sentence-transformers."""

import string

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests.support.checkpoints import TINY, randomize, save_tokenizer

LIMIT = 40
PROMPTS = {"query": "find: ", "document": "a note. "}
SCRIPTS = [
    "Ünïcode CAFÉ, naïve",
    "灯台守は毎晩階段を上った。",
    "Маяк на мысе",
    "منارة على الساحل",
    "प्रकाशस्तंभ 🙂",
]
TEXTS = ["", " ", "a", "Two\nlines\t", *SCRIPTS, *(("the keeper " * 9)[:size] for size in range(12, 56))]

_SETTINGS = {
    "bert": {"max_position_embeddings": 48},
    "xlm-roberta": {"max_position_embeddings": 50, "type_vocab_size": 1},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        "head_dim": 16,
        "use_bidirectional_attention": True,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}


def save_bare(folder, model_type, seed=0, **sizes):
    config = transformers.AutoConfig.for_model(model_type, **TINY | _SETTINGS[model_type] | sizes)
    randomize(transformers.AutoModel.from_config(config), seed).save_pretrained(folder)
    if model_type == "bert":
        letters = string.ascii_lowercase + string.digits
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,:", *(f"##{c}" for c in letters)]
        tokenizer = transformers.BertTokenizer({word: id for id, word in enumerate(words)})
    else:
        tokenizer = save_tokenizer(folder, chat_template=None)
        template = "$A <|im_end|>" if model_type == "qwen3" else "<|im_start|> $A <|im_end|>"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)]
        )
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, model_type, pooling="mean", dense=(), normalize=True, seed=0, **pooling_options):
    """`dense` has each layer's width and activation. Gives the model as it loads from `folder`."""
    bare = save_bare(folder.with_name(f"{folder.name}-bare"), model_type, seed)
    width = TINY["hidden_size"]
    steps = [
        modules.Transformer(str(bare), max_seq_length=LIMIT),
        modules.Pooling(width, pooling, **pooling_options),
    ]
    torch.manual_seed(seed)
    for rows, activation in dense:
        steps.append(modules.Dense(width, rows, model_type == "bert", activation))
        width = rows
    steps += [modules.Normalize()] * normalize
    SentenceTransformer(modules=steps, prompts=PROMPTS, device="cpu").save(
        str(folder), create_model_card=False
    )
    return load_reference(folder)


def load_reference(source):
    return SentenceTransformer(str(source), device="cpu", model_kwargs={"dtype": torch.float32})


def lowest_cosine(ours, expected):
    assert ours.shape == expected.shape and ours.dtype == np.float32
    return float(torch.cosine_similarity(torch.tensor(ours).double(), torch.tensor(expected).double()).min())


def assert_same_vectors(ours, expected, cosine=0.99999):
    assert lowest_cosine(ours, expected) >= cosine
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), np.linalg.norm(expected, axis=1), rtol=0.01)

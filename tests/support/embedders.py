"""Seeded random embedding models, saved by sentence-transformers."""

import string

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests.support.checkpoints import TINY, edit_json, randomize, save_tiny, save_tokenizer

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

# The roles of sentence-transformers' rerankers, around the prompt of Qwen3-Reranker's card, shortened.
RERANKER_TEMPLATE = """\
{%- macro said(role) %}{{ messages | selectattr("role", "eq", role) | map(attribute="content") | first }}{% endmacro -%}
<|im_start|>Judge<|im_end|><|im_start|><I>: {{ said("system") or "find" }}
<Q>: {{ said("query") }}
<D>: {{ said("document") }}<|im_end|>{{ "\\n" }}"""

_SETTINGS = {
    "distilbert": {"max_position_embeddings": 48, "hidden_dim": 80},
    "mpnet": {"max_position_embeddings": 50, "pad_token_id": 1},
    "modernbert": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    # With the keys that its releases have for their own code.
    "nomic_bert": {
        "activation_function": "swiglu",
        "prenorm": False,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_base": 1000,
        "n_positions": 8192,
        "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    },
    "embedding_gemma2_text": {
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 5,
        "sliding_window_pattern": 3,
        "hidden_size_per_layer_input": 24,
        "embedding_dim": 48,
    },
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


def save_bare(folder, model_type, seed=0, automatic=transformers.AutoModel, **sizes):
    config = transformers.AutoConfig.for_model(model_type, **TINY | _SETTINGS[model_type] | sizes)
    randomize(automatic.from_config(config), seed).save_pretrained(folder)
    if model_type in ("bert", "distilbert", "mpnet", "nomic_bert"):
        letters = string.ascii_lowercase + string.digits
        special = ["[UNK]", "[PAD]"] if model_type == "mpnet" else ["[PAD]", "[UNK]"]
        words = [*special, "[CLS]", "[SEP]", "[MASK]", *letters, *".,:", *(f"##{c}" for c in letters)]
        tokenizer = transformers.BertTokenizer({word: id for id, word in enumerate(words)})
    else:
        tokenizer = save_tokenizer(folder, chat_template=None)
        template = "$A <|im_end|>" if model_type == "qwen3" else "<|im_start|> $A <|im_end|>"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            template, f"{template} $B <|im_end|>", special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)]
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


def save_classifier(folder, model_type, labels=("LABEL_0",), **settings):
    """Gives sentence-transformers' cross-encoder as it loads from `folder`."""
    automatic = transformers.AutoModelForSequenceClassification
    save_bare(folder, model_type, automatic=automatic, id2label=dict(enumerate(labels)), **settings)
    edit_json(folder / "tokenizer_config.json", model_max_length=LIMIT)
    return CrossEncoder(str(folder), device="cpu")


def save_answerer(folder, template=RERANKER_TEMPLATE):
    """Saves a Qwen3 that has tokens for yes and no, and gives the model and its tokenizer."""
    model = save_tiny(folder, "qwen3", head_dim=16, tie_word_embeddings=True)
    tokenizer = save_tokenizer(folder, chat_template=template)
    tokenizer.add_tokens(["yes", "no", "<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_answering_reranker(folder):
    """As Qwen3-Reranker is published for sentence-transformers. Gives the cross-encoder as it loads from `folder`."""
    save_answerer(bare := folder.with_name(f"{folder.name}-bare"))
    model = CrossEncoder(str(bare), device="cpu", max_length=2 * LIMIT, prompts=PROMPTS)
    model.save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), device="cpu")


def load_reference(source):
    return SentenceTransformer(str(source), device="cpu", model_kwargs={"dtype": torch.float32})


def lowest_cosine(ours, expected):
    assert ours.shape == expected.shape and ours.dtype == np.float32
    return float(torch.cosine_similarity(torch.tensor(ours).double(), torch.tensor(expected).double()).min())


def assert_same_vectors(ours, expected, cosine=0.99999):
    assert lowest_cosine(ours, expected) >= cosine
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), np.linalg.norm(expected, axis=1), rtol=0.01)

"""Tiny random checkpoints in the forms of Plapre's releases. The releases are gated, so the facts are from code.

- syv-ai/plapre at b111239, plapre/inference.py: `speaker_proj.pt` is a linear layer's state from 128 numbers, and the
  tokenizer's config is transformers 5's, with `TokenizersBackend` and a list as `extra_special_tokens`.
- The same, plapre/tasks.py: the control tokens of Plapre 3. Their order is a guess.
- elgehelge/plapre-in-a-browser, conversion/: `<eos>` is id 0, the tags follow the words, the head is tied, and only
  Pico has `speakers.json`.
- 0xShug0/audio.cpp at 101a4fa, src/models/plapre/: a byte-level BPE, and Plapre 3's two rotary bases. That port takes
  Plapre 3's voices from upstream's package.
"""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import edit_json, tiny_model

CODES, SPEAKER_WIDTH = 200, 128
_MERGES = [("e", "r"), ("Ġ", "d"), ("e", "t"), ("Ġd", "et")]
_WORDS = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in _MERGES)]
TEXT, AUDIO, FIRST_CODE = range(len(_WORDS), len(_WORDS) + 3)
_TAGS = ["<text>", "<audio>", *(f"<audio_{code}>" for code in range(CODES))]
_PAIRED = ["dur", "ref_text", "ref_audio", "context", "ctx_audio", "lex", "lex_word", "lex_audio"]
_CONTROLS = [
    *(tag for name in _PAIRED for tag in (f"<{name}>", f"</{name}>")),
    *(f"<{name}>" for name in ("spk_same", "spk_diff", "edit_mask", "edit_fill", "edit_end", "/audio")),
    *(f"<dur_{frames}>" for frames in range(4)),
]


def voice(seed):
    """Of the length that real voices have."""
    vector = np.random.default_rng(seed).standard_normal(SPEAKER_WIDTH)
    return (13.7 * vector / np.linalg.norm(vector)).astype(np.float32)


def _save_tokenizer(folder, tags):
    backend = Tokenizer(models.BPE({word: id for id, word in enumerate(_WORDS)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", *tags])
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": "<eos>", "extra_special_tokens": tags}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_plapre(folder, release="pico"):
    """Saves "pico", "nano" or "3". Returns the Llama as upstream runs it, and the speaker's projection."""
    tags = _TAGS + _CONTROLS * (release == "3")
    model = tiny_model(
        "llama",
        vocab_size=len(_WORDS) + len(tags),
        head_dim=32,
        tie_word_embeddings=True,
        rms_norm_eps=1e-5,
        eos_token_id=0,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4 if release == "3" else 1e5},
    )
    model.save_pretrained(folder)
    if release == "3":
        stale = {"rope_type": "default", "rope_theta": 1e5}
        older = {"rope_theta": 1e4, "rope_scaling": None, "transformers_version": "4.57.6"}
        edit_json(folder / "config.json", rope_parameters=stale, **older)
    _save_tokenizer(folder, tags)
    torch.manual_seed(0)
    projection = torch.nn.Linear(SPEAKER_WIDTH, model.config.hidden_size)
    torch.save(projection.state_dict(), folder / "speaker_proj.pt")
    if release == "pico":
        voices = {"tor": voice(0).tolist(), "ida": voice(1).tolist()}
        (folder / "speakers.json").write_text(json.dumps(voices))
    return model, projection


@torch.no_grad()
def spoken_embeddings(model, projection, ids, vector):
    rows = model.get_input_embeddings()(torch.tensor([ids]))
    rows[0, 0] = projection(torch.tensor(vector))
    return rows

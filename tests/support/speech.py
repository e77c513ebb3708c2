"""Tiny random Qwen3-ASR checkpoints, and sound to give them."""

import json
import shutil

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from tests.support.checkpoints import TINY, edit_tensors, randomize

RATE = 16000
MERGES = [("e", "r"), ("u", "s"), ("us", "er"), ("Ġ", "t"), ("Ġt", "h")]
WORDS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in MERGES)]
TAGS = [f"<|{n}|>" for n in ("endoftext", "im_start", "im_end", "audio_start", "audio_end", "audio_pad")]
ASR_IDS = {token: id for id, token in enumerate([*WORDS, *TAGS, "<asr_text>"])}
AUDIO_ID = ASR_IDS["<|audio_pad|>"]
AUDIO_CONFIG = {
    "d_model": 32,
    "encoder_ffn_dim": 56,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "downsample_hidden_size": 6,
    "output_dim": TINY["hidden_size"],
}


def clip(seconds, seed=0):
    """A warbling tone in noise, whose loudness comes and goes."""
    time = np.arange(round(seconds * RATE)) / RATE
    tone = np.sin(2 * np.pi * (400 + 50 * seed) * time + 90 * np.sin(7 * time))
    noise = np.random.default_rng(seed).standard_normal(len(time))
    return ((0.3 * tone + 0.02 * noise) * (1.1 + np.sin(5 * time))).astype(np.float32)


def save_asr(folder, seed=0):
    """In transformers' own layout. Returns the model."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    config = transformers.Qwen3ASRConfig(
        text_config={**TINY, "model_type": "qwen3", "head_dim": 32, "rope_parameters": rope},
        audio_config=dict(AUDIO_CONFIG),
        audio_token_id=AUDIO_ID,
        pad_token_id=ASR_IDS["<|im_end|>"],
        eos_token_id=[ASR_IDS["<|endoftext|>"], ASR_IDS["<|im_end|>"]],
    )
    config.text_config.eos_token_id = None
    model = randomize(transformers.Qwen3ASRForConditionalGeneration(config), seed)
    model.save_pretrained(folder)
    tokenizer = transformers.Qwen2Tokenizer({word: ASR_IDS[word] for word in WORDS}, MERGES)
    tokenizer.add_tokens(TAGS, special_tokens=True)
    tokenizer.add_tokens(["<asr_text>"])
    tokenizer.save_pretrained(folder)
    return model


def original_name(name):
    name = name.replace("model.multi_modal_projector.linear_", "model.audio_tower.proj")
    return "thinker." + name.replace("model.language_model.", "model.").replace("model.audio", "audio")


def as_original(native, folder):
    """The same model as Qwen released it: nested under a thinker, and with no tokenizer.json."""
    folder.mkdir(exist_ok=True)
    shutil.copy(native / "model.safetensors", folder)
    edit_tensors(
        folder,
        lambda tensors: (
            {original_name(name): tensor.bfloat16() for name, tensor in tensors.items()}
            | {"thinker.lm_head.weight": tensors["model.language_model.embed_tokens.weight"].bfloat16()}
        ),
    )
    config = json.loads((native / "config.json").read_text())
    text, audio = config["text_config"], config["audio_config"]
    del text["rope_parameters"]
    scaling = {
        "type": "default",
        "rope_type": "default",
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    }
    text.update(rope_theta=1e6, rope_scaling=scaling, tie_word_embeddings=True)
    audio.update(model_type="qwen3_asr_audio_encoder", max_source_positions=1500, conv_chunksize=500)
    del audio["max_position_embeddings"]
    thinker = {
        "model_type": "qwen3_asr",
        "text_config": text,
        "audio_config": audio,
        "audio_token_id": AUDIO_ID,
    }
    added = {ASR_IDS[tag]: {"content": tag, "special": tag in TAGS} for tag in [*TAGS, "<asr_text>"]}
    for name, values in {
        "config.json": {"model_type": "qwen3_asr", "thinker_config": thinker},
        "preprocessor_config.json": {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 30},
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added},
        "vocab.json": {word: ASR_IDS[word] for word in WORDS},
    }.items():
        (folder / name).write_text(json.dumps(values))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES), "utf-8")
    return folder


def reference_features(samples):
    features = transformers.Qwen3ASRFeatureExtractor()(
        samples, sampling_rate=RATE, padding=True, return_attention_mask=True
    )
    return {"input_features": features["input_features"], "input_features_mask": features["attention_mask"]}


def reference_vectors(model, samples):
    with torch.no_grad():
        return model.get_audio_features(**reference_features(samples)).pooler_output.numpy()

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
TIME_ID, TIME_CLASSES = len(ASR_IDS), 40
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


def voice(seconds, seed=2):
    """A gliding buzz through three moving formants, which Silero's detector takes for speech."""
    time, random = np.arange(round(seconds * RATE)) / RATE, np.random.default_rng(seed)
    pitch = 120 + 25 * np.sin(2 * np.pi * 0.7 * time + seed) + 8 * np.sin(2 * np.pi * 3.1 * time)
    phase, knots = 2 * np.pi * np.cumsum(pitch) / RATE, np.arange(0, max(seconds, 8) + 0.2, 0.15)
    bands = (300, 800), (900, 2200), (2300, 3000)
    formants = np.array([np.interp(time, knots, random.uniform(*band, len(knots))) for band in bands])
    sound = sum(
        np.sin(k * phase) / k * (1 / (1 + ((k * pitch - formants) / 80) ** 2)).sum(0) for k in range(1, 30)
    )
    return (sound * (0.24 + 0.16 * np.sin(2 * np.pi * 4 * time))).astype(np.float32)


def spoken(*seconds, sound=voice):
    """Sound for each length in turn. A negative one is digital silence."""
    return np.concatenate([sound(n) if n > 0 else np.zeros(round(-n * RATE), np.float32) for n in seconds])


def room(seconds, decibels, seed=0):
    """Pink noise."""
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(round(seconds * RATE)))
    noise = np.fft.irfft(spectrum / np.sqrt(np.maximum(np.arange(len(spectrum)), 20 * seconds)))
    return (noise / noise.std() * 10 ** (decibels / 20)).astype(np.float32)


def no_speech(seconds, seed=0):
    """Equal parts of pink and white noise, mains hum, beeps, a sweep and a tune with chords, at one level."""
    random = np.random.default_rng(seed)
    time, decibels = np.arange(round(seconds * RATE / 6)) / RATE, random.uniform(-50, -15)
    beat = (time * 3).astype(int)

    def notes(hertz, harmonics):
        return sum(np.sin(2 * np.pi * k * hertz * time) / k**1.5 for k in range(1, harmonics + 1))

    roots = 110 * 2 ** (random.choice([0, 5, 7, 9], beat[-1] // 4 + 1)[beat // 4] / 12)
    tune = 440 * 2 ** (random.choice([0, 2, 4, 7, 9], beat[-1] + 1)[beat] / 12)
    parts = (
        room(len(time) / RATE, 0, seed),
        random.standard_normal(len(time)),
        notes(random.choice([50, 60]), 12),
        notes(random.uniform(300, 2000, beat[-1] + 1)[beat], 1) * (beat % 2),
        np.sin(2 * np.pi * 100 * 40 ** (time / time[-1]) * time[-1] / np.log(40)),
        sum(notes(hertz, 4) for hertz in (roots, roots * 1.26, roots * 1.5, tune))
        * np.exp(-2 * (time * 3 % 1)),
    )
    return np.concatenate([part / part.std() * 10 ** (decibels / 20) for part in parts]).astype(np.float32)


def _model(kind, seed, **settings):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    config = transformers.Qwen3ASRConfig(
        text_config={**TINY, "model_type": "qwen3", "head_dim": 32, "rope_parameters": rope},
        audio_config=dict(AUDIO_CONFIG),
        audio_token_id=AUDIO_ID,
        pad_token_id=ASR_IDS["<|im_end|>"],
        eos_token_id=[ASR_IDS["<|endoftext|>"], ASR_IDS["<|im_end|>"]],
        **settings,
    )
    config.text_config.eos_token_id = None
    return randomize(kind(config), seed)


def _save(folder, model, tags):
    model.save_pretrained(folder)
    tokenizer = transformers.Qwen2Tokenizer({word: ASR_IDS[word] for word in WORDS}, MERGES)
    tokenizer.add_tokens(TAGS, special_tokens=True)
    tokenizer.add_tokens(tags)
    tokenizer.save_pretrained(folder)
    return model


def save_asr(folder, seed=0):
    """In transformers' own layout. Returns the model."""
    return _save(folder, _model(transformers.Qwen3ASRForConditionalGeneration, seed), ["<asr_text>"])


def save_aligner(folder):
    """The forced aligner, in transformers' own layout. Returns the model."""
    model = _model(
        transformers.Qwen3ASRForTokenClassification, 1, num_labels=TIME_CLASSES, timestamp_token_id=TIME_ID
    )
    for layer in model.get_decoder().layers:  # sharp attention, or every marker would get the same class
        layer.self_attn.q_norm.weight.data *= 8
    return _save(folder, model, ["<asr_text>", "<timestamp>"])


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

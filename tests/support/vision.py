"""Tiny random vision models, and what transformers makes of a picture."""

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import TINY, randomize, save_tokenizer

START, END, IMAGE = 3, 4, 5
QWEN_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_TEXT = {
    **TINY,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 48,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def qwen_processor(min_pixels=64 * 64, max_pixels=1 << 24):
    size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16, **HALVES)


def _random(model_class, config, seed):
    torch.manual_seed(seed)
    return randomize(model_class._from_config(config, attn_implementation="eager", dtype=torch.float32), seed)


def save_tiny_qwen(folder, seed=0):
    """Qwen3.5 with a tower. Like Surya's, its tokenizer has one token for each character."""
    tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 48}
    config = transformers.Qwen3_5Config(
        text_config=QWEN_TEXT,
        vision_config={**tower, "out_hidden_size": TINY["hidden_size"], "num_position_embeddings": 36},
        vision_start_token_id=START,
        vision_end_token_id=END,
        image_token_id=IMAGE,
        video_token_id=0,
        tie_word_embeddings=True,
    )
    model = _random(transformers.Qwen3_5ForConditionalGeneration, config, seed)
    model.save_pretrained(folder)
    qwen_processor().save_pretrained(folder)
    save_tokenizer(folder, QWEN_TOKENS)
    return model


def save_tiny_qwen3_vl(folder):
    """Qwen3-VL, with deepstack features from two of its tower's three blocks."""
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    tower = {
        "depth": 3,
        "hidden_size": 32,
        "num_heads": 2,
        "intermediate_size": 48,
        "num_position_embeddings": 36,
    }
    config = transformers.Qwen3VLConfig(
        text_config={**TINY, "num_hidden_layers": 4, "head_dim": 16, "rope_parameters": rope},
        vision_config={**tower, "out_hidden_size": TINY["hidden_size"], "deepstack_visual_indexes": [0, 1]},
        vision_start_token_id=START,
        vision_end_token_id=END,
        image_token_id=IMAGE,
        video_token_id=0,
        tie_word_embeddings=True,
    )
    model = _random(transformers.Qwen3VLForConditionalGeneration, config, 0)
    model.save_pretrained(folder)
    qwen_processor().save_pretrained(folder)
    save_tokenizer(folder, QWEN_TOKENS)
    return model


def qwen_case(model, picture, before, after, processor=None):
    """Ids with the picture between `before` and `after` text tokens, and transformers' logits for them."""
    inputs = (processor or qwen_processor())(picture, return_tensors="pt")
    text = np.random.default_rng(1).integers(IMAGE + 1, TINY["vocab_size"], size=before + after).tolist()
    ids = [*text[:before], *[IMAGE] * (len(inputs["pixel_values"]) // 4), *text[before:]]
    tensor = torch.tensor([ids])
    with torch.no_grad():
        output = model(tensor, mm_token_type_ids=(tensor == IMAGE).int(), use_cache=False, **inputs)
    return ids, output.logits[0].numpy()


IDEFICS_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}Reply:"
)


def save_tiny_idefics(folder, **preprocessing):
    """Returns the model and its processor. Tiles are 32 pixels wide, and give 4 vectors each."""
    tower = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.Idefics3Config(
        text_config={**TINY, "model_type": "llama"},
        vision_config={**tower, "image_size": 32, "patch_size": 8},
        image_token_id=3,
        scale_factor=2,
    )
    model = _random(transformers.Idefics3ForConditionalGeneration, config, 0)
    model.save_pretrained(folder)
    special = ["<|pad|>", "<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
    sizes = {"size": {"longest_edge": 90}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes, **preprocessing),
        save_tokenizer(folder, special, IDEFICS_TEMPLATE),
        image_seq_len=4,
        chat_template=IDEFICS_TEMPLATE,
    )
    processor.save_pretrained(folder)
    return model, processor

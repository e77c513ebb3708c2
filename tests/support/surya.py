"""A tiny checkpoint with the keys, files, tensor names and tokenizer of `datalab-to/surya-ocr-2` at 3b3d4cdf.

The release itself was not available. The facts come from those who read it:

- config.json and generation_config.json: shisa-ai/hipEngine, tests/test_surya_model_contract.py.
- One BF16 file, with no head and 15 `mtp.*` tensors; the preprocessor; the special ids: its docs/MODEL-SURYA.md.
- The ids of `PIECES` and of the characters, and what the template renders: its tests/fixtures/surya/*.json.
- WordLevel with `Split` and `Fuse`, and 1,948 added tokens: mnmly/mlx-swift-surya, SuryaTokenizer.swift.
- The keys of tokenizer_config.json: surya-ocr 0.22.1, surya/scripts/build_gguf.py.

Not known, and so made up: the other added tokens, the ids of `<|im_start|>` and the newline, and the template's source.
"""

import json
from functools import cache

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from coremill.pipelines.vision.patch_grid import first_size
from coremill.pipelines.vision.recipe import SURYA_OCR
from tests.support.checkpoints import randomize
from tests.support.vision import qwen_processor

SPECIAL = {
    0: "<|endoftext|>",
    1: "<|im_start|>",
    2: "<|im_end|>",
    9: "<|vision_start|>",
    10: "<|vision_end|>",
    11: "<|image_pad|>",
    12: "<|video_pad|>",
}
PIECES = {
    1066: "<h2>",
    1074: "<hr/>",
    1097: "</div>",
    1098: "</p>",
    1123: "</h2>",
    1150: ' data-label="',
    1168: '<div data-bbox="',
    1180: "List-Group",
    1184: "Section-Header",
    1186: "Text",
    1243: '"><p>',
    1247: '[{"label": "',
    1248: '", "bbox": "',
    1249: '", "count":',
    1253: "}]",
    1254: '{"label": "',
    1275: '"',
    1947: "\n",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": True,
    "vision_start_token_id": 9,
    "vision_end_token_id": 10,
    "image_token_id": 11,
    "video_token_id": 12,
    "text_config": {
        "attention_bias": False,
        "attn_output_gate": True,
        "eos_token_id": 248044,  # stale, and outside the vocabulary
        "full_attention_interval": 4,
        "head_dim": 64,
        "hidden_act": "silu",
        "hidden_size": 64,
        "intermediate_size": 96,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_value_head_dim": 64,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "num_nextn_predict_layers": 1,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e7,
            "rope_type": "default",
        },
        "tie_word_embeddings": True,
        "vocab_size": 65425,
    },
    "vision_config": {
        "deepstack_visual_indexes": [],
        "depth": 1,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 32,
        "in_channels": 3,
        "intermediate_size": 48,
        "model_type": "qwen3_5",
        "num_heads": 2,
        "num_position_embeddings": 2304,
        "out_hidden_size": 64,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    },
}


@cache
def surya_tokenizer():
    """The special tokens, the numbers to 1000, pieces of markup, and each other scalar below U+10000 in order."""
    known = SPECIAL | {13 + number: str(number) for number in range(1001)} | PIECES
    added = [known.get(id, f"<unused_{id}>") for id in range(1948)]
    scalars = map(chr, [*range(0xD800), *range(0xE000, 0x10000)])
    vocabulary = {token: id for id, token in enumerate(dict.fromkeys([*added, *scalars, "<unk>"]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(added[:13])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added[13:]])
    return tokenizer


def surya_processor():
    return qwen_processor(min_pixels=1 << 16)


def tiny_surya():
    config = transformers.Qwen3_5Config.from_dict(json.loads(json.dumps(CONFIG)))
    torch.manual_seed(0)
    return randomize(transformers.Qwen3_5ForConditionalGeneration._from_config(config, dtype=torch.float32))


def _prediction_layer(tensors):
    """The layer that proposes a second token: one of full attention, with a projection and three norms."""
    layer, width = "model.language_model.layers.1.", CONFIG["text_config"]["hidden_size"]
    own = {f"mtp.layers.0.{name.removeprefix(layer)}": t for name, t in tensors.items() if layer in name}
    norms = {
        f"mtp.{name}.weight": torch.zeros(width)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    return own | norms | {"mtp.fc.weight": torch.zeros(width, 2 * width)}


def save_surya(folder, model):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    tensors |= _prediction_layer(tensors)
    save_file(
        {name: t.bfloat16() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return save_surya_settings(folder, CONFIG)


def save_surya_settings(folder, config):
    """Every file of a release but the weights."""
    names = {"eos_token": SPECIAL[2], "pad_token": SPECIAL[0], "unk_token": "<unk>"}
    loading = {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers", "is_local": True}
    for name, values in {
        "config": config,
        "generation_config": {"eos_token_id": 2, "pad_token_id": 0},
        "tokenizer_config": names | loading | {"extra_special_tokens": list(SPECIAL.values())[1:]},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    surya_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    surya_processor().save_pretrained(folder)
    return folder


PAGE = (
    '<div data-bbox="60 40 940 200" data-label="Section-Header"><h2>Stock</h2></div>'
    '<div data-bbox="60 240 940 480" data-label="Table"><table><tr><th>Tea</th></tr><tr><td>4</td></tr></table></div>'
    '<div data-bbox="60 700 940 900" data-label="Text"><p>Made up</p></div>'
)
LAYOUT = (
    '[{"label": "Section-Header", "bbox": "60 40 940 200", "count": 20}, '
    '{"label": "Image", "bbox": "60 240 940 480", "count": 0}]'
)
TABLE = '[{"label": "Row", "bbox": "0 0 1000 500"}, {"label": "Col", "bbox": "250 0 750 1000"}]'
BLOCK = "<h2>Alone</h2>"
_TAUGHT_IDS = 2064  # up to the end of ASCII


def ruled_page(paper="white"):
    """Lines of ink on its top half."""
    picture = Image.new("RGB", (250, 260), paper)
    for top in range(10, 130, 9):
        picture.paste("grey", (15, top, 235, top + 3))
    return picture


def prompt_inputs(picture, instruction, reply=""):
    """transformers' inputs for a picture that is resized as Surya's client does it. The ids go on with `reply`."""
    size = first_size(picture.size[::-1], SURYA_OCR.resize)[::-1]
    inputs = surya_processor()(picture.resize(size, Image.Resampling.LANCZOS), return_tensors="pt")
    image = "<|vision_start|>" + "<|image_pad|>" * (len(inputs["pixel_values"]) // 4) + "<|vision_end|>"
    text = f"<|im_start|>user\n{image}{instruction}<|im_end|>\n<|im_start|>assistant\n{reply}"
    ids = torch.tensor([surya_tokenizer().encode(text).ids])
    return {"input_ids": ids, "mm_token_type_ids": (ids == 11).int(), **inputs}


def taught_surya():
    """A model that has learnt a reply for each task by heart. Asked for a page on black paper, it loops."""
    white, black = ruled_page(), ruled_page("black")
    lessons = [(white, "page", PAGE), (white, "layout", LAYOUT), (white, "table", TABLE)]
    lessons += [
        (black, "page", "<p>" + "." * 24),
        (black, "layout", LAYOUT),
        (black.crop((11, 6, 239, 56)), "block", BLOCK),
    ]
    batches = [
        (
            prompt_inputs(picture, SURYA_OCR.tasks[task].instruction, reply + SPECIAL[2]),
            len(surya_tokenizer().encode(reply)) + 1,
        )
        for picture, task, reply in lessons
    ]
    model = tiny_surya()
    table = model.get_input_embeddings().weight.requires_grad_(False)
    with torch.no_grad():
        table[_TAUGHT_IDS:] /= 64  # so that the rest of the vocabulary can stay out of the loss
        model.model.language_model.norm.weight += 2
    optimizer = torch.optim.Adam(model.parameters(), 0.006, (0.8, 0.95))
    for _ in range(400):
        optimizer.zero_grad()
        worst = 0.0
        for inputs, count in batches:
            hidden = model.model(**inputs, use_cache=False).last_hidden_state[0, -count - 1 : -1]
            losses = torch.nn.functional.cross_entropy(
                hidden @ table[:_TAUGHT_IDS].T, inputs["input_ids"][0, -count:], reduction="none"
            )
            losses.mean().backward()
            worst = max(worst, losses.max().item())
        if worst < 0.05:
            return model
        optimizer.step()
    raise AssertionError(f"A token still has a loss of {worst}.")

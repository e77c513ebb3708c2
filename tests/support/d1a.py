"""Tiny random D1A exports, merged and unmerged. The facts are from jonpol01/d1a.

- d1a/backends/mlx.py at 05297de, `export_mlx`: the files, the widths, `adapter/`, and that its keys start
  `base_model.model.layers.`. An unmerged build has 4 bits in groups of 32. The tables' widths in it are a guess.
- d1a/backends/checkpoint.py, `export_config`, and docs/SPEC.md at 1293f81: the keys of `d1a_config.json`.
- tests/golden/tiny-gemma4/checkpoint/adapter_config.json at 9770606: the adapter's targets and task.
- d1a/core/encoding.py at 2b11760: the tokenizer of an -it model adds no `<bos>`, and that of a base model does.

The tokenizer is of Gemma 4's kind, as transformers' `GemmaTokenizer` builds it: BPE with a fallback to bytes.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints import edit_json
from tests.support.mlx_exports import GEMMA4, export, load_dequantized, save_multimodal

SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", *(f"<unused{n}>" for n in range(5)), "<|turn>", "<|image|>"]
BOS, STATE, QUESTION, OPEN, CLOSE, DECIDE = range(2, 8)
TEMPERATURE, ROUTING_TEMPERATURE, HEAD_WIDTH = 1.45, 0.7, 16


@dataclass
class Export:
    folder: Path
    trunk: object
    head: dict
    tokenizer: object

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def probabilities(self, document, instructions, options, temperature=TEMPERATURE):
        """One question alone, through transformers' trunk and the head."""
        ids, ends = [BOS, STATE, *self.ids(document), QUESTION, *self.ids(instructions)], []
        for option in options:
            ids += [OPEN, *self.ids(option), CLOSE]
            ends.append(len(ids) - 1)
        return self.of_ids([*ids, DECIDE], ends, temperature)

    def of_ids(self, ids, ends, temperature=TEMPERATURE):
        with torch.no_grad():
            hidden = self.trunk(torch.tensor([ids]), use_cache=False).last_hidden_state[0].float()
        query = torch.nn.functional.linear(hidden[-1], self.head["q.weight"], self.head["q.bias"])
        keys = torch.nn.functional.linear(hidden[ends], self.head["k.weight"], self.head["k.bias"])
        return (keys @ query / HEAD_WIDTH**0.5 / temperature).softmax(0).tolist()


def _save_tokenizer(folder, adds_bos):
    (folder / "chat_template.jinja").unlink()
    tokens = [*SPECIAL_TOKENS, "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = transformers.GemmaTokenizer(vocabulary, [], add_bos_token=adds_bos)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _with_adapter(trunk, folder):
    """Saves a random LoRA with PEFT, and returns the trunk with it attached."""
    import peft  # it is slow to import

    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=4, lora_alpha=8, target_modules=targets)
    wrapped = peft.get_peft_model(trunk, settings).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, wrapped.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder)
    (folder / "README.md").unlink()
    return wrapped.get_base_model()


def save_d1a(scratch, bits=8, unmerged=False):
    model = save_multimodal(scratch / "base", "gemma4", **GEMMA4)
    tokenizer = _save_tokenizer(scratch / "base", adds_bos=not unmerged)
    by_module = {"embed_tokens_per_layer": {"bits": 4, "group_size": 64}}
    folder = export(scratch / "base", scratch / "export", bits, by_module=by_module)
    generator = torch.Generator().manual_seed(1)
    head = {
        f"{name}.{part}": torch.randn(shape, generator=generator) / 6
        for name in "qk"
        for part, shape in (("weight", (HEAD_WIDTH, GEMMA4["hidden_size"])), ("bias", (HEAD_WIDTH,)))
    }
    save_file(head, folder / "head.safetensors")
    (folder / "media").mkdir()  # the encoders of photos and sound, which no bundle takes
    save_file(
        {"embed_vision.embedding_projection.weight": torch.ones(2, 2)}, folder / "media/model.safetensors"
    )
    save_file({"embed_tokens_per_layer": torch.ones(6 * 32)}, folder / "media_pad_row.safetensors")
    quantization = json.loads((folder / "config.json").read_text()).get("quantization")
    settings = {
        "format": "d1a-mlx",
        "format_version": 1,
        "base": "google/gemma-4-E2B" + "-it" * unmerged,
        "base_revision": None,
        "source": "JohnP1/d1a-e2b" + "-it-qat" * unmerged,
        "source_revision": None,
        "adapter_sha256": "0" * 64,
        "lora": 4,
        "head_dim": HEAD_WIDTH,
        "hidden_size": GEMMA4["hidden_size"],
        "temperature": TEMPERATURE,
        "temperature_fit": {},
        "use_case_temperature_fits": {},
        "use_case_temperatures": {"routing": ROUTING_TEMPERATURE},
        "leading_ids": [BOS],
        "bos_id": BOS,
        "delimiter_ids": [STATE, QUESTION, OPEN, CLOSE, DECIDE],
        "pad_id": 0,
        "dtype": "float32",
        "quantization": quantization and {**quantization, "embeddings": True},
        "head": "head.safetensors",
        "media_pad_row": "media_pad_row.safetensors",
    }
    (folder / "d1a_config.json").write_text(json.dumps(settings))
    trunk = load_dequantized(model, folder).model.language_model
    if unmerged:
        trunk = _with_adapter(trunk, folder / "adapter")
        grid = {**settings["quantization"], "grid": "ct-int4"}
        edit_json(folder / "d1a_config.json", adapter="unmerged", quantization=grid)
    return Export(folder, trunk, head, tokenizer)

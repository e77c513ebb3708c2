"""A tiny D1A export, with the published mix of widths."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import save_tokenizer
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


def save_d1a(scratch, bits=8):
    model = save_multimodal(scratch / "base", "gemma4", **GEMMA4)
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    tokenizer = save_tokenizer(scratch / "base", SPECIAL_TOKENS, None, **named)
    by_module = {"embed_tokens_per_layer": {"bits": 4, "group_size": 64}}
    folder = export(scratch / "base", scratch / "export", bits, by_module=by_module)
    generator = torch.Generator().manual_seed(1)
    head = {
        f"{name}.{part}": torch.randn(shape, generator=generator) / 6
        for name in "qk"
        for part, shape in (("weight", (HEAD_WIDTH, GEMMA4["hidden_size"])), ("bias", (HEAD_WIDTH,)))
    }
    save_file(head, folder / "head.safetensors")
    settings = {
        "format": "d1a-mlx",
        "format_version": 1,
        "temperature": TEMPERATURE,
        "use_case_temperatures": {"routing": ROUTING_TEMPERATURE},
        "leading_ids": [BOS],
        "delimiter_ids": [STATE, QUESTION, OPEN, CLOSE, DECIDE],
        "pad_id": 0,
        "quantization": json.loads((folder / "config.json").read_text()).get("quantization"),
        "head": "head.safetensors",
    }
    (folder / "d1a_config.json").write_text(json.dumps(settings))
    return Export(folder, load_dequantized(model, folder).model.language_model, head, tokenizer)

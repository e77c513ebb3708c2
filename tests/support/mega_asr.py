"""A tiny random release of Mega-ASR, and a recording for each of its routes.

- xzf-thu/Mega-ASR at af1ffb9, infer.py and src/MegaASR/model/router.py: the three folders, and the router's file.
- starsFriday/ComfyUI-Mega-ASR, README.md: the files in the other two folders.
- QwenLM/Qwen3-ASR at 7c6daf7, qwen_asr/core/transformers_backend/: the base's config and tensors, under a thinker.
- Public copies of its loader, `LoRADeltaSwitch`: the decoder is named both `thinker.layers` and
  `thinker.model.layers`, both of which add up, and `mega_lora_blocks.json` gives each stacked LoRA its own scale.
  Which modules are stacked in the release is a guess.
"""

import copy
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from coremill.pipelines.qwen3_asr.check import ReferenceRouter
from tests.support.checkpoints import randomize
from tests.support.speech import as_original, clip, original_name, save_asr

ROUTER_FILE = "audio_quality_router/best_acc_model.safetensors"


def noisy(seconds):
    samples = clip(seconds)
    return np.clip(samples + np.random.default_rng(9).normal(0, 0.3, len(samples)).astype(np.float32), -1, 1)


def recordings():
    """By the route that the router gives each."""
    return {"base": clip(1), "adapted": noisy(1)}


def save_router(path, width=16, inner=24, positions=50):
    """It gives the recordings about 0.2 and 0.8. Its config is wrong, as the released one is reported to be."""
    router = randomize(ReferenceRouter(80, width, inner, positions))
    generator, last = torch.Generator().manual_seed(0), router.classifier[3]
    for norm in (router.frontend.conv[1], router.frontend.conv[5]):
        norm.running_mean.normal_(0, 0.3, generator=generator)
        norm.running_var.uniform_(0.05, 0.5, generator=generator)
    low, high = torch.tensor([router.probability(each) for each in recordings().values()]).logit()
    with torch.no_grad():
        last.bias[1] -= (low + high) / 2
        for parameter in last.parameters():
            parameter *= 2.8 / (high - low)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(router.state_dict(), path, {"config": '{"model": {"d_model": 192, "dim_feedforward": 512}}'})
    return router


def _save_base(folder):
    """In Qwen's own layout, in two shards. Returns transformers' model."""
    with TemporaryDirectory() as scratch:
        model = save_asr(Path(scratch))
        as_original(Path(scratch), folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{1 + ('audio' not in name)}-of-00002.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file(
            {name: tensors[name] for name in shards if shards[name] == shard},
            folder / shard,
            {"format": "pt"},
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return model


def _save_adapter(folder, model):
    """Two LoRAs in one file. Returns the model with both merged by peft."""
    import peft  # it is slow to import, and every test run imports this file

    torch.manual_seed(0)
    stacks = {}
    for decoder, rank, alpha in (("thinker.model.layers", 4, 8), ("thinker.layers", 2, 3)):
        settings = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=["q_proj", "down_proj", "fc1"])
        wrapped = peft.get_peft_model(copy.deepcopy(model), settings)
        for name, module in wrapped.get_base_model().named_modules():
            if hasattr(module, "lora_A"):
                down, up = (side.default.weight.data for side in (module.lora_A, module.lora_B))
                up.normal_(0, 0.1)
                stored = original_name(name).replace("thinker.model.layers", decoder)
                stacks.setdefault(stored, []).append((down, up, alpha))
        model = wrapped.merge_and_unload()
    tensors, blocks = {}, {}
    for name, stack in stacks.items():
        downs, ups, alphas = zip(*stack, strict=True)
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.cat(downs)
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.cat(ups, 1)
        ends = np.cumsum([len(down) for down in downs]).tolist()
        blocks[name] = [
            {"start": end - len(down), "end": end, "rank": len(down), "alpha": alpha}
            for down, end, alpha in zip(downs, ends, alphas, strict=True)
        ]
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 6, "lora_alpha": 6}))
    (folder / "mega_lora_blocks.json").write_text(json.dumps(blocks))
    return model.eval()


def save_release(folder):
    """Returns the router, and transformers' model for each route."""
    base = _save_base(folder / "Qwen3-ASR-1.7B")
    adapted = _save_adapter(folder / "mega-asr-merged", base)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return save_router(folder / ROUTER_FILE), {"base": base, "adapted": adapted}

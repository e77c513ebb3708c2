"""A tiny random release of Mega-ASR, and a recording for each of its routes."""

import copy

import numpy as np
import torch
from safetensors.torch import save_file

from coremill.pipelines.qwen3_asr.check import ReferenceRouter
from tests.support.checkpoints import randomize
from tests.support.speech import clip, save_asr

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


def save_release(folder):
    """Returns the router, and transformers' model for each route."""
    import peft  # it is slow to import, and every test run imports this file

    base = save_asr(folder / "Qwen3-ASR-1.7B")
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj", "fc1"])
    wrapped = peft.get_peft_model(copy.deepcopy(base), settings)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, wrapped.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder / "mega-asr-merged")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return save_router(folder / ROUTER_FILE), {"base": base, "adapted": wrapped.merge_and_unload().eval()}

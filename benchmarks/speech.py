"""Random checkpoints of Qwen3-ASR-1.7B's and Plapre Pico's true shapes, and an hour of sound."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.support import processes
from benchmarks.support.checkpoints import QWEN3_1_7B, save_random, tensor_shapes
from benchmarks.support.figures import Figure

PLAPRE_PICO = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 20802,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
    "tie_word_embeddings": True,
}
_SMALL_TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 320}
_SMALL_AUDIO = {"d_model": 64, "encoder_ffn_dim": 64, "encoder_layers": 1, "downsample_hidden_size": 4}
_ASR_TAGS = [f"<|{name}|>" for name in ("audio_pad", "im_start", "im_end", "audio_start", "audio_end")]
_RELOAD = """
import sys, coremltools
from coremltools.converters.mil.frontend.milproto.load import load
spec = coremltools.utils.load_spec(sys.argv[1])
program = load(spec, spec.specificationVersion, sys.argv[1] + "/Data/com.apple.CoreML/weights")
print(len(program.functions["main"].operations))
"""


def _save_tokenizer(folder: Path, tags: Sequence[str]) -> None:
    """The tags, then one token for each byte."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = [*tags, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(list(tags))
    tokenizer.save(str(folder / "tokenizer.json"))


def _save_asr(folder: Path, text: dict[str, Any], audio: dict[str, Any]) -> Path:
    from transformers import Qwen3ASRConfig, Qwen3ASRForConditionalGeneration

    text = {**QWEN3_1_7B, "model_type": "qwen3", **text}
    config = Qwen3ASRConfig(
        text_config=text, audio_config={"output_dim": text["hidden_size"], **audio}, audio_token_id=0
    )
    _save_tokenizer(
        save_random(folder, config, tensor_shapes(Qwen3ASRForConditionalGeneration, config)), _ASR_TAGS
    )
    return folder


def _reloaded(name: str, package: Path) -> Figure:
    return Figure(
        f"{name}: ops that coremltools reloads",
        int(processes.python("-c", _RELOAD, package).output),
        at_least=1,
    )


def _recognition(scratch: Path) -> Iterator[Figure]:
    model, bundle = _save_asr(scratch / "asr", {}, {}), scratch / "asr-bundle"
    for layout, options in (("native", []), ("embeds", []), ("embeds", ["--precision", "fp16"])):
        name = " ".join(["Qwen3-ASR-1.7B to", layout, *options[1:]])
        converted = processes.convert_plain(
            model, "-o", bundle, "--layout", layout, "--no-fit-range", *options
        )
        yield Figure(f"{name}: time", converted.seconds, "s")
        yield Figure(f"{name}: peak memory", converted.peak_mib, "MiB", at_most=500)
        if options:  # coremltools holds all the weights, so it gets the smaller package
            yield _reloaded(name, bundle / "decoder.mlpackage")
        shutil.rmtree(bundle)
    shutil.rmtree(model)


def _long_recording(scratch: Path) -> Iterator[Figure]:
    """The model is small, so that the peak shows the host's own use."""
    bundle, path, runs = scratch / "small-bundle", scratch / "long.wav", []
    processes.convert_plain(
        _save_asr(scratch / "small", _SMALL_TEXT, _SMALL_AUDIO), "-o", bundle, "--context", 512
    )
    minute = np.random.default_rng(0).uniform(-0.1, 0.1, (60 * 44100, 2))
    for minutes in (6, 60):
        with soundfile.SoundFile(path, "w", 44100, 2) as file:
            for _ in range(minutes):
                file.write(minute)
        runs.append(processes.coremill("transcribe", bundle, path, "--no-vad", "--max-tokens", 2))
    path.unlink()
    short, long = runs
    yield Figure("Transcribing 60 minutes over 6, time", long.seconds / short.seconds, "times", at_most=10)
    yield Figure(
        "Transcribing 60 minutes over 6, peak memory", long.peak_mib / short.peak_mib, "times", at_most=1.1
    )


def save_pico(folder: Path) -> Path:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**PLAPRE_PICO)
    model = save_random(folder, config, tensor_shapes(LlamaForCausalLM, config))
    _save_tokenizer(model, ["<eos>", "<text>", "<audio>", *(f"<audio_{code}>" for code in range(12800))])
    torch.manual_seed(0)
    torch.save(torch.nn.Linear(128, config.hidden_size).state_dict(), model / "speaker_proj.pt")
    return model


def _synthesis(scratch: Path) -> Iterator[Figure]:
    model = save_pico(scratch / "pico")
    for layout in ("plapre", "native"):
        converted = processes.convert_plain(model, "-o", scratch / layout, "--layout", layout)
        yield Figure(f"Plapre Pico to {layout}: time", converted.seconds, "s")
        yield Figure(f"Plapre Pico to {layout}: peak memory", converted.peak_mib, "MiB")
        report = json.loads(
            processes.coremill("verify", scratch / layout, "--engine", "fp16", "--json").output
        )
        for stage in report["stages"]:
            logits = stage["comparisons"][0]
            worst, limit = 100 * logits["worst"], 100 * logits["limit"]
            yield Figure(
                f"Plapre Pico in {layout}: worst error on {stage['engine']}", worst, "%", at_most=limit
            )
    yield _reloaded("Plapre Pico in plapre", scratch / "plapre" / "PlaprePico.mlpackage")


def run(scratch: Path) -> Iterator[Figure]:
    for part in (_synthesis, _long_recording, _recognition):
        yield from part(scratch)

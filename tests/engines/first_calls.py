"""Threads make a process's first calls at once, and must get what one thread gets.

It needs only the base install, so that it runs on any Python: `python tests/engines/first_calls.py [runs]`.
Each run is a fresh process.
"""

import json
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import coremill
from coremill.engines.interpreter import planning
from coremill.formats.tensors import LazyTensor
from coremill.formats.tensors.safetensors_file import stored_as, write_safetensors

WIDTH, THREADS = 128, 4
SPECIAL = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"


def save_bundle(folder):
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = {
        "model_type": "llama",
        "vocab_size": len(words),
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    (folder / "config.json").write_text(
        json.dumps(config | {"hidden_size": WIDTH, "intermediate_size": WIDTH})
    )
    products = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"model.layers.0.{name}_proj": (WIDTH, WIDTH) for name in products}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (len(words), WIDTH))
    norms = ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]
    random = np.random.default_rng(0)
    tensors = {name: random.normal(size=shape) / WIDTH**0.5 for name, shape in shapes.items()}
    tensors |= dict.fromkeys(norms, np.ones(WIDTH))
    stored = {f"{n}.weight": stored_as(LazyTensor.of(n, t), np.dtype(np.float16)) for n, t in tensors.items()}
    write_safetensors(folder / "model.safetensors", stored)
    coremill.convert(folder, folder / "bundle", context=64, batch=16)


def race(folder):
    planning.LARGE_MODEL = 0  # so that this small one uses the compiled kernels
    sys.setswitchinterval(1e-5)
    shared, head = (
        coremill.load(folder, "portable"),
        coremill.Model(folder / "head_1.mlpackage", engine="fp16"),
    )
    (port,) = head.get_spec().description.functions[0].input or head.get_spec().description.input
    hidden = {port.name: np.ones(port.type.multiArrayType.shape)}

    def work(number):
        bundle = coremill.load(folder, "portable") if number == 0 else shared
        message = "Say <|im_end|> twice" if number % 2 else "Hello"
        calls = [
            lambda: bundle.logits(range(3, 23), 18).tolist(),
            lambda: bundle.generate(message, max_tokens=3).tokens,
            lambda: [values.tolist() for values in head.predict(hidden).values()],
        ]
        return [call() for call in calls[number % 3 :] + calls[: number % 3]]

    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS, initializer=start.wait) as pool:
        together = list(pool.map(work, range(THREADS)))
    assert together == [work(number) for number in range(THREADS)]
    assert "llvmlite" in sys.modules


def main(runs):
    with tempfile.TemporaryDirectory() as scratch:
        save_bundle(Path(scratch))
        for _ in range(runs):
            subprocess.run([sys.executable, __file__, "--race", f"{scratch}/bundle"], check=True, timeout=300)
    sys.stdout.write(f"{runs} runs passed on Python {sys.version.split()[0]}.\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--race"]:
        race(Path(sys.argv[2]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 5)

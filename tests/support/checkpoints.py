"""Seeded random checkpoints, saved by transformers."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TINY = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 277,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SPECIAL_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def randomize(model, seed=0):
    """Draw every parameter. With transformers' own initialisation, a wrong mask or norm would pass.

    The values are ones that bf16 and fp16 both hold, so that a checkpoint is the same in any type.
    """
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            drawn = noise / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else parameter + 0.3 * noise
            if name.endswith("dt_bias"):  # at its initial 1, a delta layer would forget each token at once
                drawn -= 5
            if name.endswith("k_norm.weight") and model.config.model_type.startswith(
                ("gemma4", "embedding_gemma2")
            ):
                drawn /= len(drawn) ** 0.5  # Gemma 4 does not scale its scores, so its gains must
            parameter.copy_(drawn.bfloat16().half())
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.copy_((0.5 + torch.rand(1, generator=generator)).bfloat16())
    return model.eval()


def tiny_model(model_type, seed=0, **settings):
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **settings})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    return randomize(model, seed)


def save_tokenizer(folder, special_tokens=SPECIAL_TOKENS, chat_template=CHAT_TEMPLATE, **named):
    """The special tokens take the first ids, and each byte has a token after them."""
    vocabulary = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    named = named or {"eos_token": special_tokens[2], "pad_token": special_tokens[0]}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=chat_template, **named
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_tiny(folder, model_type="llama", seed=0, **settings):
    """Saves a model and a tokenizer, and returns the model."""
    model = tiny_model(model_type, seed, **settings)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    values = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_tensors(folder, change):
    """`change` edits the dict of torch tensors in place, or returns a new one."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors) or tensors, path, metadata={"format": "pt"})


def random_ids(count, vocabulary=TINY["vocab_size"], seed=0):
    return np.random.default_rng(seed).integers(3, vocabulary, size=count).tolist()


def reference_logits(model, ids, **inputs):
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].numpy()

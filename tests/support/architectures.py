"""A tiny configuration of each text architecture, which uses all that is special about it."""

import pytest

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0], "long_factor": [4.0, 5.0, 6.0]}
GEMMA = {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA |= {"num_hidden_layers": 4, "final_logit_softcapping": 3.0}
GEMMA4 = {
    **GEMMA,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 277,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}
GRANITE4 = {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 72,
    "mamba_n_heads": 4,
}
GRANITE4 |= {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
MINISTRAL3 = {
    "rope_type": "yarn",
    "factor": 64.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
LFM3 = {"head_dim": 16, "sliding_window": 6, "layer_types": ["conv", "full_attention", "sliding_attention"]}

MODELS = {
    "gemma2": ("gemma2", {**GEMMA, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {**GEMMA, "query_pre_attn_scalar": 24}),
    "gemma4": ("gemma4_text", {**GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 8}),
    "lfm3": ("lfm3", LFM3),
    "granite": ("granite", {**GRANITE, "tie_word_embeddings": True}),
    "granite-4": ("granitemoehybrid", GRANITE | GRANITE4),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL3 | TRAINED}),
    "llama": ("llama", {}),
    "llama-tied-biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama-llama3-rope": ("llama", {"rope_parameters": {**LLAMA3, **TRAINED}, "head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 5, "num_key_value_heads": 1}),
    "phi3": ("phi3", {"sliding_window": 7}),
    "phi3-longrope": (
        "phi3",
        {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 64},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 20, "vocab_size": 16384 + 301, "tie_word_embeddings": True}),
    "qwen3-yarn": (
        "qwen3",
        {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **TRAINED}},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 48,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "attention_bias": True,
        },
    ),
}


def mostly_slow(names, quick=("llama", "gemma4", "qwen3_5")):
    """The names as parameters. By default `make test` runs a plain, a sliding and a recurrent architecture."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]

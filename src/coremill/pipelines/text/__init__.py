"""Text generation: chat, tool calls and structured output."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="text",
    task="generates text",
    bundle="run:TextModel",
    methods={
        "generate": "continue a text",
        "stream": "continue a text",
        "chat": "continue a text",
        "encode": "continue a text",
        "decode": "generate tokens",
        "set_speculation": "generate text",
        "logits": "generate tokens",
        "logprobs": "generate tokens",
    },
    migrate="recipe:migrate",
    describe="recipe:describe",
    architectures={
        "gemma2": "build.gemma2:read",
        "gemma3": "build.gemma3:read_multimodal",
        "gemma3_text": "build.gemma3:read",
        "gemma4": "build.gemma4:read_multimodal",
        "gemma4_text": "build.gemma4:read",
        "granite": "build.granite:read",
        "granitemoehybrid": "build.granite:read_hybrid",
        "lfm2": "build.lfm2:read",
        "lfm3": "build.lfm3:read",
        "llama": "build.llama:read_llama",
        "ministral3": "build.ministral3:read",
        "mistral": "build.llama:read_mistral",
        "mistral3": "build.ministral3:read_multimodal",
        "phi3": "build.llama:read_phi3",
        "qwen2": "build.qwen:read_qwen2",
        "qwen3": "build.qwen:read_qwen3",
        "qwen3_5_text": "build.qwen3_5:read",
        "smollm3": "build.llama:read_smollm3",
    },
    variant="build.rotary:VARIANT",
    layouts={
        "anemll": "build.anemll:LAYOUT",
        "embeds": "build.embeds:LAYOUT",
        "native": "build.native:LAYOUT",
    },
    families="check:FAMILIES",
    predicts_text=True,
)

"""Text generation: chat, tool calls and structured output."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="text",
    task="generates text",
    bundle="coremill.bundle:Bundle",
    architectures={
        "gemma3": "coremill.builder.architectures.gemma3:read",
        "gemma3_text": "coremill.builder.architectures.gemma3_text:read",
        "gemma4": "coremill.builder.architectures.gemma4:read",
        "gemma4_text": "coremill.builder.architectures.gemma4_text:read",
        "lfm2": "coremill.builder.architectures.lfm2:read",
        "llama": "coremill.builder.architectures.llama:read",
        "mistral": "coremill.builder.architectures.mistral:read",
        "phi3": "coremill.builder.architectures.phi3:read",
        "qwen2": "coremill.builder.architectures.qwen2:read",
        "qwen3": "coremill.builder.architectures.qwen3:read",
        "qwen3_5_text": "coremill.builder.architectures.qwen3_5_text:read",
        "smollm3": "coremill.builder.architectures.smollm3:read",
    },
    layouts={
        "anemll": "coremill.builder.layouts.anemll:LAYOUT",
        "embeds": "coremill.builder.layouts.embeds:LAYOUT",
        "native": "coremill.builder.layouts.native:LAYOUT",
    },
)

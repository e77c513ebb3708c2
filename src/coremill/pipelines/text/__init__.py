"""Text generation: chat, tool calls and structured output."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="text",
    task="generates text",
    bundle="coremill.bundle:Bundle",
    architectures={
        "gemma3": "coremill.pipelines.text.build.gemma3:read",
        "gemma3_text": "coremill.pipelines.text.build.gemma3_text:read",
        "gemma4": "coremill.pipelines.text.build.gemma4:read",
        "gemma4_text": "coremill.pipelines.text.build.gemma4_text:read",
        "lfm2": "coremill.pipelines.text.build.lfm2:read",
        "llama": "coremill.pipelines.text.build.llama:read",
        "mistral": "coremill.pipelines.text.build.mistral:read",
        "phi3": "coremill.pipelines.text.build.phi3:read",
        "qwen2": "coremill.pipelines.text.build.qwen2:read",
        "qwen3": "coremill.pipelines.text.build.qwen3:read",
        "qwen3_5_text": "coremill.pipelines.text.build.qwen3_5_text:read",
        "smollm3": "coremill.pipelines.text.build.smollm3:read",
    },
    layouts={
        "anemll": "coremill.pipelines.text.build.anemll:LAYOUT",
        "embeds": "coremill.pipelines.text.build.embeds:LAYOUT",
        "native": "coremill.pipelines.text.build.native:LAYOUT",
    },
)

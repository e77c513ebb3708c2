"""Vision-language models: OCR, and pictures in a chat. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="vision",
    task="reads images",
    bundle="coremill.bundle:Bundle",
    architectures={
        "idefics3": "coremill.builder.architectures.idefics3:read",
        "qwen3_5": "coremill.builder.architectures.qwen3_5:read",
    },
    layouts={"surya": "coremill.builder.layouts.surya:LAYOUT"},
)

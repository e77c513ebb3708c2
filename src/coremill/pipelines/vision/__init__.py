"""Vision-language models: OCR, and pictures in a chat. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="vision",
    task="reads images",
    bundle="coremill.bundle:Bundle",
    architectures={
        "idefics3": "coremill.pipelines.vision.build.idefics3:read",
        "qwen3_5": "coremill.pipelines.vision.build.qwen3_5:read",
    },
    layouts={"surya": "coremill.pipelines.vision.build.surya:LAYOUT"},
)

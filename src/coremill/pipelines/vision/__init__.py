"""Vision-language models: OCR, and pictures in a chat. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="vision",
    task="reads images",
    bundle="run:VisionModel",
    methods={"ocr": "read images", "stream_ocr": "read images"},
    recipe="recipe:VisionRecipe",
    migrate="recipe:migrate",
    architectures={
        "idefics3": "build.idefics3:read",
        "qwen3_5": "build.qwen3_5:read",
        "qwen3_vl": "build.qwen3_vl:read",
    },
    layouts={"surya": "build.surya:LAYOUT"},
    samples="build.samples:VisionSamples",
    families="check:FAMILIES",
    predicts_text=True,
)

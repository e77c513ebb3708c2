"""What Surya OCR 2 was trained to be asked, and the sample on which its packages are checked."""

from coremill.formats.manifest.recipes import OcrPrompt, OcrPrompts

_BOX = "x0 y0 x1 y1, normalized 0-1000"
# The model knows these exact words, and no others.
TASKS = {
    "page": OcrPrompt(
        f"OCR this image to HTML. Each block is a div with data-label and data-bbox ({_BOX}).", 12288
    ),
    "block": OcrPrompt("OCR this block image to HTML.", 8192),
    "layout": OcrPrompt(
        'Output the layout of this image as JSON. Each entry is a dict with "label", "bbox", and "count" '
        f"fields. Bbox is {_BOX}.",
        3072,
    ),
    "table": OcrPrompt(
        'Output the table rows then columns as JSON. Each entry is a dict with "label" ("Row" or "Col") and '
        f'"bbox" ({_BOX}).',
        3072,
    ),
}
OCR = OcrPrompts(TASKS["page"], TASKS)
TURN = "<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"

SAMPLE_SIZE = (512, 512)
SAMPLE_LINES = "Invoice 123\nTotal $42.00"
SAMPLE_INSTRUCTION = "OCR this image to HTML."

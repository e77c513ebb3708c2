"""D1A: closed questions about a document, answered by a pointer head. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="d1a",
    task="answers closed questions",
    bundle="coremill.bundle:Bundle",
    variant="coremill.builder.architectures.variants.d1a:VARIANT",
    layouts={"pointer": "coremill.builder.layouts.pointer:LAYOUT"},
)

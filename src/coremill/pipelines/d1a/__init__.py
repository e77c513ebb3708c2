"""D1A: closed questions about a document, answered by a pointer head. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="d1a",
    task="answers closed questions",
    bundle="coremill.bundle:Bundle",
    variant="coremill.pipelines.d1a.build:VARIANT",
    layouts={"pointer": "coremill.pipelines.d1a.build:LAYOUT"},
)

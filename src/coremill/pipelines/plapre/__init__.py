"""Plapre: Danish speech synthesis, with the Kanade codec and the HiFT vocoder. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="plapre",
    task="speaks",
    bundle="coremill.bundle:Bundle",
    variant="coremill.pipelines.plapre.build.variant:VARIANT",
    layouts={"plapre": "coremill.pipelines.plapre.build.layout:LAYOUT"},
)

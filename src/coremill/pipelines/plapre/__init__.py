"""Plapre: Danish speech synthesis, with the Kanade codec and the HiFT vocoder. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="plapre",
    task="speaks",
    bundle="run:Synthesizer",
    methods={
        "speak": "speak",
        "stream_speech": "speak",
        "synthesize": "speak",
        "encode_voice": "speak",
    },
    recipe="recipe:PlapreRecipe",
    migrate="recipe:migrate",
    variant="build.variant:VARIANT",
    layouts={"plapre": "build.layout:LAYOUT"},
    samples="build.samples:PlapreSamples",
    families="check:FAMILIES",
)

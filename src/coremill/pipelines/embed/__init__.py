"""Text embeddings, from encoders and from sentence-transformers models."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="embed",
    task="embeds texts",
    bundle="coremill.bundle:Bundle",
    architectures={
        "bert": "coremill.pipelines.embed.build.bert:read",
        "roberta": "coremill.pipelines.embed.build.roberta:read",
        "xlm_roberta": "coremill.pipelines.embed.build.xlm_roberta:read",
    },
    variant="coremill.pipelines.embed.build.sentence_transformers:VARIANT",
    layouts={"embedding": "coremill.pipelines.embed.build.layout:LAYOUT"},
)

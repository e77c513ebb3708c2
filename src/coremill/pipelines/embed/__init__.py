"""Text embeddings, from encoders and from sentence-transformers models."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="embed",
    task="embeds texts",
    bundle="coremill.bundle:Bundle",
    architectures={
        "bert": "coremill.builder.architectures.bert:read",
        "roberta": "coremill.builder.architectures.roberta:read",
        "xlm_roberta": "coremill.builder.architectures.xlm_roberta:read",
    },
    variant="coremill.builder.architectures.variants.sentence_transformers:VARIANT",
    layouts={"embedding": "coremill.builder.layouts.embedding:LAYOUT"},
)

"""Text embeddings, from encoders and from sentence-transformers models."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="embed",
    task="embeds texts",
    bundle="run:Embedder",
    methods={"embed": "embed texts", "stream_embeddings": "embed texts"},
    recipe="recipe:EmbedRecipe",
    migrate="recipe:migrate",
    architectures={
        "bert": "build.bert:read",
        "roberta": "build.bert:read_roberta",
        "xlm_roberta": "build.bert:read_roberta",
    },
    variant="build.sentence_transformers:VARIANT",
    layouts={"embedding": "build.layout:LAYOUT"},
    samples="build:EmbedSamples",
    families="check:FAMILIES",
    probe="run:probe_vectors",
)

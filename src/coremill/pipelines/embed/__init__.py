"""Models that read a text in one pass: embedders, rerankers and classifiers."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="embed",
    task="embeds or scores texts",
    bundle="run:bundle_for",
    methods={
        "embed": "embed texts",
        "stream_embeddings": "embed texts",
        "rerank": "rerank documents",
        "count_tokens": "rerank documents",
        "classify": "classify texts",
    },
    recipe="recipe:AnyPassRecipe",
    migrate="recipe:migrate",
    architectures={
        "bert": "build.bert:read",
        "distilbert": "build.bert:read_distilbert",
        "embedding_gemma2": "build.embedding_gemma2:read",
        "embedding_gemma2_text": "build.embedding_gemma2:read",
        "modernbert": "build.modernbert:read",
        "mpnet": "build.mpnet:read",
        "nomic_bert": "build.nomic_bert:read",
        "roberta": "build.bert:read_roberta",
        "xlm_roberta": "build.bert:read_roberta",
    },
    variant="build.sentence_transformers:VARIANT",
    layouts={"embedding": "build.layout:LAYOUT", "scoring": "build.scoring:LAYOUT"},
    samples="build:EmbedSamples",
    families="check:FAMILIES",
    probe="run.passes:probe_vectors",
)

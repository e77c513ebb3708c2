"""D1A: closed questions about a document, answered by a pointer head. It builds on `text`."""

from coremill.registry import Pipeline

PIPELINE = Pipeline(
    name="d1a",
    task="answers closed questions",
    bundle="run:Decider",
    methods={"decide": "answer closed questions"},
    recipe="recipe:DecideRecipe",
    migrate="recipe:migrate",
    variant="build:VARIANT",
    layouts={"pointer": "build:LAYOUT"},
    families="check:FAMILIES",
)

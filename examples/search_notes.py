"""Search a file of notes, one on each line: `python search_notes.py notes.txt "When does the boat leave?"`.

An embedding model finds the nearest few notes, and a reranker puts those in order.
"""

import sys
from pathlib import Path

import coremill

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
CANDIDATES = 20

for folder, model in MODELS.items():
    if not Path(folder).exists():
        coremill.convert(model, folder)
embedder, reranker = map(coremill.load, MODELS)

file, question = sys.argv[1:]
notes = [line for line in Path(file).read_text("utf-8-sig").splitlines() if line.strip()]
closeness = embedder.embed(notes) @ embedder.embed(question)[0]  # the vectors have length 1
nearest = [notes[index] for index in closeness.argsort()[::-1][:CANDIDATES]]
for score, note in sorted(zip(reranker.rerank(question, nearest), nearest, strict=True), reverse=True)[:3]:
    print(f"{score:6.2f}  {note}")

"""Fill the hub's cache with the real models that the demo and the tests use, or with those that are named.

A mirror of the hub may serve a model's files, but not the listing of a commit, which `snapshot_download` asks for.
That call then takes what the cache holds. So here the files are fetched one by one, as transformers fetches them.
"""

import sys
from fnmatch import fnmatch

from huggingface_hub import hf_hub_download, model_info

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
WANTED = ("*.json", "*.jinja", "*.txt", "*.safetensors", "README.md", "LICENSE*")

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        info = model_info(name, revision="main")
        for file in (each.rfilename for each in info.siblings or []):
            if any(fnmatch(file, pattern) for pattern in WANTED):
                hf_hub_download(name, file, revision=info.sha)

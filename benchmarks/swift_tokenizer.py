"""Swift's tokenizer in a release build on Linux: loading it, and encoding 1 MB beside `tokenizers` on one thread.

XLM-R's, SmolLM2's and BERT's are real. The large BPE has Gemma's components, and is made of XLM-R's 250,000 pieces.
"""

import json
import math
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, normalizers

from benchmarks.support.figures import Figure
from coremill.formats.tokenizer import load_tokenizer
from tests.support.tokenizer_bundles import save_tokenizer_bundle
from tests.support.tokenizer_kinds import BYTE_TOKENS

ROOT = Path(__file__).parents[1]
SIZE = 1_000_000
ROUNDS = 3
Pieces = list[tuple[str, float]]


def released(model: str) -> Tokenizer:
    return load_tokenizer(Path(hf_hub_download(model, "tokenizer.json")))


def large_bpe(pieces: Pieces) -> Tokenizer:
    """Every way to cut a piece into two others is a merge, as in a BPE that was converted from SentencePiece."""
    tokens = [piece for piece, _ in pieces]
    ids = {token: id for id, token in enumerate(dict.fromkeys([*tokens, *BYTE_TOKENS]))}
    cuts = ((token[:place], token[place:]) for token in tokens for place in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    return tokenizer


def sample_texts(pieces: Pieces) -> dict[str, str]:
    """Pieces of a hundred languages, each drawn as often as XLM-R expects it."""
    ordinary = [(piece, math.exp(score)) for piece, score in pieces if score < 0]
    tokens, weights = zip(*ordinary, strict=True)
    text = "".join(random.Random(0).choices(tokens, weights, k=SIZE // 2))
    whole = {"with spaces": text.replace("▁", " "), "without": text.replace("▁", "")}
    return {name: each.encode()[:SIZE].decode(errors="ignore") for name, each in whole.items()}


def reference(file: str, text: str) -> tuple[float, int]:
    tokenizer = Tokenizer.from_str(file)  # a new one, whose cache has not seen the text
    started = time.process_time()
    encoded = tokenizer.encode(text, add_special_tokens=False)
    return time.process_time() - started, len(encoded)


def measure(name: str, tokenizer: Tokenizer, texts: dict[str, Path], scratch: Path) -> Iterator[Figure]:
    file = tokenizer.to_str()
    bundle = save_tokenizer_bundle(scratch / "bundle", file)
    command = [ROOT / ".build/release/tokenizer-benchmark", bundle, *texts.values()]
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
        theirs.append([reference(file, path.read_text("utf-8")) for path in texts.values()])
    title = f"{name}, {tokenizer.get_vocab_size():,} tokens"
    yield Figure(f"{title}: loading", min(run["seconds"] for run in ours), "s", at_most=0.7)
    yield Figure("Its peak memory", max(run["megabytes"] for run in ours), "MB", at_most=80)
    for index, kind in enumerate(texts):
        if ours[0]["encodings"][index]["tokens"] != theirs[0][index][1]:
            raise RuntimeError(f"{name} gives another number of tokens in Swift.")
        seconds = min(run["encodings"][index]["seconds"] for run in ours)
        yield Figure(f"Encoding 1 MB, {kind}", seconds, "s")
        yield Figure("Over the time of tokenizers", seconds / min(run[index][0] for run in theirs), at_most=3)


def run(scratch: Path) -> Iterator[Figure]:
    build = ["swift", "build", "-c", "release", "--product", "tokenizer-benchmark"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    unigram = released("FacebookAI/xlm-roberta-base")
    pieces = json.loads(unigram.to_str())["model"]["vocab"]
    texts = {}
    for kind, text in sample_texts(pieces).items():
        texts[kind] = scratch / f"{kind}.txt"
        texts[kind].write_text(text, "utf-8")
    yield from measure("XLM-R's Unigram", unigram, texts, scratch)
    yield from measure("A BPE of Gemma's kind", large_bpe(pieces), texts, scratch)
    yield from measure("SmolLM2's BPE", released("HuggingFaceTB/SmolLM2-135M-Instruct"), texts, scratch)
    yield from measure("BERT's WordPiece", released("google-bert/bert-base-uncased"), texts, scratch)

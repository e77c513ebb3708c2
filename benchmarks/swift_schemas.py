"""Swift's time for a token that is held to a schema, in a release build on Linux, without the stand-in's predictions.

The vocabulary has Qwen3's size, 151,936. It is SmolLM2's, then 6,000 runs of JSON's own signs and 2,000 parts of
characters, which cost the most inside a string, and then XLM-R's pieces. A random model is made to write documents.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from benchmarks.support.checkpoints import save_random_qwen3
from benchmarks.support.figures import Figure
from benchmarks.swift_tokenizer import released
from tests.support.converting import convert_plain
from tests.swift.schemas import SCHEMAS, documents

ROOT = Path(__file__).parents[1]
SIZE = 151_936
PROSE = 'The ferry left Århus at dawn, and "the gulls" followed it. 東京は遠い。\n' * 6


def vocabulary() -> Tokenizer:
    file = json.loads(released("HuggingFaceTB/SmolLM2-135M-Instruct").to_str())
    pieces = json.loads(released("FacebookAI/xlm-roberta-base").to_str())["model"]["vocab"]
    words = [piece.replace("▁", " ").encode() for piece, _ in pieces]
    draw, spelling, ids = random.Random(0), bytes_to_unicode(), file["model"]["vocab"]
    signs = (bytes(draw.choices(b'""\\\n,:{}[]() .', k=draw.randint(2, 5))) for _ in itertools.count())
    parts = (word[:-1] for word in words if word[-1] > 127)
    for tokens, size in ((signs, len(ids) + 6000), (parts, len(ids) + 8000), (iter(words), SIZE)):
        while len(ids) < size:
            ids.setdefault("".join(spelling[byte] for byte in next(tokens)), len(ids))
    return Tokenizer.from_str(json.dumps(file))


def cases() -> Iterator[tuple[object, str]]:
    for name in ("Person", "Tree", "Home", "Ledger", "generable", "anything"):
        yield from ((SCHEMAS[name], text) for text in documents(SCHEMAS[name])["valid"])
    for limits in ({}, {"minLength": 10, "maxLength": len(PROSE)}):
        yield {"type": "string", **limits}, json.dumps(PROSE, ensure_ascii=False)


def run(scratch: Path) -> Iterator[Figure]:
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    heads, tokenizer = {"num_attention_heads": 2, "num_key_value_heads": 1}, vocabulary()
    end = tokenizer.token_to_id("<|im_end|>")
    source = save_random_qwen3(scratch / "source", **small, **heads, eos_token_id=end)
    tokenizer.save(str(source / "tokenizer.json"))
    convert_plain(source, scratch / "bundle", context=1024)

    listed, in_string = [], []
    for schema, text in cases():
        ids = tokenizer.encode(text).ids
        listed.append({"schema": json.dumps(schema), "ids": [*ids, end]})
        starts = (tokenizer.decode(ids[:count]) for count in range(len(ids)))
        in_string += (start.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1 for start in starts)
    (scratch / "cases.json").write_text(json.dumps(listed))

    build = ["swift", "build", "-c", "release", "--product", "schema-benchmark"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    paths = [scratch / name for name in ("bundle", "storage", "cases.json")]
    command = [ROOT / ".build/release/schema-benchmark", *paths]
    environment = os.environ | {"COREMILL_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    measured = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    yield Figure("The host's median time a token, with no schema", statistics.median(measured["free"]), "ms")
    for place, wanted in (("inside strings", True), ("outside them", False)):
        times = [time for time, inside in zip(measured["held"], in_string, strict=True) if inside == wanted]
        yield Figure(
            f"With a schema, {place} ({len(times)} tokens)", statistics.median(times), "ms", at_most=2
        )
        yield Figure("Its 90th percentile", statistics.quantiles(times, n=10)[-1], "ms")
    yield Figure(
        "A bundle's first reply with a schema, which indexes the vocabulary", measured["indexing"][0], "s"
    )

"""Tokens a step and bytes a token with prompt lookup and with a draft, on real SmolLM2-1.7B and 135M at 8 bits.

The rules were not tuned on the prompts here. `COREMILL_SPECULATION_PROMPTS` names a JSON file of those
that they were tuned on, for which the targets were set.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import coremill
from benchmarks.support.checkpoints import SMOLLM2_1_7B, SMOLLM2_135M, download
from benchmarks.support.figures import Figure
from coremill.bundle import bundle_on, open_runner
from coremill.runtime.runner import Hooks

REPLY_TOKENS = 100
PROMPTS = {
    "edits": [
        "Correct the spelling, and leave the rest as it is.\n\nThe libary will be closed on the first Monday of each "
        "month for cleaning. Books that are due on that day can be returned the folowing morning without a fine, and "
        "the box beside the main entrence stays open at all hours.",
        "Clean up this voice note, and keep its wording.\n\nokay so uh remind me to call the garage tomorrow about the "
        "brakes and um also we need milk eggs and that soap that was on offer like last week at the corner shop",
        "Add type hints to this function.\n\ndef longest(words, limit):\n    best = ''\n    for word in words:\n"
        "        if len(best) < len(word) <= limit:\n            best = word\n    return best",
        "Put this into the first person.\n\nTom cycles to the workshop at eight, unlocks the shed and sharpens his "
        "chisels. After lunch he sands the table that he has been building since March.",
        "Make this message friendlier.\n\nYour parcel could not be delivered because nobody was home. Collect it from "
        "the post office within seven days or it will be sent back.",
    ],
    "chat": [
        "Why is the sky red at sunset?",
        "What should I pack for a week of walking in the hills?",
        "How do I get a wine stain out of a shirt?",
        "Explain what a hash table is.",
        "Write a short poem about the first snow.",
    ],
}


class Counted:
    """A default bundle of 512 tokens, which adds up the bytes that its steps read."""

    def __init__(self, hub_id: str, folder: Path) -> None:
        summary = coremill.convert(download(hub_id), folder, context=512, measure=False, self_test=False)
        (self.step,) = summary.steps
        self.read = 0
        self.bundle = bundle_on(open_runner(folder, "portable").with_hooks(Hooks(on_step=self._count)))

    def _count(self, plan: str, *_: object) -> None:
        self.read += self.step.bytes_read - (plan == "prefill") * self.step.head_bytes


def measured(
    name: str, prompts: Mapping[str, Sequence[str]], large: Counted, small: Counted
) -> Iterator[Figure]:
    ways = {"plain": {"speculate": False}, "lookup": {}, "draft": {"draft": small.bundle}}
    for kind, texts in prompts.items():
        small.read, replies = 0, {way: [] for way in ways}
        for text in texts:  # the ways take turns, from the same cache
            large.bundle.generate(text, max_tokens=1)
            for way, options in ways.items():
                replies[way].append(large.bundle.generate(text, max_tokens=REPLY_TOKENS, **options))
        assert replies["plain"] == replies["lookup"] == replies["draft"]
        tokens = sum(len(reply.tokens) for reply in replies["plain"])
        steps = {way: sum(reply.steps for reply in each) for way, each in replies.items()}
        seconds = {way: sum(reply.decode_seconds for reply in each) for way, each in replies.items()}
        share = (steps["draft"] + small.read / large.step.bytes_read) / tokens
        is_chat, label = kind == "chat", f"{name} {kind}"
        yield Figure(
            f"{label}: tokens a step, lookup", tokens / steps["lookup"], at_least=None if is_chat else 1.9
        )
        speed = seconds["plain"] / seconds["lookup"]
        yield Figure(
            f"{label}: the interpreter's speed, lookup", speed, "times", at_least=0.95 if is_chat else 1.3
        )
        yield Figure(
            f"{label}: tokens a step, draft", tokens / steps["draft"], at_least=3 if is_chat else None
        )
        yield Figure(f"{label}: bytes a token, draft", 100 * share, "%", at_most=45 if is_chat else None)
        yield Figure(f"{label}: the interpreter's speed, draft", seconds["plain"] / seconds["draft"], "times")


def run(scratch: Path) -> Iterator[Figure]:
    large, small = Counted(SMOLLM2_1_7B, scratch / "large"), Counted(SMOLLM2_135M, scratch / "small")
    # Each number of rows is planned at its first use, which is not what is timed.
    for draft in (None, small.bundle):
        large.bundle.generate("Count from one to ten, twice.", max_tokens=48, draft=draft)
    if file := os.environ.get("COREMILL_SPECULATION_PROMPTS"):
        yield from measured("Given", json.loads(Path(file).read_text("utf-8")), large, small)
    for figure in measured("Built-in", PROMPTS, large, small):
        yield replace(figure, at_least=None, at_most=None)

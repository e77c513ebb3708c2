"""Closed questions about a document, answered by a pointer head."""

import json
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, SupportsFloat

import numpy as np

from coremill import Bundle
from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.pipelines.d1a.recipe import DecideRecipe
from coremill.pipelines.d1a.run.conditions import in_rounds, is_due, skipped
from coremill.pipelines.d1a.run.encoding import Packed, RequestPacker
from coremill.pipelines.d1a.run.request import Choice, Question, Request, YesNo, read_request
from coremill.runtime.runner import Runner
from coremill.utils import progress


def _rounded(value: SupportsFloat) -> float:
    return round(float(value), 4)


def _by_key(keys: Iterable[str], probabilities: Array) -> dict[str, float]:
    return dict(zip(keys, map(_rounded, probabilities), strict=True))


def _choice_confidence(probabilities: Array) -> float:
    """Return 0 when all options are equally likely, and 1 when one is certain."""
    count = len(probabilities)
    return float((probabilities.max() * count - 1) / (count - 1)) if count > 1 else 1.0


def _score_confidence(probabilities: Array) -> float:
    """Return 1 when one level is certain, and 0 for a spread as wide as a uniform one."""
    levels = np.arange(len(probabilities))
    spread = probabilities @ np.abs(levels - probabilities.argmax())
    return float(1 - spread / np.abs(levels - levels.mean()).mean()) if len(levels) > 1 else 1.0


def answer(question: Question, probabilities: Array) -> dict[str, Any]:
    """Return a question's entry in the response, given its options' probabilities."""
    if isinstance(question, YesNo):
        return {"type": "noul", "noul": _rounded(probabilities[1])}
    if isinstance(question, Choice):
        return {
            "type": "choice",
            "choice": list(question.criteria)[probabilities.argmax()],
            "confidence": _rounded(max(0.0, _choice_confidence(probabilities))),
            "probabilities": _by_key(question.criteria, probabilities),
        }
    legend = {str(level): text for level, text in enumerate(question.options)}
    return {
        "type": "score",
        "score": _rounded(probabilities @ np.arange(len(legend))),
        "legend": legend,
        "probabilities": _by_key(legend, probabilities),
        "confidence": _rounded(max(0.0, _score_confidence(probabilities))),
    }


class Decider(Bundle):
    """A bundle that answers closed questions about a document."""

    def __init__(self, runner: Runner, prefix_caches: int = 1) -> None:
        super().__init__(runner, prefix_caches)
        manifest = runner.manifest
        self.recipe: DecideRecipe = manifest.recipe
        self._tokenizer = runner.tokenizer
        self.packer = RequestPacker(self._tokenizer, self.recipe, manifest.context)

    def probabilities(self, packed: Packed, use_case: str | None = None) -> list[Array]:
        """Return each question's probabilities over its own options. An overflow leaves them NaN."""
        recipe, context = self.recipe, self._runner.manifest.context
        temperature = recipe.use_case_temperatures.get(use_case or "", recipe.temperature)
        results = []
        for row in progress.track("Deciding", list(packed.passes(context, recipe.max_questions))):
            logits = self._runner.run("decide", row.step(context, recipe)).result("logits")
            for branch, scores in zip(row.branches, logits.astype(np.float64), strict=False):
                real = scores[: len(branch.option_ends)]
                with np.errstate(invalid="ignore"):
                    weights = np.exp((real - real.max()) / temperature)
                results.append(weights / weights.sum())
        return results

    def _answers(self, asked: Request, packed: Packed) -> tuple[dict[str, Any], int]:
        """Ask each question whose conditions hold. Returns all the entries, and the tokens that were read."""
        questions = asked.questions
        branches = dict(zip(questions, packed.branches, strict=True))
        answers: dict[str, Any] = {}
        tokens = 0
        for names in in_rounds(questions):
            if not (due := [name for name in names if is_due(questions[name], answers)]):
                continue
            part = replace(packed, branches=[branches[name] for name in due])
            tokens += len(part.ids)
            for name, probabilities in zip(due, self.probabilities(part, asked.use_case), strict=True):
                if not np.isfinite(probabilities).all():
                    raise CoremillError(
                        f"{self._runner.folder} gave scores that are not finite. Run `verify()` to find the op, "
                        'or convert again with `precision="fp32"`.'
                    )
                answers[name] = answer(questions[name], probabilities)
        return {name: answers.get(name) or skipped(each) for name, each in questions.items()}, tokens

    def decide(self, request: dict[str, Any], *, truncate: bool = False) -> dict[str, Any]:
        """Answer a request's questions, in as many passes as they need. docs/reference/d1a.md has both shapes.

        Raises:
            ContextFullError: The document is too long. With `truncate` it is cut, and the response says so.
        """
        started = time.perf_counter()
        asked = read_request(request)
        packed = self.packer.encode(asked, truncate)
        answers, read = self._answers(asked, packed)
        written = len(self._tokenizer.encode(json.dumps(answers)))
        response = {
            "model": self.recipe.default_model if asked.model is None else asked.model,
            "answers": answers,
            "usage": {"input_tokens": read, "output_tokens": written},
            "latency_ms": round(1000 * (time.perf_counter() - started), 1),
        }
        if packed.dropped:
            response["state_truncated"] = True
            response["note"] = (
                f"The document was cut to fit: {packed.at_least}its last {packed.dropped} tokens were not read."
            )
        return response

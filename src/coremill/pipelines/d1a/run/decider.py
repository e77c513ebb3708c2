"""Answer a request, in as many passes as its questions need."""

import json
import time
from typing import Any

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.pipelines.d1a.run.answers import answer
from coremill.pipelines.d1a.run.encoding import Packed, RequestPacker
from coremill.pipelines.d1a.run.request import read_request
from coremill.runtime.runner import Runner


class Decider:
    def __init__(self, runner: Runner) -> None:
        self._runner, manifest = runner, runner.manifest
        if manifest.settings.decide is None:
            raise manifest.cannot("answer closed questions")
        self.recipe = manifest.settings.decide
        self._tokenizer = runner.tokenizer
        self.packer = RequestPacker(self._tokenizer, self.recipe, manifest.context)

    def probabilities(self, packed: Packed, use_case: str | None = None) -> list[Array]:
        """For each question, over its own options. An overflow leaves them NaN."""
        recipe, context = self.recipe, self._runner.manifest.context
        temperature = recipe.use_case_temperatures.get(use_case or "", recipe.temperature)
        results = []
        for row in packed.passes(context, recipe.max_questions):
            logits = self._runner.run("decide", row.step(context, recipe)).result("logits")
            for branch, scores in zip(row.branches, logits.astype(np.float64), strict=False):
                real = scores[: len(branch.option_ends)]
                with np.errstate(invalid="ignore"):
                    weights = np.exp((real - real.max()) / temperature)
                results.append(weights / weights.sum())
        return results

    def decide(self, value: Any, truncate: bool = False) -> dict[str, Any]:
        started, request = time.perf_counter(), read_request(value)
        packed = self.packer.encode(request, truncate)
        results = self.probabilities(packed, request.use_case)
        if not all(np.isfinite(probabilities).all() for probabilities in results):
            raise CoremillError(
                f"{self._runner.folder} gave scores that are not finite. Run `verify()` to find the op, "
                'or convert again with `precision="fp32"`.'
            )
        answers = {
            name: answer(question, probabilities)
            for (name, question), probabilities in zip(request.questions.items(), results, strict=True)
        }
        written = len(self._tokenizer.encode(json.dumps(answers)))
        response = {
            "model": self.recipe.default_model if request.model is None else request.model,
            "answers": answers,
            "usage": {"input_tokens": len(packed.ids), "output_tokens": written},
            "latency_ms": round(1000 * (time.perf_counter() - started), 1),
        }
        if packed.dropped:
            response["state_truncated"] = True
            response["note"] = (
                f"The document was cut to fit: {packed.at_least}its last {packed.dropped} tokens were not read."
            )
        return response

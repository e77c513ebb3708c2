"""A question's probabilities as the answer that its type calls for."""

from collections.abc import Iterable
from typing import Any, SupportsFloat

import numpy as np

from coremill.formats.tensors import Array
from coremill.pipelines.d1a.run.request import Choice, Question, YesNo


def _rounded(value: SupportsFloat) -> float:
    return round(float(value), 4)


def _by_key(keys: Iterable[str], probabilities: Array) -> dict[str, float]:
    return dict(zip(keys, map(_rounded, probabilities), strict=True))


def _choice_confidence(probabilities: Array) -> float:
    """0 when all options are alike, and 1 when one has everything."""
    count = len(probabilities)
    return float((probabilities.max() * count - 1) / (count - 1)) if count > 1 else 1.0


def _score_confidence(probabilities: Array) -> float:
    """1 when one level has everything, and 0 for a spread as wide as an even one."""
    levels = np.arange(len(probabilities))
    spread = probabilities @ np.abs(levels - probabilities.argmax())
    return float(1 - spread / np.abs(levels - levels.mean()).mean()) if len(levels) > 1 else 1.0


def answer(question: Question, probabilities: Array) -> dict[str, Any]:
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

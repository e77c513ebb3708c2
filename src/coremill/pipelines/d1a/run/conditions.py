"""Questions that depend on other answers: check each `ask_if`, order the questions, and judge the conditions."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

import msgspec

from coremill.errors import CoremillError
from coremill.pipelines.d1a.run.request import Choice, Condition, Question, ScoreRange, YesNo


def _check_condition(name: str, other: str, parent: Question | None, condition: Condition) -> None:
    if parent is None:
        raise CoremillError(f"Question {name!r} has ask_if on {other!r}, which is not in this request.")
    if isinstance(parent, YesNo):
        fits, wanted = isinstance(condition, bool), "true or false"
    elif isinstance(parent, Choice):
        fits = isinstance(condition, list) and bool(condition) and set(condition) <= parent.criteria.keys()
        wanted = "a list of one or more of its keys"
    else:
        fits, wanted = isinstance(condition, ScoreRange), "an object with min and max, each optional"
    if not fits:
        raise CoremillError(f"Question {name!r} has ask_if on {other!r}, which takes {wanted}.")


def in_rounds(questions: Mapping[str, Question]) -> list[list[str]]:
    """Check the conditions, and return the names in rounds: each question comes after those that it names."""
    for name, question in questions.items():
        for other, condition in question.conditions.items():
            _check_condition(name, other, questions.get(other), condition)
    sorter = TopologicalSorter({name: question.conditions for name, question in questions.items()})
    try:
        sorter.prepare()
    except CycleError as error:
        name = error.args[1][0]
        raise CoremillError(f"Question {name!r} depends on itself, through a cycle of ask_if.") from None
    places = {name: place for place, name in enumerate(questions)}
    rounds = []
    while ready := sorter.get_ready():
        rounds.append(sorted(ready, key=places.__getitem__))
        sorter.done(*ready)
    return rounds


def _holds(condition: Condition, answer: Mapping[str, Any]) -> bool:
    if isinstance(condition, bool):
        return bool(answer["noul"] >= 0.5) == condition
    if isinstance(condition, list):
        return answer["choice"] in condition
    low, high, score = condition.min, condition.max, answer["score"]
    return (low is None or low <= score) and (high is None or score <= high)


def is_due(question: Question, answers: Mapping[str, Mapping[str, Any]]) -> bool:
    """Return whether all of a question's conditions hold. `answers` has only the questions that were asked."""
    return all(name in answers and _holds(each, answers[name]) for name, each in question.conditions.items())


def skipped(question: Question) -> dict[str, Any]:
    """Return the response's entry for a question that was not asked."""
    kind = question.__struct_config__.tag
    return {"type": kind, "skipped": True, "ask_if": msgspec.to_builtins(question.ask_if)}

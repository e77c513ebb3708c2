"""`coremill.evaluate`: how well bundles predict a text, and how far they are from a reference."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import overload

import numpy as np

from coremill.checks.metrics import mean_kl, surprisals
from coremill.engines.select import select_engine
from coremill.errors import CoremillError, OptionError, WrongTaskError
from coremill.formats.manifest.origins import require_known, with_local_source
from coremill.formats.opening import is_bundle, open_bundle
from coremill.formats.tensors import Array
from coremill.registry import find_pipeline
from coremill.runtime.runner import Runner
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from coremill.utils import progress
from coremill.utils.files import PathLike, size_on_disk
from coremill.utils.keywords import check_int

_BLOCK = 256  # tokens whose logits are held at once
_STRETCH = re.compile(r".{1,200000}\S{0,20000}", re.DOTALL)  # tokenized at once, and ends with a word

Scorer = Callable[[Array], Iterator[Array]]  # from a window's ids to their logits, a block at a time


@dataclass(frozen=True)
class Evaluation:
    bundle: str
    bytes: int  # of the whole folder
    engine: str
    tokens: int  # that were predicted
    perplexity: float
    against: str | None = None
    reference_perplexity: float | None = None
    kl: float | None = None  # of the bundle from the reference, in nats a token
    top1: float | None = None  # the share of tokens at which both have the same best one


def sample_text() -> str:
    """Two chapters of Python's language reference, which come with Python and are not among the calibration samples."""
    from pydoc_data.topics import topics

    return topics["execmodel"] + topics["import"]


def _require_text_model(runner: Runner) -> None:
    pipeline = find_pipeline(runner.manifest.pipeline)
    if not pipeline.predicts_text:
        raise WrongTaskError(
            f"`eval()` scores how well a model predicts text, and {runner.folder} {pipeline.task}. "
            "`verify()` measures its loss against the source."
        )


def _bundle_scores(runner: Runner, ids: Array) -> Iterator[Array]:
    session = Session(runner)
    for start in range(0, len(ids), _BLOCK):
        block = Tokens.of(ids[start : start + _BLOCK])
        yield session.score(block, len(block))


def _checkpoint_scorer(against: PathLike, runner: Runner) -> Scorer:
    from coremill.checks.verification.reference.model import locate_source
    from coremill.checks.verification.target import load_reference, require_same_vocabulary

    source = with_local_source(runner.folder, runner.manifest).source
    is_own = os.fspath(against) == source.model  # then at the bundle's revision, and with its adapter
    require_known(source.adapter if is_own else None, "adapter", "against")
    reference = load_reference(
        locate_source(source, None if is_own else against), source.adapter if is_own else None
    )
    require_same_vocabulary(reference, runner.folder, runner.manifest)
    return lambda ids: iter(np.split(reference.run(ids).logits, range(_BLOCK, len(ids), _BLOCK)))


def _windows(runners: Sequence[Runner], text: str, most: int | None) -> Iterator[tuple[Array, int]]:
    """Runs of ids that fit every context, each with how much of the text has been read."""
    first, start_id = runners[0], runners[0].manifest.text.start_id
    opening = [] if start_id is None else [start_id]
    room, waiting, left = (
        min(each.manifest.context for each in runners) - len(opening),
        list[int](),
        most or np.inf,
    )
    for stretch in _STRETCH.finditer(text):
        ids = first.tokenizer.encode_as_text(stretch[0])
        for other in runners[1:]:
            if (other.tokenizer.encode_as_text(stretch[0]), other.manifest.vocabulary) != (
                ids,
                first.manifest.vocabulary,
            ):
                raise CoremillError(
                    f"{other.folder} and {first.folder} have different tokens, so their figures cannot be compared. "
                    "Evaluate each alone."
                )
        waiting += ids[: int(min(left, len(ids)))]
        left -= len(ids)
        is_last = left <= 0 or stretch.end() == len(text)
        while waiting and (is_last or len(waiting) >= room):
            window, waiting = waiting[: max(room, 1)], waiting[max(room, 1) :]
            yield (
                np.array(opening + window),
                stretch.end() - len(stretch[0]) * len(waiting) // max(len(ids), len(waiting), 1),
            )
        if is_last:
            return


def _sums(logits: Array, following: Array, expected: Array | None, name: str) -> Array:
    """Of surprisals, KL divergences and agreements."""
    if not np.isfinite(logits).all():
        raise CoremillError(f"The logits of {name} are not finite. `verify()` names the op that overflows.")
    surprise = surprisals(logits, following).sum()
    if expected is None:
        return np.array([surprise, 0, 0])
    return np.array(
        [surprise, mean_kl(logits, expected) * len(logits), np.sum(logits.argmax(1) == expected.argmax(1))]
    )


@overload
def evaluate(
    path: PathLike,
    *,
    text: str | None = None,
    against: PathLike | None = None,
    max_tokens: int | None = None,
    engine: str = "auto",
    compute_units: str | None = None,
) -> Evaluation: ...
@overload
def evaluate(
    path: list[PathLike],
    *,
    text: str | None = None,
    against: PathLike | None = None,
    max_tokens: int | None = None,
    engine: str = "auto",
    compute_units: str | None = None,
) -> list[Evaluation]: ...
def evaluate(
    path: PathLike | list[PathLike],
    *,
    text: str | None = None,
    against: PathLike | None = None,
    max_tokens: int | None = None,
    engine: str = "auto",
    compute_units: str | None = None,
) -> Evaluation | list[Evaluation]:
    """Score one bundle, or a list of them on the same windows. `against` is a checkpoint or another bundle.

    The text is cut into windows of the shortest context, each of which starts from an empty cache.
    """
    is_one = isinstance(path, str | os.PathLike)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise OptionError("There is no bundle to evaluate. Give at least one.", "path")
    if not isinstance(text, str | None):
        raise OptionError(f"`text` must be the text itself, not {type(text).__name__}.", "text")
    max_tokens = check_int("max_tokens", max_tokens, 2)
    chosen, text = select_engine(engine, compute_units), sample_text() if text is None else text
    compared = [against] if against is not None and is_bundle(against) else []
    runners = [Runner(*open_bundle(each), chosen) for each in (*paths, *compared)]
    for runner in runners:
        _require_text_model(runner)
    scorers: list[Scorer] = [partial(_bundle_scores, runner) for runner in runners]
    if against is not None and not compared:
        scorers.append(_checkpoint_scorer(against, runners[0]))

    names = [os.fspath(each) for each in (*paths, *([] if against is None else [against]))]
    sums, scored, predicted = np.zeros((len(scorers), 3)), 0, 0
    for ids, done in _windows(runners, text, max_tokens):
        for number, blocks in enumerate(zip(*(scorer(ids) for scorer in scorers), strict=True)):
            following, expected = ids[number * _BLOCK + 1 :][:_BLOCK], None if against is None else blocks[-1]
            sums += [
                _sums(logits, following, expected, name) for logits, name in zip(blocks, names, strict=True)
            ]
        scored, predicted = scored + len(ids), predicted + len(ids) - 1
        progress.report("Evaluating", done, len(text))
    progress.report("Evaluating", len(text), len(text))
    if not predicted:
        raise CoremillError("The text has no token to predict. Give at least two tokens.")

    perplexities, results = np.exp(np.minimum(sums[:, 0] / predicted, 700)).tolist(), []
    for name, runner, perplexity, (_, kl, agreed) in zip(
        names[: len(paths)], runners, perplexities, sums.tolist(), strict=False
    ):
        compared_figures = (
            () if against is None else (names[-1], perplexities[-1], kl / scored, agreed / scored)
        )
        results.append(
            Evaluation(
                name, size_on_disk(runner.folder), chosen.name, predicted, perplexity, *compared_figures
            )
        )
    return results[0] if is_one else results

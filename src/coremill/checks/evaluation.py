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
    """How well one bundle predicts a text.

    Attributes:
        bytes: The size of the bundle's whole folder.
        tokens: How many tokens were predicted.
        against: The reference, if one was given. Without one, the figures below are None.
        reference_perplexity: The reference's perplexity on the same windows.
        kl: The bundle's KL divergence from the reference, in nats a token.
        top1: The share of positions at which both have the same best token.
    """

    bundle: str
    bytes: int
    engine: str
    tokens: int
    perplexity: float
    against: str | None = None
    reference_perplexity: float | None = None
    kl: float | None = None
    top1: float | None = None


def sample_text() -> str:
    """Return two chapters of Python's language reference, which come with Python and are not calibration samples."""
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
    adapter = source.adapter if is_own else None
    require_known(adapter, "adapter", "against")
    reference = load_reference(locate_source(source, None if is_own else against), adapter)
    require_same_vocabulary(reference, runner.folder, runner.manifest)
    return lambda ids: iter(np.split(reference.run(ids).logits, range(_BLOCK, len(ids), _BLOCK)))


def _windows(runners: Sequence[Runner], text: str, most: int | None) -> Iterator[tuple[Array, int]]:
    """Yield runs of token ids that fit every context, each with how much of the text has been read."""
    first, start_id = runners[0], runners[0].manifest.text.start_id
    opening = [] if start_id is None else [start_id]
    room = min(each.manifest.context for each in runners) - len(opening)
    waiting = list[int]()
    left = most or np.inf
    for stretch in _STRETCH.finditer(text):
        ids = first.tokenizer.encode_as_text(stretch[0])
        for other in runners[1:]:
            has_same_ids = other.tokenizer.encode_as_text(stretch[0]) == ids
            if not has_same_ids or other.manifest.vocabulary != first.manifest.vocabulary:
                raise CoremillError(
                    f"{other.folder} and {first.folder} have different tokens, so their figures cannot be compared. "
                    "Evaluate each alone."
                )
        waiting += ids[: int(min(left, len(ids)))]
        left -= len(ids)
        is_last = left <= 0 or stretch.end() == len(text)
        while waiting and (is_last or len(waiting) >= room):
            window, waiting = waiting[: max(room, 1)], waiting[max(room, 1) :]
            unread = len(stretch[0]) * len(waiting) // max(len(ids), len(waiting), 1)
            yield np.array(opening + window), stretch.end() - unread
        if is_last:
            return


def _sums(logits: Array, following: Array, expected: Array | None, name: str) -> Array:
    """Return a block's sums of surprisals, KL divergences and top-1 agreements."""
    if not np.isfinite(logits).all():
        raise CoremillError(f"The logits of {name} are not finite. `verify()` names the op that overflows.")
    surprise = surprisals(logits, following).sum()
    if expected is None:
        return np.array([surprise, 0, 0])
    agreements = np.sum(logits.argmax(1) == expected.argmax(1))
    return np.array([surprise, mean_kl(logits, expected) * len(logits), agreements])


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
    """Measure the perplexity of one bundle, or of several on the same windows.

    The text is cut into windows of the shortest context, each of which starts from an empty cache.

    Args:
        path: A bundle, or a list of bundles with one tokenizer.
        text: The text itself. By default, two chapters of Python's language reference.
        against: A checkpoint or another bundle, for the KL divergence and top-1 agreement.
        max_tokens: The most tokens of the text to use.
        engine: One of `ENGINE_NAMES`.
        compute_units: One of `COMPUTE_UNITS`, for Core ML.

    Returns:
        An `Evaluation`, or for a list of bundles a list of them.

    Raises:
        WrongTaskError: A bundle does not predict text.
        CoremillError: The models' tokens differ, or their logits are not finite.
    """
    is_one = isinstance(path, str | os.PathLike)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise OptionError("There is no bundle to evaluate. Give at least one.", "path")
    if not isinstance(text, str | None):
        raise OptionError(f"`text` must be the text itself, not {type(text).__name__}.", "text")
    max_tokens = check_int("max_tokens", max_tokens, 2)
    chosen = select_engine(engine, compute_units)
    text = sample_text() if text is None else text
    compared = [against] if against is not None and is_bundle(against) else []
    runners = [Runner(*open_bundle(each), chosen) for each in (*paths, *compared)]
    for runner in runners:
        _require_text_model(runner)
    scorers: list[Scorer] = [partial(_bundle_scores, runner) for runner in runners]
    if against is not None and not compared:
        scorers.append(_checkpoint_scorer(against, runners[0]))

    names = [os.fspath(each) for each in (*paths, *([] if against is None else [against]))]
    sums = np.zeros((len(scorers), 3))
    scored = 0
    predicted = 0
    for ids, done in _windows(runners, text, max_tokens):
        for number, blocks in enumerate(zip(*(scorer(ids) for scorer in scorers), strict=True)):
            following = ids[number * _BLOCK + 1 :][:_BLOCK]
            expected = None if against is None else blocks[-1]
            sums += [
                _sums(logits, following, expected, name) for logits, name in zip(blocks, names, strict=True)
            ]
        scored, predicted = scored + len(ids), predicted + len(ids) - 1
        progress.report("Evaluating", done, len(text))
    progress.report("Evaluating", len(text), len(text))
    if not predicted:
        raise CoremillError("The text has no token to predict. Give at least two tokens.")

    perplexities = np.exp(np.minimum(sums[:, 0] / predicted, 700)).tolist()
    results = []
    for number, (_, kl, agreed) in enumerate(sums[: len(paths)].tolist()):
        size = size_on_disk(runners[number].folder)
        figures = () if against is None else (names[-1], perplexities[-1], kl / scored, agreed / scored)
        results.append(
            Evaluation(names[number], size, chosen.name, predicted, perplexities[number], *figures)
        )
    return results[0] if is_one else results

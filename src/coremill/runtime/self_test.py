"""A bundle's self-test: a probe that spans several prefill blocks, and the best logits that it should give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from coremill.errors import CoremillError
from coremill.formats.manifest import roles
from coremill.formats.manifest.schema import SelfTest
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens

Probe = tuple[tuple[int, ...], int]  # ids, and how many of them go through prefill

_ROWS, _BEST = 8, 16
_SMALLEST_BLOCK = 8  # so that a bundle with no prefill still has a history to lose
_SHARE_OF_SPREAD = 0.1
# A trained model rounds less on text than on random ids. It repeats, so that late tokens lean on early ones.
PROBE_TEXT = (
    "The ferry to Skerry Point leaves at 7:40, with 12 crates of lemons, a piano and two goats on board. "
    "Its captain keeps the tide tables in a green tin under the wheel. On Fridays the harbour office counts "
    "the tickets, paints the buoys and writes down the price of diesel, which was 94 pence in March. "
)


@dataclass(frozen=True)
class SelfTestResult:
    """The result of a self-test: the RMS error of each row's top logits, and the most that is allowed."""

    errors: tuple[float, ...]  # for each row, in logit units. Infinite where any logit is not finite
    tolerance: float
    prompt_faults: tuple[str, ...] = ()  # a sentence for each text or conversation that got other ids

    @property
    def worst(self) -> float:
        """The largest error of any row."""
        return max(self.errors, default=0.0)

    @property
    def passed(self) -> bool:
        """Whether every row is within the tolerance, and every prompt is right."""
        return self.worst <= self.tolerance and not self.prompt_faults


def choose_probe(runner: Runner) -> Probe:
    """Choose a probe that prefills two and a half blocks, if they fit. On a ladder, decoding changes length."""
    manifest, context = runner.manifest, Session(runner).context
    prefill = manifest.plans.get("prefill")
    block = max(prefill.tokens if prefill else 1, _SMALLEST_BLOCK)
    wanted = prefill.tokens if prefill and prefill.whole_prompt else block * 5 // 2
    rows = min(_ROWS, (context + 1) // 2)
    ladder = manifest.plans_of("decode")
    if len(ladder) > 1:
        wanted = max(wanted, manifest.context_of(ladder[0]) - rows // 2)
    start = min(wanted, context - rows)
    ids = np.array(runner.tokenizer.encode(PROBE_TEXT) if manifest.text.tokenizer else [], np.int64)
    ids = ids[ids < manifest.vocabulary]
    if len(set(ids.tolist())) < _BEST:  # no tokenizer, or one that does not know the text
        ids = np.random.default_rng(0).integers(manifest.vocabulary, size=start + rows)
    first = [] if manifest.text.start_id is None else [manifest.text.start_id]
    return (*first, *np.resize(ids, start + rows - len(first)).tolist()), start


def probe_tokens(runner: Runner, ids: Sequence[int]) -> Tokens:
    """Return the decoder's input for a probe. With cross-attention, the encoder is run on zeros."""
    plan = runner.manifest.encoder_plan
    if plan is None:
        return Tokens.of(ids)
    ports = runner.manifest.inputs(plan)
    zeros = {port.role.key: np.zeros(port.shape) for port in ports if isinstance(port.role, roles.Given)}
    return replace(Tokens.of(ids), given=runner.run_encoder(plan, zeros))


def record(runner: Runner, probe: Probe | None = None) -> SelfTest:
    """Run a probe, and return a self-test that expects the logits that `runner` gave."""
    ids, start = probe or choose_probe(runner)
    return expecting(
        (ids, start), Session(runner).logits(probe_tokens(runner, ids), start), runner.engine.name
    )


def expecting(probe: Probe, logits: Array, engine: str) -> SelfTest:
    """Return the self-test that expects `logits`, of shape [rows, vocabulary], which an engine gave for a probe."""
    ids, start = probe
    logits = logits.astype(np.float64)
    if not np.isfinite(logits).all():
        raise CoremillError(
            f"The {engine} engine gave logits that are not finite, so there is nothing for a "
            "self-test to expect. `verify()` finds where they start."
        )
    best = np.argsort(-logits, axis=1, kind="stable")[:, :_BEST]
    return SelfTest(
        ids=ids,
        start=start,
        top_ids=tuple(map(tuple, best.tolist())),
        top_logits=tuple(map(tuple, np.take_along_axis(logits, best, 1).round(5).tolist())),
        tolerance=max(round(_SHARE_OF_SPREAD * float(logits.std(axis=1).mean()), 5), 1e-4),
    )


def judge(test: SelfTest, logits: Array) -> SelfTestResult:
    """Compare logits of shape [rows, vocabulary] with those that a self-test expects."""
    with np.errstate(all="ignore"):
        gaps = np.take_along_axis(logits, np.array(test.top_ids), 1) - np.array(test.top_logits)
        errors = np.where(np.isfinite(logits).all(axis=1), np.sqrt(np.square(gaps).mean(axis=1)), np.inf)
    return SelfTestResult(tuple(errors.tolist()), test.tolerance)


def replay(runner: Runner, test: SelfTest) -> SelfTestResult:
    """Run a self-test's probe on `runner`, and judge the logits."""
    return judge(test, Session(runner).logits(probe_tokens(runner, test.ids), test.start))

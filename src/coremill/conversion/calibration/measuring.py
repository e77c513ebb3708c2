"""Record a bundle's self-test and measure its loss, a weight at a time, so memory does not grow with depth."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path

import msgspec
import numpy as np

from coremill.builder.graph import Graph
from coremill.builder.layers.network import Network, VocabularyHead
from coremill.checks.metrics import cosines
from coremill.conversion.calibration.graphs import SOURCE, SourceWeights, component_graph, decoder_graph
from coremill.conversion.calibration.samples import Samples, samples_class
from coremill.conversion.calibration.saved_weights import SavedWeights
from coremill.conversion.saving import LaidOut
from coremill.engines.interpreter.engine import single_threaded_blas
from coremill.engines.select import portable_interpreter
from coremill.errors import CoremillError, without_warnings
from coremill.formats.manifest import Manifest, roles
from coremill.formats.manifest.recipes import ENCODED
from coremill.formats.manifest.schema import Loss, SelfTest
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array
from coremill.runtime.runner import Runner
from coremill.runtime.self_test import choose_probe, expecting, probe_tokens
from coremill.runtime.step import Step, Tokens
from coremill.utils import progress
from coremill.utils.threads import in_parallel

HELD_OUT = Path(str(resources.files(__package__) / "held_out.txt"))


def _logits(head: VocabularyHead, hidden: Array) -> Array:
    """Return the logits, [head's rows, tokens], for final hidden states of (1, C, 1, tokens)."""
    graph = Graph("main", SOURCE.store())
    graph.output("logits", head(graph.input("hidden", hidden.shape, DataType.FP32), 0, head.rows))
    return (
        portable_interpreter()
        .prepare(graph.finish(), kernels=False)
        .run({"hidden": hidden})["logits"][0, :, 0]
    )


def _probe_tokens(network: Network, saved: SavedWeights, runner: Runner, ids: Sequence[int]) -> Tokens:
    """Return what `probe_tokens` does, but hold only one of the encoder's weights at a time."""
    if plan := runner.manifest.encoder_plan:
        graph = component_graph(network, network.components[0], [{}], saved)
        if any(
            roles.Given(name) == port.role
            for name in graph.inputs[0]
            for port in runner.manifest.inputs(plan)
        ):
            return replace(Tokens.of(ids), given={ENCODED: graph.results()[0]})
    return probe_tokens(runner, ids)  # no encoder, or the zeros go first to a package that makes its features


def _self_test(network: Network, saved: SavedWeights, runner: Runner) -> SelfTest:
    """Return a self-test that expects the logits of the saved weights, computed in fp32 with no KV cache."""
    ids, start = probe = choose_probe(runner)
    tokens = _probe_tokens(network, saved, runner, ids)
    (hidden,) = decoder_graph(network, [Step(tokens, len(ids))], saved).results()
    head = network.find(VocabularyHead)
    assert head
    logits = np.concatenate([_logits(piece, hidden[..., start:]) for _, piece in saved.head_pieces(head)])
    return expecting(probe, logits.T, runner.engine.name)


def _final_states(network: Network, samples: Samples, weights: SourceWeights) -> Array:
    """Run one call of each component and then the decoder. Returns the final hidden states, (1, C, 1, tokens)."""
    for component in network.components:
        if found := samples.calls(component, ()):
            graph = component_graph(network, found[0], found[1][:1], weights)
            samples.add_results(component, graph.results())
    return np.concatenate(decoder_graph(network, samples.steps, weights).results(), axis=3)


def _piece_sums(exact: Array, saved: Array) -> list[Array]:
    """Return what the KL divergence and the best tokens need from one piece of the vocabulary, for each token."""
    peaks = exact.max(axis=0), saved.max(axis=0)
    shares, saved_shares = np.exp(exact - peaks[0]), np.exp(saved - peaks[1])
    total, saved_total = (each.sum(axis=0, dtype=np.float64) for each in (shares, saved_shares))
    mean_gap = np.einsum("ij,ij->j", shares, exact - saved, dtype=np.float64) / total
    has_same_best = saved[exact.argmax(axis=0), np.arange(exact.shape[1])] == peaks[1]
    return [peaks[0] + np.log(total), peaks[1] + np.log(saved_total), mean_gap, *peaks, has_same_best]


def _divergence(pieces: Sequence[list[Array]]) -> tuple[float, float]:
    """Return the mean KL divergence and the top-1 agreement, from each piece's sums."""
    masses, saved_masses, gaps, peaks, saved_peaks, same = np.array(pieces, np.float64).swapaxes(0, 1)
    mass, saved_mass = np.logaddexp.reduce(masses), np.logaddexp.reduce(saved_masses)
    kl = (np.exp(masses - mass) * gaps).sum(axis=0) - mass + saved_mass
    best = peaks.argmax(axis=0)
    agrees = (best == saved_peaks.argmax(axis=0)) * same[best, np.arange(len(best))]
    return max(float(kl.mean()), 0), float(agrees.mean())


def _loss(network: Network, saved: SavedWeights, runner: Runner, most_tokens: int) -> Loss | None:
    """Compare the saved weights with the checkpoint's on a held-out sample. None if the model cannot read that."""
    if network.decoder is None or runner.manifest.text.tokenizer is None:
        return None
    kind = samples_class(runner.manifest)
    try:
        with without_warnings():  # of a sample that is too short to calibrate on
            samples = kind(runner.folder, runner.manifest, [HELD_OUT], 2)
    except CoremillError:  # its tokenizer makes next to nothing of English
        return None
    width = min(samples.steps[0].width, most_tokens)
    samples.steps = [Step(samples.steps[-1].tokens.cut(0, width), width)]  # the first would open with a chat
    exact, rounded = (_final_states(network, copy(samples), weights) for weights in (SOURCE, saved))
    if not (np.isfinite(exact).all() and np.isfinite(rounded).all()):
        return None
    tokens = exact.shape[3]
    head = network.heads[0] if network.heads else None
    if not (isinstance(head, VocabularyHead) and "decode" in runner.manifest.plans):
        return Loss(tokens, cosine=round(float(cosines(rounded[0, :, 0].T, exact[0, :, 0].T).mean()), 6))

    def sums(pair: tuple[VocabularyHead, VocabularyHead]) -> list[Array]:
        return _piece_sums(_logits(pair[0], exact), _logits(pair[1], rounded))

    kl, top1 = _divergence(list(in_parallel(sums, saved.head_pieces(head))))
    return Loss(tokens, kl=float(f"{kl:.3g}"), top1=round(top1, 3))


def measured(
    laid_out: LaidOut, folder: Path, manifest: Manifest, self_test: bool, most_tokens: int
) -> Manifest:
    """Return the manifest of the bundle in `folder` with a self-test, and with its loss on up to `most_tokens`."""
    network, runner = laid_out.bundle.network, Runner(folder, manifest, portable_interpreter())
    saved = partial(
        SavedWeights, laid_out, folder, runner.tables
    )  # each holds one weight, so each job has its own
    jobs: dict[str, Callable[[Network, SavedWeights, Runner], object]] = (
        {"self_test": _self_test} if self_test else {}
    )
    jobs |= {"loss": partial(_loss, most_tokens=most_tokens)} if most_tokens else {}
    with single_threaded_blas:  # the two run side by side
        found = in_parallel(lambda job: job(network, saved(), runner), jobs.values())
        names = progress.track("Checking the saved weights", list(jobs))
        return msgspec.structs.replace(manifest, **dict(zip(names, found, strict=True)))

"""The Surya script's seven checks. Its `custom_*` and `torch_*` figures come from our own graph at fp32."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from coremill.checks.metrics import compare
from coremill.checks.verification.target import load_reference
from coremill.checks.verification.verify import FP16_LIMIT
from coremill.compat.surya.exports import layer_counts
from coremill.compat.surya.project import Project
from coremill.engines.base import Engine
from coremill.formats.manifest import roles
from coremill.formats.manifest.recipes import VISION
from coremill.formats.tensors import Array
from coremill.pipelines.vision.check import Qwen35Family
from coremill.pipelines.vision.run.views import image_vectors, with_image
from coremill.runtime.runner import Hooks, HostState, Outcome, Runner
from coremill.runtime.session import Session, argmax
from coremill.runtime.step import Step, Tokens, common_prefix

_HOST_DUTIES = [
    "tokenize the prompt and decode the reply",
    "embed each generated token",
    "compute the rotary tables, with the position after the image",
    "write each new key and value into the cache, and update the attention mask",
]
_VISION_DUTIES = ["embed the prompt", "insert the image vectors at their placeholders"]


def _scores(outcome: Outcome) -> Array:
    assert outcome.logits is not None
    return outcome.logits


@dataclass
class Findings:
    """A check's JSON report, and the mismatches that make it fail."""

    report: dict[str, Any] = field(default_factory=dict)
    mismatches: list[str] = field(default_factory=list)

    def compare(self, name: str, ours: Array, expected: Array, *keys: str) -> None:
        """Compare two arrays, and report the largest and then the mean difference under `keys`."""
        comparison = compare(name, ours, expected, FP16_LIMIT)
        for key, figure in zip(keys, (comparison.largest_error, comparison.mean_error), strict=False):
            self.report[key] = figure if math.isfinite(figure) else None
        if not comparison.passed:
            self.mismatches.append(
                f"{name}: off by {comparison.worst:.1%}, and the limit is {FP16_LIMIT:.0%}."
            )

    def compare_logits(self, ours: Array, expected: Array, our_key: str, expected_key: str) -> None:
        """Compare logits, and report each side's best token under its key."""
        ours_best, expected_best = int(ours.argmax()), int(expected.argmax())
        self.report.update({expected_key: expected_best, our_key: ours_best})
        self.compare("logits", ours, expected, "logits_max_abs_diff", "logits_mean_abs_diff")
        if ours_best != expected_best:
            self.mismatches.append(f"{our_key} is {ours_best}, and {expected_key} is {expected_best}.")


class Checks:
    """Runs transformers on the sample for `steps` greedy steps. Each method then compares something with that."""

    def __init__(self, project: Project, dtype: str, engine: Engine, steps: int) -> None:
        project.require_room(steps)
        self._project = project
        self._engine = engine
        self._length = len(project.ids)
        reference = load_reference(project.location)
        if dtype == "float16":
            reference.model.half()
        self._native = Qwen35Family().read(reference, project.page, project.view, project.ids, steps)
        self._prompt = with_image(Tokens.of(project.ids), project.view, self._native.vectors)

    def _native_logits(self, steps: int) -> Array:
        return self._native.expected.logits[self._length - 1 + steps : self._length + steps]

    def _native_memory(self, slots: int) -> HostState:
        padding = ((0, 0), (0, 0), (0, slots - self._length), (0, 0))
        memory = HostState()
        for key, values in self._native.expected.memory.items():
            is_kv = key.startswith(("keys", "values"))
            memory.arrays[key] = np.pad(values, padding) if is_kv else values.copy()
        return memory

    def _first_call(self, runner: Runner, plan: str) -> Outcome:
        if plan == "prefill":
            return runner.run(plan, Step(self._prompt, self._length))
        # The position goes on from the prompt's highest, which after an image is not the cache slot.
        token = Tokens(np.array(self._native.tokens[:1]), np.full((3, 1), self._prompt.positions.max() + 1))
        return runner.run(plan, Step(token, 1, self._length), self._native_memory(runner.manifest.context))

    def _first_of(self, kind: str) -> str:
        return next(key for key in self._native.expected.memory if key.startswith(kind))

    def decode_parity(self) -> Findings:
        """Compare one decode step of the fp32 graph with transformers, with a full cache and a padded one."""
        project, native = self._project, self._native_logits(1)
        with project.own_graph("decode", self._length) as runner:  # a cache with no empty slot
            growing = self._first_call(runner, "decode")
        with project.own_graph("decode") as runner:
            fixed = _scores(self._first_call(runner, "decode"))
        found = Findings({"prompt_tokens": self._length, "first_token": self._native.tokens[0]})
        found.compare_logits(_scores(growing), native, "custom_next_argmax", "native_next_argmax")
        found.report["fixed_cache_length"] = project.cache_length
        found.compare("fixed cache", fixed, native, "fixed_native_max_abs_diff", "fixed_native_mean_abs_diff")
        found.compare("fixed against growing", fixed, _scores(growing), "fixed_growing_max_abs_diff")
        (full, linear), key = layer_counts(runner.manifest), self._first_of("keys")
        keys = np.concatenate([self._native.expected.memory[key], growing.values[roles.NewRows(key)]], axis=2)
        found.report.update(
            fixed_custom_next_argmax=int(fixed.argmax()),
            full_layers=full,
            linear_layers=linear,
            next_full_key_shape=list(keys.shape),
            next_conv_shape=list(growing.values[roles.Memory(self._first_of("conv"))].shape),
            next_recurrent_shape=list(growing.values[roles.Memory(self._first_of("recurrent"))].shape),
        )
        return found

    def prefill_parity(self) -> Findings:
        """Compare the fp32 graph's prefill with transformers: its logits, and its first cache of each kind."""
        slots = self._project.cache_length
        with self._project.own_graph("prefill") as runner:
            ours = self._first_call(runner, "prefill")
        found = Findings({"prompt_tokens": self._length, "max_cache_length": slots})
        found.compare_logits(_scores(ours), self._native_logits(0), "custom_argmax", "native_argmax")
        expected = self._native_memory(slots).arrays
        names = {"full_key0": "keys", "full_value0": "values", "conv0": "conv", "recurrent0": "recurrent"}
        for name, kind in names.items():
            key = self._first_of(kind)
            found.compare(name, ours.values[roles.Memory(key)], expected[key], f"{name}_max_abs_diff")
        found.report["full_layers"], found.report["linear_layers"] = layer_counts(runner.manifest)
        return found

    def smoke(self, plan: str, package: Path) -> Findings:
        """Compare one call of a prefill or decode package with the fp32 graph."""
        seen: list[str] = []
        with self._project.packages({plan: package}, self._engine) as runner:
            hooks = Hooks(on_call=lambda call, inputs, outputs: seen.extend(outputs))
            theirs = _scores(self._first_call(runner.with_hooks(hooks), plan))
        with self._project.own_graph(plan) as runner:
            ours = _scores(self._first_call(runner, plan))
        found = Findings({"package": str(package), "prompt_tokens": self._length})
        found.compare_logits(theirs, ours, "coreml_argmax", "torch_argmax")
        found.report["outputs_seen"] = sorted(seen)
        return found

    def _loop(self, found: Findings, runner: Runner, memory: HostState, first_logits: Array) -> None:
        native, decode = self._native.tokens, self._project.tokenizer.decode
        reply = Session.after(runner, self._prompt, memory).generate(first_logits[-1], argmax)
        steps = list(islice(reply, len(native)))
        tokens, logits = [token for token, _ in steps], [scores for _, scores in steps]
        agreed = common_prefix(tokens, native)
        found.report.update(
            prompt_tokens=self._length,
            steps=len(native) - 1,
            coreml_tokens=tokens,
            native_tokens=native,
            prefix_match_tokens=agreed,
            all_tokens_match=tokens == native,
            coreml_text=decode(tokens, keep_special=True),
            native_text=decode(native, keep_special=True),
        )
        if tokens != native:
            found.mismatches.append(f"Only the first {agreed} of {len(native)} tokens agree.")
        ours = np.stack(logits[: agreed + 1])  # up to here, both sides had the same inputs
        found.compare("logits", ours, self._native.expected.logits[self._length - 1 :][: len(ours)])

    def iterative(self, package: Path) -> Findings:
        """Decode greedily with a package after transformers' prefill, and compare the tokens."""
        found = Findings({"package": str(package)})
        with self._project.packages({"decode": package}, self._engine) as runner:
            self._loop(found, runner, self._native_memory(self._project.cache_length), self._native_logits(0))
        return found

    def combined(self, by_plan: Mapping[str, Path]) -> Findings:
        """Run prefill and decode packages, after the vision package if there is one and transformers' tower if not."""
        found = Findings({f"{plan}_package": str(package) for plan, package in by_plan.items()})
        prompt = self._prompt
        memory = HostState()
        view = self._project.view
        with self._project.packages(by_plan, self._engine) as runner:
            if VISION in by_plan:
                vectors = image_vectors(runner, view)
                found.report["vision_shape"] = list(vectors.shape)
                keys = "vision_max_abs_diff_vs_torch", "vision_mean_abs_diff_vs_torch"
                found.compare("image vectors", vectors, self._native.vectors, *keys)
                finite = np.nan_to_num(vectors, posinf=0, neginf=0)  # an overflow is already a mismatch
                prompt = with_image(Tokens.of(self._project.ids), view, finite)
            logits = _scores(runner.run("prefill", Step(prompt, self._length), memory))
            found.report["prefill_coreml_first_token"] = int(logits.argmax())
            found.report["prefill_native_first_token"] = self._native.tokens[0]
            self._loop(found, runner, memory, logits)
        found.report["host_responsibilities"] = _HOST_DUTIES + _VISION_DUTIES * (VISION in by_plan)
        return found

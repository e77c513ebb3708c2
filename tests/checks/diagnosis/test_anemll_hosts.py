"""A host that shares no code with ours, writes its calls from the documented format, and makes one mistake."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from tokenizers import Tokenizer

import coremill
from tests.support.checkpoints import save_tiny
from tests.support.commands import run
from tests.support.converting import convert_plain

CONTEXT, BATCH = 48, 8
PROMPT = "Quick brown foxes jump"  # 22 tokens: two blocks and a part

load = cache(coremill.Model)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    save_tiny(folder / "model", "qwen3", head_dim=16, vocab_size=259)
    convert_plain(folder / "model", folder / "out", layout="anemll", context=CONTEXT, batch=BATCH, chunks=2)
    return folder / "out"


class Host:
    """Right as it stands. Each keyword replaces one of the attributes below."""

    padding, shown, hidden = 0, 0, -np.inf
    position_shift = slot_shift = mask_shift = start = 0
    stride = BATCH
    prefill_function, with_state_of = "prefill", staticmethod(lambda function, chunk, number: 0)
    order = staticmethod(lambda names: sorted(names, key=lambda name: int(name[6:])))
    tokenize = feeding = saved_as = saved_output = staticmethod(lambda value: value)
    prefilled = staticmethod(len)
    last_position = staticmethod(lambda ids: len(ids) - 1)
    keeps = ("outputs", "tokens", "logits", "links")
    head_after_prefill = warm_up = False

    def __init__(self, bundle, folder, **changes):
        assert all(hasattr(self, name) for name in changes)
        vars(self).update(changes)
        self.bundle, self.folder, self.calls, self.states, self.files = bundle, folder, [], {}, 0

    def save(self, values):
        self.files += 1
        np.save(self.folder / f"{self.files}.npy", self.saved_as(values))
        return f"{self.files}.npy"

    def call(self, part, function, inputs, chunk=None):
        model, state = load(self.bundle / f"qwen_{part}.mlpackage", function, "fp16"), None
        if chunk:
            state = self.states.setdefault(
                self.with_state_of(function, chunk, len(self.calls)), model.make_state()
            )
        kept = {n: v for n, v in inputs.items() if "links" in self.keeps or n != "hidden_states"}
        entry = {
            "package": f"/app/qwen_{part}.mlmodelc",
            "inputs": {n: self.save(v) for n, v in kept.items()},
        }
        self.calls.append({**entry, "function": function} if function else entry)
        outputs = model.predict(inputs, state)
        if "outputs" in self.keeps:
            self.calls[-1]["outputs"] = {n: self.save(self.saved_output(v)) for n, v in outputs.items()}
        return outputs

    def step(self, function, ids, first):
        hidden = self.call("embeddings", None, {"input_ids": np.array([ids], np.int32)})["hidden_states"]
        shifts = [
            (s if function == "infer" else 0) for s in (self.position_shift, self.slot_shift, self.mask_shift)
        ]
        positions = np.arange(len(ids), dtype=np.int32) + first + self.start
        mask = np.where(np.arange(CONTEXT) <= positions[:, None] + shifts[2], self.shown, self.hidden)
        inputs = {
            "position_ids": positions + shifts[0],
            "current_pos": positions[:1] + shifts[1],
            "causal_mask": mask[None, None].astype(np.float32),
        }
        for chunk in (1, 2):
            outputs = self.call(
                f"FFN_PF_chunk_0{chunk}of02", function, {"hidden_states": hidden, **inputs}, chunk
            )
            hidden = outputs["output_hidden_states"]
        return hidden

    def answer(self, ids):
        tokens, logits, count = [], [], self.prefilled(ids)
        for first in range(0, count, self.stride):
            block = ids[first : min(first + self.stride, count)]
            hidden = self.step(self.prefill_function, block + [self.padding] * (BATCH - len(block)), first)
        token, position = ids[-1], self.last_position(ids)
        for number in range(3):
            if number or not self.head_after_prefill:
                hidden = self.step("infer", [token], position + number)
            pieces = self.call("lm_head", None, {"hidden_states": hidden})
            joined = np.concatenate([pieces[name] for name in self.order(pieces)], axis=-1)
            logits.append(self.save(joined))
            tokens.append(int(joined.argmax()))
            token = self.feeding(tokens[-1])
        return {"tokens": tokens, "logits": logits}

    def diagnosed(self):
        ids = Tokenizer.from_file(str(self.bundle / "tokenizer.json")).encode(PROMPT).ids
        index = {"format_version": 1, "prompt": {"text": PROMPT, "raw": True}, "calls": self.calls}
        try:
            if self.warm_up:
                self.answer(ids[::-1])
                self.calls.clear()
            index |= {
                key: value for key, value in self.answer(self.tokenize(ids)).items() if key in self.keeps
            }
        except coremill.CoremillError:  # the model refused a call, which is then the last one recorded
            assert self.prefill_function != "prefill"
        (self.folder / "index.json").write_text(json.dumps(index))
        return run("diagnose", self.bundle, self.folder, "--json")


def noisy(values):
    return values * (1 + 0.01 * np.random.default_rng(0).standard_normal(values.shape))


HARMLESS = {
    "replaying the last prompt token": {},
    "prefilling all but the last token": {"prefilled": lambda ids: len(ids) - 1},
    "shorter blocks": {"stride": 5},
    "other padding": {"padding": 77},
    "a single place of other padding": {"padding": 77, "stride": 7},
    "another very negative value": {"hidden": -1e4},
    "float32's lowest value": {"hidden": np.finfo(np.float32).min},
    "a constant in the mask": {"shown": 1},
    "everything as float64": {"saved_as": lambda values: values.astype(np.float64)},
    "flat big-endian arrays": {"saved_as": lambda v: v.reshape(-1).astype(v.dtype.newbyteorder(">"))},
    "noise in the outputs": {"saved_output": noisy},
    "no outputs": {"keeps": ("links",)},
    "only what the host computes": {"keeps": ()},
    "a state for each chunk": {"with_state_of": lambda function, chunk, number: chunk},
    "a used state, hidden by the mask": {"warm_up": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_differences_pass(name, bundle, tmp_path):
    finished = Host(bundle, tmp_path, **HARMLESS[name]).diagnosed()
    assert (finished.status, finished.json["cause"]) == (0, None), finished.out


def by_function(function, chunk, number):
    return function


def changed(index):
    return lambda ids: [*ids[:index], ids[index] + 1, *ids[index + 1 :]]


# Three blocks make calls 0 to 8. The first infer step is 9 to 11, with its head at 12.
MISTAKES = {
    "an extra start token": ({"tokenize": lambda ids: [1, *ids]}, "token_ids", 0),
    "one wrong id": ({"tokenize": changed(11)}, "token_ids", 3),
    "a wrong id that ends a block": ({"tokenize": changed(7)}, "token_ids", 0),
    "a wrong id in the last block": ({"tokenize": changed(19)}, "token_ids", 6),
    "a dropped token": ({"tokenize": lambda ids: ids[:3] + ids[4:]}, "token_ids", 0),
    "an end token added": ({"tokenize": lambda ids: [*ids, 2]}, "token_ids", 9),
    "feeding another token than was chosen": ({"feeding": lambda token: token + 1}, "token_ids", 13),
    "no function name": ({"prefill_function": None}, "function", 1),
    "infer for a block": ({"prefill_function": "infer"}, "function", 1),
    "logits from prefill's placeholder": ({"head_after_prefill": True}, "function", 9),
    "a mask that shows too much": ({"mask_shift": 1}, "mask", 10),
    "a mask that hides the token itself": ({"mask_shift": -1}, "mask", 10),
    "no mask": ({"hidden": 0}, "mask", 1),
    "a mask of ones and zeros": ({"shown": 1, "hidden": 0}, "mask", 1),
    "a mask inside out": ({"shown": -np.inf, "hidden": 0}, "mask", 1),
    "positions one ahead": ({"position_shift": 1}, "positions", 10),
    "positions one behind": ({"position_shift": -1}, "positions", 10),
    "counting from one": ({"start": 1}, "positions", 1),
    "the last token after itself": ({"last_position": len}, "positions", 10),
    "the slot one ahead": ({"slot_shift": 1}, "write_slot", 10),
    "the slot one behind": ({"slot_shift": -1}, "write_slot", 10),
    "only whole blocks": ({"prefilled": lambda ids: 2 * BATCH}, "prompt_tail", 6),
    "a prompt cut to one block": ({"tokenize": lambda ids: ids[:BATCH]}, "prompt_tail", 7),
    "a jump to the last token": (
        {"prefilled": lambda ids: BATCH, "last_position": lambda ids: BATCH},
        "prompt_tail",
        3,
    ),
    "the last token at the end of one block": (
        {"prefilled": lambda ids: BATCH, "last_position": lambda ids: BATCH - 1},
        "prompt_tail",
        3,
    ),
    "pieces sorted as text": ({"order": sorted}, "logits_order", 12),
    "pieces reversed": ({"order": lambda names: list(names)[::-1]}, "logits_order", 12),
    "pieces sorted, seen in the tokens": ({"order": sorted, "keeps": ("tokens",)}, "logits_order", 12),
    "pieces sorted, seen in the next call": ({"order": sorted, "keeps": ()}, "logits_order", 12),
    "a state for each function": ({"with_state_of": by_function}, "state_not_shared", 10),
    "two states, with no outputs": (
        {"with_state_of": by_function, "keeps": ("links",)},
        "state_not_shared",
        10,
    ),
    "two states, seen in the logits": (
        {"with_state_of": by_function, "keeps": ("logits",)},
        "state_not_shared",
        10,
    ),
    "two states, seen in the tokens": (
        {"with_state_of": by_function, "keeps": ("tokens",)},
        "state_not_shared",
        10,
    ),
    "a state for each call": (
        {"with_state_of": lambda function, chunk, number: number},
        "state_not_shared",
        4,
    ),
    "going on after another prompt": ({"warm_up": True, "start": 24}, "state_not_reset", 0),
    "outputs read wrongly": ({"saved_output": lambda values: values[..., ::-1]}, "output", 0),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_at_its_first_call(name, bundle, tmp_path):
    changes, cause, call = MISTAKES[name]
    finished = Host(bundle, tmp_path, **changes).diagnosed()
    assert (finished.status, finished.json["cause"], finished.json["call"]) == (1, cause, call), finished.out


@pytest.mark.slow
def test_a_published_bundle_is_diagnosed_too(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy", ignore=shutil.ignore_patterns("coremill.json"))
    (tmp_path / "calls").mkdir()
    Host(copy, tmp_path / "calls", slot_shift=1).diagnosed()
    finished = run("diagnose", copy, tmp_path / "calls")
    assert finished.status == 1
    assert "Call 10" in finished.out and "off by one: current_pos is 22, not 21" in finished.out

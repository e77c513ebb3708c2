"""Recordings of our own calls in every layout, as they are and with one thing changed."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import coremill
from coremill.bundle import open_runner
from coremill.checks.diagnosis.diagnose import diagnose
from tests.support.checkpoints import edit_json, random_ids, reference_logits, save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close
from tests.support.vision import save_tiny_qwen

PROMPT = ("--raw", "--prompt", "Quick brown foxes jump")  # three blocks of 8, then decode
BLOCKS = {"context": 32, "batch": 8, "chunks": 2}
VARIANTS = {
    "state": ("llama", {**BLOCKS, "step": 4}),
    "one-function": ("llama", BLOCKS),
    "io": ("llama", {**BLOCKS, "step": 4, "cache": "io"}),
    "anemll": ("llama", {**BLOCKS, "layout": "anemll"}),
    "embeds": ("llama", {"context": 32, "layout": "embeds"}),
    "window": ("mistral", {**BLOCKS, "cache": "state"}),
    "recurrent": ("qwen3_5", {**BLOCKS, "patches": 16}),
    "surya": ("qwen3_5", {"layout": "surya"}),
}


@pytest.fixture(scope="module")
def recorded(tiny_llama, tmp_path_factory):
    """Gives (bundle, recording) for a variant's name."""
    root = tmp_path_factory.mktemp("recorded")
    save_tiny(root / "mistral", "mistral", sliding_window=5)
    save_tiny_qwen(root / "qwen3_5")

    def make(name):
        model, options = VARIANTS[name]
        if not (root / name).exists():
            convert_plain(tiny_llama[0] if model == "llama" else root / model, root / name, **options)
            assert (
                run("record", root / name, *PROMPT, "-o", root / f"{name}-calls", "--engine", "fp16").status
                == 0
            )
        return root / name, root / f"{name}-calls"

    return make


def index_of(folder):
    return json.loads((folder / "index.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_our_own_calls_pass_on_another_engine(name, recorded):
    finished = run("diagnose", *recorded(name), "--engine", "portable")
    assert finished.status == 0, finished


def test_the_recorded_values_are_golden(recorded, tiny_llama):
    bundle, folder = recorded("io")
    index = index_of(folder)
    expected = reference_logits(tiny_llama[1], index["prompt_ids"] + index["tokens"][:-1])[-4:]
    assert_close(np.array([np.load(folder / name) for name in index["logits"]]), expected)
    for call in index["calls"]:  # with no state, each call stands alone
        model = coremill.Model(bundle / call["package"], call["function"], "fp16")
        outputs = model.predict({port: np.load(folder / name) for port, name in call["inputs"].items()})
        assert outputs.keys() == call["outputs"].keys()
        for port, name in call["outputs"].items():
            np.testing.assert_array_equal(outputs[port], np.load(folder / name))


def rolled(values):
    return np.roll(values, 1, axis=-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "call", "port", "change", "cause"),
    [
        ("state", 2, "embeddings", rolled, "token_ids"),
        ("state", 0, "embeddings", lambda rows: rows * 2, "table"),
        ("state", 2, "cos", rolled, "positions"),
        ("state", 7, "write_index", lambda slot: slot + 1, "write_slot"),
        ("state", 3, "hidden", rolled, "input"),
        ("state", 0, "mask", lambda mask: mask[..., :5], "input"),
        ("io", 6, "mask", np.zeros_like, "mask"),
        ("io", 6, "past_keys_0", np.zeros_like, "state_not_shared"),
        ("window", 2, "mask_window_5", lambda m: np.where(np.tri(8, 48, 8), 0, m), "mask"),
        ("embeds", 3, "update_mask", rolled, "write_slot"),
        ("recurrent", 0, "recurrent_state_0", np.ones_like, "state_not_reset"),
        ("recurrent", 4, "valid", np.ones_like, "input"),
        ("anemll", 6, "input_ids", lambda ids: np.where(ids == 0, np.arange(8) + 9, ids), None),
    ],
)
def test_one_changed_input_is_found(name, call, port, change, cause, recorded, tmp_path):
    bundle, folder = recorded(name)
    folder = shutil.copytree(folder, tmp_path / "calls")
    file = folder / index_of(folder)["calls"][call]["inputs"][port]
    np.save(file, change(np.load(file)))
    found = run("diagnose", bundle, folder, "--json").json
    assert (found["cause"], found["call"], found["port"]) == (
        (cause, call, port) if cause else (None,) * 3
    ), found


def swap_pieces(calls, other):
    outputs = calls[12]["outputs"]
    outputs["logits2"], outputs[other] = outputs[other], outputs["logits2"]


@pytest.mark.parametrize(
    ("name", "change", "cause", "call"),
    [
        ("anemll", lambda calls: swap_pieces(calls, "logits3"), "logits_order", 12),
        ("anemll", lambda calls: swap_pieces(calls, "logits7"), "logits_order", 12),  # one row shorter
        ("anemll", lambda calls: calls.pop(2), "call_order", 2),
        ("anemll", lambda calls: calls[10].update(function="prefill"), "function", 10),
        ("anemll", lambda calls: calls[1]["inputs"].pop("current_pos"), "input", 1),
        ("anemll", lambda calls: calls[10]["inputs"].update(update_mask="unread.npy"), None, None),
        ("state", lambda calls: calls[0].update(function="decode"), "function", 0),
        ("state", lambda calls: calls.__delitem__(slice(4, 6)), "prompt_tail", 4),
        ("state", lambda calls: calls.__delitem__(slice(2, None)), "prompt_tail", 1),
        ("io", lambda calls: calls.__delitem__(slice(4, 6)), "prompt_tail", 4),
        ("recurrent", lambda calls: calls.__setitem__(slice(9, 9), calls[6:9]), "positions", 9),
    ],
)
def test_one_changed_call_is_found(name, change, cause, call, recorded, tmp_path):
    bundle, folder = recorded(name)
    folder = shutil.copytree(folder, tmp_path / "calls")
    calls = index_of(folder)["calls"]
    change(calls)
    edit_json(folder / "index.json", calls=calls)
    found = run("diagnose", bundle, folder, "--json").json
    assert (found["cause"], found["call"]) == (cause, call), found


def test_a_damaged_recording_is_refused(recorded, tmp_path):
    bundle, original = recorded("anemll")
    folder = shutil.copytree(original, tmp_path / "calls")
    index, first = folder / "index.json", folder / "call_0000" / "in_input_ids.npy"
    first.write_bytes(first.read_bytes()[:-3])
    assert_refused(run("diagnose", bundle, folder), "in_input_ids.npy", "not a whole")
    np.save(first, np.array([{}]), allow_pickle=True)
    assert_refused(run("diagnose", bundle, folder), "in_input_ids.npy")
    edit_json(index, calls=[{"package": "llama_embeddings", "inputs": {"input_ids": "../outside.npy"}}])
    assert_refused(run("diagnose", bundle, folder), "not a path inside")
    edit_json(index, prompt=..., prompt_ids=...)
    assert_refused(run("diagnose", bundle, folder), "what the prompt was")
    edit_json(index, format_version=3)
    assert_refused(run("diagnose", bundle, folder), "Upgrade")
    assert_refused(run("record", bundle, *PROMPT, "-o", original), "--force")
    assert_refused(run("record", bundle, *PROMPT, "-o", bundle, "--force"), "is not a recording")


@pytest.mark.slow
def test_any_mixed_up_recording_gets_a_verdict_or_a_refusal(recorded, tmp_path):
    cases = {}
    for name in ("anemll", "io"):
        folder = shutil.copytree(recorded(name)[1], tmp_path / name)
        cases[name] = open_runner(recorded(name)[0], "portable"), folder, index_of(folder)
    extremes = st.sampled_from([np.nan, np.inf, -np.inf, -1, 0, 1, 0.5, 31, 32, 1e30])

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(cases)), extremes, st.randoms(use_true_random=False))
    def check(name, value, random):
        runner, folder, index = cases[name]
        calls = json.loads(json.dumps(index["calls"]))
        files = random.choice(calls)[random.choice(["inputs", "outputs"])]
        port = random.choice(sorted(files))
        shape = random.choice([np.load(folder / files[port]).shape] * 3 + [(), (0,), (3, 5)])
        np.save(folder / "odd.npy", np.full(shape, value))
        files[port] = "odd.npy"
        if random.random() < 0.3:
            calls.insert(random.randrange(len(calls)), random.choice(calls))
        (folder / "index.json").write_text(json.dumps({**index, "calls": calls}))
        found = diagnose(runner, folder)
        causes.add(found.cause)
        if not found.passed:  # nothing before the first changed call may be blamed for its own inputs
            first = next(
                n for n, (a, b) in enumerate(zip(calls, [*index["calls"], None], strict=False)) if a != b
            )
            assert found.call >= first or found.cause not in ("mask", "positions", "write_slot", "output")

    causes = set()
    check()
    assert causes >= {None, "input", "output"}


def host_of_the_manual():
    page = (Path(__file__).parents[3] / "docs/reference/writing-a-host.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    return names["generate"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:At 4 bits or fewer")
@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", {"hidden_size": 64}, {"embedding_bits": 4}),
        ("llama", {"tie_word_embeddings": True}, {"share_embeddings": True, "lut": 6, "head_lut": 6}),
        ("llama", {"tie_word_embeddings": True}, {"share_embeddings": True, "int8": True}),
        ("mistral", {"sliding_window": 5}, {"context": (16, 32), "cache": "io"}),
    ],
    ids=["packed", "shared-palettes", "shared-int8", "rings"],
)
def test_the_host_in_the_manual_runs_what_people_ship(model_type, settings, options, tmp_path):
    save_tiny(tmp_path / "source", model_type, **settings)
    path = convert_plain(tmp_path / "source", tmp_path / "bundle", **BLOCKS | options).path
    for length in (3, 21):
        ids = random_ids(length)
        reply = host_of_the_manual()(path, ids, 6)
        assert reply == coremill.load(path).logits([*ids, *reply[:-1]], length - 1).argmax(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["state", "io", "anemll"])
def test_the_host_in_the_manual_gives_transformers_reply(name, recorded, tiny_llama):
    for length in (1, 9, 19, 28):
        ids = random_ids(length)
        expected = tiny_llama[1].generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, length:]
        assert host_of_the_manual()(recorded(name)[0], ids, 4) == expected.tolist()


def test_top_shows_the_best_tokens_and_expect_checks_the_first(recorded, tiny_llama):
    bundle, folder = recorded("state")
    logits = reference_logits(tiny_llama[1], index_of(folder)["prompt_ids"])[-1]
    best = np.argsort(-logits[:259])[:5]  # the rows past those have no token
    report = run("generate", bundle, *PROMPT, "--top", 5, "--json").json
    assert (report["logits_shape"], report["tokens"]) == ([1, 1, 277], [best[0]])
    assert [each["id"] for each in report["top"]] == best.tolist()
    assert [each["score"] for each in report["top"]] == pytest.approx(logits[best], abs=0.01)
    shown = run("generate", bundle, *PROMPT, "--top", 5, "--expect", best[0])
    assert shown.status == 0 and "[1, 1, 277]" in shown.out and f"Chosen: {best[0]} " in shown.out
    wrong = run("generate", bundle, *PROMPT, "--expect", " dog")
    assert wrong.status == 1 and "Expected ' dog'" in wrong.err


def test_swapped_rotary_tables_are_named(recorded, tmp_path):
    bundle, folder = recorded("state")
    folder = shutil.copytree(folder, tmp_path / "calls")
    calls = index_of(folder)["calls"]
    for inputs in (call["inputs"] for call in calls if "cos" in call["inputs"]):
        inputs["cos"], inputs["sin"] = inputs["sin"], inputs["cos"]
    edit_json(folder / "index.json", calls=calls)
    found = run("diagnose", bundle, folder, "--json").json
    assert (found["cause"], found["call"]) == ("table", 0) and "cos and sin are swapped" in found["message"]


@pytest.mark.slow
def test_a_table_that_is_unpacked_wrongly_is_named(tiny_llama, tmp_path):
    bundle, folder = tmp_path / "bundle", tmp_path / "calls"
    convert_plain(tiny_llama[0], bundle, embedding_bits=8, **BLOCKS)
    run("record", bundle, *PROMPT, "-o", folder)
    file = folder / next(iter(index_of(folder)["calls"][0]["inputs"].values()))
    np.save(file, (rows := np.load(file)) - rows.min(axis=-1, keepdims=True))  # with no bias
    found = run("diagnose", bundle, folder, "--json").json
    assert found["cause"] == "table" and "embeddings.safetensors" in found["message"]
    assert "8-bit" in found["message"] and "tokenizer" not in found["message"]
    (folder / "notes.md").write_text("Mine")
    assert run("record", bundle, *PROMPT, "-o", folder, "--force").status == 0
    assert (folder / "notes.md").exists() and run("diagnose", bundle, folder).status == 0

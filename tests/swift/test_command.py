"""`coremill-swift` beside `coremill`. The library's own tests are in swift/Tests."""

import csv
import os
import pty
import re
from contextlib import suppress
from functools import partial

import pytest

import coremill
from tests.conftest import SMOLLM2
from tests.pipelines.text.test_parity import MODELS
from tests.support.checkpoints import save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.sound import recording
from tests.swift.comparing import stored, wav

TIMES = {"prompt_seconds": 0, "decode_seconds": 0}
CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
LONG = "A prompt of several blocks, with é and 語."


def assert_same_reply(swift, *arguments):
    ours, pythons = (
        swift("generate", *arguments, "--json"),
        run("generate", *arguments, "--json", "--engine=portable"),
    )
    assert ours.status == 0, ours.err
    assert ours.json | TIMES == pythons.json | TIMES
    return ours.json


def test_the_json_is_pythons(swift, tiny_bundle):
    reply = assert_same_reply(
        swift, tiny_bundle, "--prompt", "Hi <|im_end|>", "--system", "Be.", "--max-tokens", 6
    )
    assert len(reply["tokens"]) == 6


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gemma3", {"ring": True})])
def test_proposals_take_pythons_steps(swift, tmp_path, family, options):
    for name, settings in (("large", {"num_hidden_layers": 4}), ("small", {})):
        save_tiny(tmp_path / f"{name}-source", MODELS[family][0], **MODELS[family][1] | settings)
        convert_plain(tmp_path / f"{name}-source", tmp_path / name, context=(30, 80), batch=16, **options)
    asked = tmp_path / "large", "--raw", "--prompt=abc abd abc", "--end-id=0", "--presence-penalty=-2"
    ways = ["--no-speculate"], [], ["--draft", tmp_path / "small"], ["--draft", tmp_path / "large"]
    plain, *others = (assert_same_reply(swift, *asked, *way) for way in ways)
    assert plain["steps"] == len(plain["tokens"]) == 70
    assert all(reply["tokens"] == plain["tokens"] and reply["steps"] < 70 for reply in others)


def test_bench_prints_one_row(swift, tiny_llama, tiny_bundle):
    (row,) = csv.DictReader(swift("bench", tiny_bundle).out.splitlines())
    assert list(row) == list(swift("bench", tiny_bundle, "--json").json) and "stand-in" in row["runtime"]
    assert all(
        float(row[name]) > 0 for name in ("first_load_s", "later_load_s", "prefill_tok_s", "decode_tok_s")
    )
    assert re.fullmatch(r"\d\.\d\d tokens a step on an edit; peak [1-9]\d* MB", row["note"])
    layers = sum(p.numel() for p in tiny_llama[1].model.layers.parameters() if p.ndim == 2)
    expected = {"layer_weights_M": layers / 1e6, "bits": 16, "head_bits": 16, "context": 96, "step_tokens": 4}
    expected["attention_MB"] = 3 * 2 * 4 * 112 * 12 * 2 / 1e6  # 3 layers' keys and values, for 4 query heads
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=0.001)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:At 4 bits or fewer")
@pytest.mark.parametrize("options", [{}, {"lut": 4}], ids=["16", "4"])
def test_smollm2_gives_pythons_tokens(optimised_swift, tmp_path, options):
    convert_plain(SMOLLM2, tmp_path / "bundle", self_test=True, **options)
    question = "What is the capital of France? " + "Think of its river, and of its towers. " * 6
    reply = assert_same_reply(
        optimised_swift, tmp_path / "bundle", "--prompt", question, "--max-tokens", 24, "--end-id", 0
    )
    assert reply["prompt_tokens"] > 64 and len(reply["tokens"]) == 24
    assert optimised_swift("self-test", tmp_path / "bundle").status == 0


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"layout": "anemll"}),
        ("gemma3", {"cache": "io", "context": (30, 96)}),
        ("lfm2", {}),
    ],
)
def test_diagnose_finds_no_fault_in_a_recording(swift, tmp_path, family, options):
    model_type, settings = MODELS[family]
    save_tiny(tmp_path / "source", model_type, **settings)
    convert_plain(
        tmp_path / "source", tmp_path / "bundle", **{"context": 96, "batch": 16, "chunks": 2} | options
    )
    recorded = swift("record", tmp_path / "bundle", "--prompt", LONG, "-o", tmp_path / "calls")
    assert recorded.status == 0, recorded.err
    found = run("diagnose", tmp_path / "bundle", tmp_path / "calls", "--json")
    assert found.status == 0 and found.json["passed"], found.out


def test_chat_answers_each_line_as_python_does(swift, tiny_bundle):
    chat = coremill.load(tiny_bundle, "portable").chat()
    expected = "".join(chat.send(line, max_tokens=4).text + "\n" for line in ("a", "b"))
    assert swift("chat", tiny_bundle, "--max-tokens", 4, stdin="a\nb\n").out == expected


def test_bad_usage_and_bad_input_are_named(swift, tiny_bundle, tmp_path):
    assert_refused(swift("generate", tiny_bundle, "--prompt", "a", "--top-q", 1), "--top-q")
    assert_refused(swift("generate", tiny_bundle, "--prompt", "a", "--max-tokens", "many"), "--max-tokens")
    assert_refused(swift("generate", tmp_path, "--prompt", "a"), "has no coremill.json")
    assert_refused(swift("generate", tiny_bundle, "--prompt", "a" * 200), "context is 96")


def test_control_codes_reach_a_pipe_but_not_a_terminal(swift, tiny_bundle):
    asked = ["generate", tiny_bundle, "--prompt", "Hi", "--temperature", 1000, "--seed", 0, "--end-id", 0]
    text = swift(*asked, "--json").json["text"]
    assert re.search(CONTROL, text)
    terminal, device = pty.openpty()
    swift(*asked, stdout=device)
    os.close(device)
    shown = b""
    with os.fdopen(terminal, "rb", buffering=0) as screen, suppress(OSError):  # its end is an error
        while piece := screen.read(4096):
            shown += piece
    assert (
        shown.decode().replace("\r\n", "\n")
        == re.sub(CONTROL, lambda code: f"\\u{ord(code[0]):04x}", text) + "\n"
    )
    assert swift(*asked).out == text + "\n"
    assert_refused(swift("generate", "\x1b[2J", "--prompt", "Hi"), "\\u001b[2J has no coremill.json")


@pytest.fixture
def speak(swift, tmp_path):
    bundle = stored("v1/plapre-sound", tmp_path)
    return partial(swift, "speak", bundle, "--max-tokens", 12, "--seed", 0)


def test_an_output_never_replaces_an_input_or_a_bundles_file(speak, tmp_path):
    voice = wav(tmp_path / "voice.wav", recording(30000), 24000)
    owned = [next(tmp_path.rglob(name)) for name in ("coremill.json", "weight.bin", "tokenizer.json")]
    for target in (voice, *owned):
        before = target.read_bytes()
        (link := tmp_path / f"to-{target.stem}.wav").symlink_to(target)
        refused = speak("Hej", "--speaker", voice, "-o", link)
        assert_refused(refused, "is also an input" if target == voice else "belongs to a bundle")
        assert target.read_bytes() == before


def test_an_output_keeps_links_and_modes(speak, tmp_path):
    private, link, twin = (tmp_path / f"{name}.wav" for name in ("private", "link", "twin"))
    private.touch(0o640)
    link.symlink_to(private.name)
    (abandoned := tmp_path / ".coremill-swift-0.tmp").touch()
    assert len(speak("Hej du. Hej!", "-o", link, "--json").json["utterances"]) == 2
    assert link.is_symlink() and private.stat().st_mode & 0o777 == 0o640 and not abandoned.exists()
    longer = private.read_bytes()
    twin.hardlink_to(private)
    assert len(speak("Hej du. Hej!", "-o", twin, "--json", "--no-split-sentences").json["utterances"]) == 1
    assert twin.samefile(private) and 44 < len(private.read_bytes()) < len(longer)

"""`coremill-swift` beside `coremill`. The library's own tests are in swift/Tests."""

import pytest

import coremill
from tests.conftest import SMOLLM2
from tests.pipelines.text.test_parity import MODELS
from tests.support.checkpoints import save_tiny
from tests.support.commands import assert_refused, run

TIMES = {"prompt_seconds": 0, "decode_seconds": 0}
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


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:At 4 bits or fewer")
@pytest.mark.parametrize("options", [{}, {"lut": 4}], ids=["16", "4"])
def test_smollm2_gives_pythons_tokens(swift, tmp_path, options):
    coremill.convert(SMOLLM2, tmp_path / "bundle", self_test=True, **options)
    question = "What is the capital of France? " + "Think of its river, and of its towers. " * 6
    reply = assert_same_reply(
        swift, tmp_path / "bundle", "--prompt", question, "--max-tokens", 24, "--end-id", 0
    )
    assert reply["prompt_tokens"] > 64 and len(reply["tokens"]) == 24
    assert swift("self-test", tmp_path / "bundle").status == 0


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
    coremill.convert(
        tmp_path / "source", tmp_path / "bundle", **{"context": 96, "batch": 8, "chunks": 2} | options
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

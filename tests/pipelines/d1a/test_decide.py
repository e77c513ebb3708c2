"""Requests and responses."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import coremill
from coremill.bundle import open_runner
from coremill.pipelines.d1a.run import Decider, answer
from coremill.pipelines.d1a.run.request import Choice, Score, read_request, render
from coremill.runtime.tokenizer import Tokenizer
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.d1a import BOS, CLOSE, DECIDE, OPEN, QUESTION, ROUTING_TEMPERATURE, STATE

DOCUMENT = "The parcel came late, and its box was torn."
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Late?"},
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"post": "parcels", "bank": None, "é": ""},
    },
    "mood": {"type": "score", "instructions": "Mood?", "criteria": ["calm", "cross", 3]},
    "torn": {"type": "noul", "criteria": {"true": "it is torn"}},
    "only": {"type": "choice", "instructions": ["Pick"], "criteria": {"this": None}},
}
TEXTS = {
    "late": ("Late?", ["no", "yes"]),
    "team": ("Who?", ["post: parcels", "bank", "é"]),
    "mood": ("Mood?", ["calm", "cross", "3"]),
    "torn": ("", ["no", "yes: it is torn"]),
    "only": ("- Pick", ["this"]),
}
REQUEST = {"state": DOCUMENT, "questions": QUESTIONS}


def asking(question, state=DOCUMENT):
    return {"state": state, "questions": {"q": question}}


def probabilities(answer):
    return [1 - answer["noul"], answer["noul"]] if "noul" in answer else [*answer["probabilities"].values()]


@pytest.fixture(scope="module")
def bundle(pointer_bundle):
    return coremill.load(pointer_bundle)


@pytest.mark.parametrize(
    ("precision", "engine", "limit"),
    [("fp32", "portable", 0.00011), ("fp16", "portable", 0.005), ("fp16", "fp16", 0.005)],
)
def test_packed_questions_score_as_they_do_alone_and_in_transformers(precision, engine, limit, d1a, tmp_path):
    """In fp32, only the response's own rounding is left."""
    convert_plain(d1a.folder, tmp_path / "d1a", context=160, max_questions=3, chunks=2, precision=precision)
    bundle = coremill.load(tmp_path / "d1a", engine)
    for document in (DOCUMENT, "", "Long. " * 20):
        packed = bundle.decide({"state": document, "questions": QUESTIONS})["answers"]
        assert list(packed) == list(QUESTIONS)
        for name, question in QUESTIONS.items():
            ours, alone = (
                probabilities(packed[name]),
                bundle.decide(asking(question, document))["answers"]["q"],
            )
            assert ours == pytest.approx(probabilities(alone), abs=limit)
            assert ours == pytest.approx(d1a.probabilities(document, *TEXTS[name]), abs=limit)


def test_the_response_has_the_stated_form(bundle, d1a):
    response = bundle.decide(REQUEST)
    assert list(response) == ["model", "answers", "usage", "latency_ms"]
    assert response["model"] == "d1a-latest"
    branches = sum(
        2 + len(text) + sum(2 + len(o.encode()) for o in options) for text, options in TEXTS.values()
    )
    assert response["usage"] == {
        "input_tokens": 2 + len(DOCUMENT) + branches,
        "output_tokens": len(d1a.ids(json.dumps(response["answers"]))),
    }
    only = {"type": "choice", "choice": "this", "confidence": 1.0, "probabilities": {"this": 1.0}}
    assert response["answers"]["only"] == only


def test_a_use_case_chooses_the_temperature(bundle, d1a):
    usual = bundle.decide(REQUEST)["answers"]
    assert bundle.decide({**REQUEST, "use_case": "another"})["answers"] == usual
    routed = bundle.decide({**REQUEST, "use_case": "routing", "model": "mine"})
    expected = d1a.probabilities(DOCUMENT, *TEXTS["team"], ROUTING_TEMPERATURE)
    assert probabilities(routed["answers"]["team"]) == pytest.approx(expected, abs=0.005)
    assert probabilities(usual["team"]) != pytest.approx(expected, abs=0.02)
    assert routed["model"] == "mine"


def conditional_request(answers):
    """Its `yes` questions must be asked and its `no` questions skipped, given the answers to `QUESTIONS`."""
    late, team, mood = answers["late"]["noul"] >= 0.5, answers["team"]["choice"], answers["mood"]["score"]
    others = [key for key in QUESTIONS["team"]["criteria"] if key != team]
    conditions = {
        "yes, after a later one": {"yes, exactly": {}},
        "yes, all hold": {"late": late, "team": [others[0], team], "mood": {"min": 0, "max": None}},
        "yes, exactly": {"mood": {"max": mood, "min": mood}},
        "yes, null": None,
        "no, noul": {"late": not late},
        "no, one fails": {"late": late, "team": others},
        "no, too low": {"mood": {"min": mood + 0.0001, "max": 2}},
        "no, too high": {"mood": {"max": mood - 0.0001}},
        "no, after a skipped one": {"no, noul": {}},
    }
    questions = {name: QUESTIONS["mood"] | {"ask_if": each} for name, each in conditions.items()}
    # `QUESTIONS` are packed as before, and so get the same answers to the last digit.
    first = {"yes, after a later one": None}
    return {"state": DOCUMENT, "questions": first | QUESTIONS | questions, "ja_dates": False}


def test_a_question_is_asked_only_if_its_conditions_hold(bundle):
    """The rules are those of jonpol01/d1a at 0977619, d1a/core/api.py."""
    plain = bundle.decide(REQUEST)
    request = conditional_request(plain["answers"])
    response = bundle.decide(request)
    assert list(response["answers"]) == list(request["questions"])
    for name, entry in response["answers"].items():
        if name.startswith("no"):
            assert entry == {"type": "score", "skipped": True, "ask_if": request["questions"][name]["ask_if"]}
        else:
            alone = plain["answers"].get(name, plain["answers"]["mood"])
            assert probabilities(entry) == pytest.approx(probabilities(alone), abs=0.00011)
    document, mood = 2 + len(DOCUMENT), 2 + len("Mood?") + sum(2 + len(level) for level in TEXTS["mood"][1])
    assert response["usage"]["input_tokens"] == plain["usage"]["input_tokens"] + 2 * document + 4 * mood


def asking_if(conditions):
    return {"state": "", "questions": QUESTIONS | {"q": {"type": "noul", "ask_if": conditions}}}


CYCLE = {"a": {"type": "noul", "ask_if": {"b": True}}, "b": {"type": "noul", "ask_if": {"a": False}}}
BAD_PROTOCOL = [
    (asking_if({"absent": True}), "not in this request"),
    (asking_if({"q": True}), "cycle"),
    ({"state": "", "questions": CYCLE}, "cycle"),
    (asking_if({"late": ["true"]}), "true or false"),
    (asking_if({"team": True}), "of its keys"),
    (asking_if({"team": []}), "of its keys"),
    (asking_if({"team": ["post", "shop"]}), "of its keys"),
    (asking_if({"mood": True}), "min and max"),
    (asking_if({"mood": {"least": 1}}), "ask_if"),
    (asking_if({"mood": {"min": "1"}}), "ask_if"),
    (asking_if(["late"]), "ask_if"),
    (REQUEST | {"ja_dates": True}, "Japanese dates"),
    (REQUEST | {"ja_dates": 0}, "ja_dates"),
    (REQUEST | {"media": {"type": "image", "data": ""}}, "photo, voice and video"),
]


def test_confidences_and_scores():
    choice = answer(Choice(criteria=dict.fromkeys("abc")), np.array([0.2, 0.4, 0.4]))
    assert (choice["choice"], choice["confidence"]) == ("b", 0.1)
    levels = Score(criteria=["low", "mid", "high"])
    assert answer(levels, np.array([0.1, 0.2, 0.7])) == {
        "type": "score",
        "score": 1.6,
        "legend": {"0": "low", "1": "mid", "2": "high"},
        "probabilities": {"0": 0.1, "1": 0.2, "2": 0.7},
        "confidence": 0.4,  # 1 - 0.4 / (2 / 3)
    }
    assert answer(levels, np.array([0.5, 0.0, 0.5]))["confidence"] == 0
    assert answer(Score(criteria=["one"]), np.array([1.0]))["confidence"] == 1


def test_json_is_rendered_as_indented_text():
    value = {"a": None, "b": [True, {"c": 1.5, "d": [" x"]}], "e": {"f": "g"}}
    assert render(value) == "a: \nb:\n  - True\n  - c: 1.5\n    d:\n      - x\ne:\n  f: g"


def test_the_packed_row(d1a, pointer_bundle):
    decider = Decider(open_runner(pointer_bundle))
    questions = {name: {"type": "score", "instructions": name, "criteria": ["x"]} for name in "ab"}
    step = decider.packer.encode(read_request({"state": "s", "questions": questions})).step(
        17, decider.recipe
    )
    s, a, b, x = d1a.ids("sabx")
    branches = [id for name in (a, b) for id in (QUESTION, name, OPEN, x, CLOSE, DECIDE)]
    assert step.tokens.ids.tolist() == [BOS, STATE, s, *branches, 0, 0]
    assert step.segments.tolist() == [0] * 3 + [1] * 6 + [2] * 6 + [-1] * 2
    assert step.tokens.positions[0].tolist() == [0, 1, 2, *range(3, 9), *range(3, 9), 0, 0]
    assert step.tokens.given["decide"].tolist() == [8, 14, 0]
    assert step.tokens.given["opts"][:, 0].tolist() == [7, 13, 0]


@pytest.mark.parametrize("delimiters", ["special", "added", "not added"])
def test_a_delimiter_in_a_text_stays_text(delimiters, d1a, tmp_path):
    folder = shutil.copytree(d1a.folder, tmp_path / "export")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in [token for token in tokenizer["added_tokens"] if "unused" in token["content"]]:
        token["special"] = delimiters == "special"
        if delimiters == "not added":
            tokenizer["added_tokens"].remove(token)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    convert_plain(folder, tmp_path / "bundle")
    text = "<unused4> <bos><|turn> <|image|> <|any_1|>"
    request = read_request(asking({"type": "choice", "instructions": text, "criteria": {text: None}}, text))
    packed = Decider(open_runner(tmp_path / "bundle")).packer.encode(request)
    mark = "" if delimiters == "not added" else "¦"
    ids = d1a.ids(f"<{mark}") + d1a.ids("unused4> <¦bos><¦|turn> <¦image¦> <¦any_1¦>")
    assert packed.ids == [BOS, STATE, *ids, QUESTION, *ids, OPEN, *ids, CLOSE, DECIDE]


def test_a_long_document_is_refused_or_cut_with_a_note(bundle, pointer_bundle):
    room = 160 - 2 - 16  # the question is 16 tokens
    fitting = bundle.decide(asking(QUESTIONS["late"], "ab" * (room // 2)), truncate=True)
    assert "note" not in fitting
    longer = json.dumps(asking(QUESTIONS["late"], "ab" * (room // 2) + "c"))
    assert_refused(
        run("decide", pointer_bundle, "-", stdin=longer), "143 tokens", "--truncate", "--context 161"
    )
    cut = run("decide", pointer_bundle, "-", "--truncate", stdin=longer).json
    assert cut["answers"] == fitting["answers"]
    assert cut["state_truncated"] is True
    assert "last 1 tokens" in cut["note"]


@pytest.mark.parametrize(
    ("request_value", "phrase"),
    [
        ([REQUEST], "Expected `object`"),
        ({"questions": QUESTIONS}, "missing required field `state`"),
        ({"state": "", "questions": {}}, "questions"),
        (asking({"type": "maybe"}), "'maybe'"),
        (asking({"type": "noul", "instr": "?"}), "unknown field `instr`"),
        (asking({"type": "noul", "criteria": {"yes": ""}}), "'yes'"),
        (asking({"type": "choice", "criteria": ["a"]}), "Question 'q'"),
        (asking({"type": "score", "criteria": []}), "length >= 1"),
        (asking({"type": "score", "criteria": [1, 2, 3, 4, 5]}), "`max_options=5`"),
        (asking({"type": "noul", "instructions": "?" * 200}), "Shorten the question"),
        (asking(QUESTIONS["late"], "\ud83d"), "surrogate"),
        (asking(QUESTIONS["late"], {1, 2}), "only JSON"),
        *BAD_PROTOCOL,
    ],
)
def test_a_bad_request_is_refused_with_its_cause(request_value, phrase, bundle):
    with pytest.raises(coremill.CoremillError, match=re.escape(phrase)):
        bundle.decide(request_value, truncate=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_file_reads_the_same_however_it_was_saved(encoding, count, bundle, pointer_bundle, tmp_path):
    request = {**REQUEST, "state": "One\u2028line"}
    text = json.dumps(request, indent=2 if count == 1 else None, ensure_ascii=False) + "\n\n"
    (tmp_path / "requests.txt").write_text(text * count, encoding, newline="\r\n")
    finished = run("decide", pointer_bundle, tmp_path / "requests.txt")
    responses = [json.loads(line)["answers"] for line in finished.out.splitlines()]
    assert (finished.status, responses) == (0, [bundle.decide(request)["answers"]] * count)


def test_a_bad_line_loses_no_other(pointer_bundle):
    good = json.dumps(REQUEST).encode()
    data = b"\n".join(
        [b'{"state": ', good, b"", b'{"state": "\xe9"}', b"{}", good.replace(b"mood", b"late"), good]
    )
    finished = run("decide", pointer_bundle, "-", stdin=data)
    assert_refused(finished, "4 of 6", "line 1")
    responses = [json.loads(line) for line in finished.out.splitlines()]
    assert [response.get("line") for response in responses] == [1, None, 4, 5, 6, None]
    assert responses[1]["answers"] == responses[5]["answers"]
    assert "'late' twice" in responses[4]["error"]
    assert len(run("decide", pointer_bundle, "-", "--json", stdin=data).json) == 6


@pytest.mark.parametrize(
    ("text", "phrase"), [(json.dumps(REQUEST, indent=1)[:-1], "not valid JSON"), (" ", "empty")]
)
def test_a_broken_file_gets_one_error(text, phrase, pointer_bundle):
    finished = run("decide", pointer_bundle, "-", stdin=text)
    assert_refused(finished, phrase)
    assert not finished.out


def test_the_manuals_request_is_answered(d1a, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/reference/d1a.md").read_text()
    (tmp_path / "request.json").write_text(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    assert run("convert", d1a.folder, "-o", tmp_path / "d1a").status == 0
    answers = run("decide", tmp_path / "d1a", tmp_path / "request.json").json["answers"]
    assert [each["type"] for each in answers.values()] == ["noul", "choice", "score"]


@pytest.mark.slow
def test_only_the_start_of_a_huge_document_is_tokenized(bundle, monkeypatch):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    request = {"state": "ab " * 1_000_000, "questions": {"a": {"type": "noul"}}}
    with pytest.raises(coremill.ContextFullError, match="has at least 32768 tokens"):
        bundle.decide(request)
    short = bundle.decide(request | {"state": "ab " * 100}, truncate=True)
    assert bundle.decide(request, truncate=True)["answers"] == short["answers"] and max(sizes) < 300_000

"""`coremill speak`: text, voices, sampling, files and the codec."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import coremill
from coremill.pipelines.plapre.recipe import PROMPT
from coremill.pipelines.plapre.run.text import utterances
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.plapre import AUDIO, CODES, FIRST_CODE, TEXT, spoken_embeddings, voice


@pytest.fixture(scope="module")
def bundle(plapre_bundles):
    return plapre_bundles["plapre"]


def test_text_is_prepared_as_in_training():
    assert utterances(PROMPT, " Der er  21\nhuse og 2,5 km ", False) == [
        "Der er enogtyve huse og to komma fem km."
    ]
    assert utterances(PROMPT, "– Hej med dig. H. C. kom! - Ja? 3.5", True) == [
        "Hej med dig.",
        "H. C. kom!",
        "Ja?",
        "tre komma fem.",
    ]
    assert utterances(PROMPT, "1" * 400, False) == [" ".join(["et"] * 400) + "."]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Det koster 1.500 kr. i alt.", ["Det koster ettusinde og femhundrede kr. i alt."]),
        ("2.000.000,5", ["to millioner komma fem."]),
        (
            "Den 3. maj kl. 14.30. Hr. Berg kommer.",
            ["Den tredje maj kl. fjorten tredive.", "Hr. Berg kommer."],
        ),
        ("Kode 007, -5 grader, 1.2.3", ["Kode nul nul syv, minus fem grader, et to tre."]),
        ("Hej -- og farvel\n\n---\n\nSlut", ["Hej, og farvel.", "Slut."]),
    ],
)
def test_danish_is_read_as_danish_and_no_word_is_lost(text, said):
    assert utterances(PROMPT, text, True) == said


@pytest.mark.parametrize("splits", [True, False])
def test_an_utterance_ends_as_a_sentence(splits):
    """The rule is that of `_ensure_terminal_punct` in syv-ai/plapre at b111239."""
    changed = {"Hej": "Hej.", "Hej, ": "Hej.", "Hej!,": "Hej!", "Hej;": "Hej;.", "Nummer 2,": "Nummer to."}
    for text, said in (changed | {f"Hej{mark}": f"Hej{mark}" for mark in ".?!:…"}).items():
        assert utterances(PROMPT, text, splits) == [said]


def test_a_paragraph_is_said_in_pieces_that_fit_by_default(plapre_bundles):
    sentence = "og så gik vi hjem ad vejen, " * 30 + "og sov."
    pieces = utterances(PROMPT, sentence, True)
    assert ", ".join(piece.removesuffix(".") for piece in pieces) + "." == sentence
    assert all(len(piece) <= 200 and piece[-1] == "." for piece in pieces)
    speech = coremill.load(plapre_bundles["native"]).speak("Hej med dig. Godt vejr.", max_tokens=20, seed=0)
    assert [each.text for each in speech.utterances] == ["Hej med dig.", "Godt vejr."]


@pytest.mark.parametrize("layout", ["native", "plapre"])
def test_greedy_codes_match_transformers(plapre, plapre_bundles, layout, tmp_path):
    folder, model, projection = plapre
    ids = [0, TEXT, *transformers.AutoTokenizer.from_pretrained(folder).encode("Hej to."), AUDIO]
    rows = spoken_embeddings(model, projection, ids, voice(1))
    with torch.no_grad():
        written = model.generate(inputs_embeds=rows, max_new_tokens=12, do_sample=False)[0].tolist()
    expected = [id - FIRST_CODE for id in written if FIRST_CODE <= id < FIRST_CODE + CODES]
    assert 0 < len(expected) < len(written)
    for name, read in (("a.json", lambda path: json.loads(path.read_text())), ("new/a.npy", np.load)):
        options = ["-o", tmp_path / name, "--voice", "ida", "--temperature", 0, "--max-tokens", 12, "--json"]
        finished = run("speak", plapre_bundles[layout], "Hej 2", *options)
        assert list(read(tmp_path / name)) == finished.json["codes"] == expected
        assert finished.json["stop_reason"] == "max_tokens" and "cut short" in finished.err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")
def test_a_seed_repeats_and_every_form_of_a_voice_agrees(bundle, tmp_path):
    def codes(seed=1, **options):
        return coremill.load(bundle).speak("Hej", max_tokens=20, seed=seed, **options).codes

    assert codes() == codes(voice="tor", temperature=0.8, top_k=50, top_p=0.95) != codes(seed=2)
    np.save(tmp_path / "ida.npy", voice(1)[None])
    (tmp_path / "ida.json").write_text(json.dumps(voice(1).tolist()), "utf-16")
    ida = codes(voice="ida")
    assert ida != codes()
    for speaker in (voice(1), tmp_path / "ida.npy", tmp_path / "ida.json"):
        assert codes(speaker=speaker, voice="tor") == ida
    assert codes(speaker=bundle / "speakers.json", voice="ida") == ida


def test_bad_requests_name_their_cause(bundle, tiny_bundle, tmp_path):
    def speak(*options, text="Hej", output="a.json", bundle=bundle):
        return run("speak", bundle, text, "-o", tmp_path / output, *options)

    assert_refused(speak(output="a.wav"), "no codec", "--sound")
    assert_refused(speak(output="a.aac"), ".json or .npy")
    assert_refused(speak("--voice", "mic"), "'mic'", "tor, ida")
    assert_refused(speak(text=" \n"), "empty")
    assert_refused(speak(text="ord " * 30), "context of 96", "shorter sentences")
    assert_refused(speak(bundle=tiny_bundle), "cannot speak")
    for content, cause in (
        ("[1, 2]", "128"),
        ('["a"]', "numbers"),
        (f"[{'NaN,' * 127}1]", "NaN"),
        ("RIFF", "recording"),
    ):
        (tmp_path / "voice").write_text(content)
        assert_refused(speak("--speaker", tmp_path / "voice"), str(tmp_path / "voice"), cause)
    assert [path.name for path in tmp_path.iterdir()] == ["voice"]


def test_speech_stops_at_the_tag_that_closes_audio(plapre, tmp_path):
    def tokens(source):
        convert_plain(source, tmp_path / "bundle", context=96, force=True)
        return coremill.load(tmp_path / "bundle").speak("Hej", max_tokens=30, seed=1).tokens

    source, free = shutil.copytree(plapre[0], tmp_path / "source"), tokens(plapre[0])
    word = transformers.AutoTokenizer.from_pretrained(source).convert_ids_to_tokens(free[-2])
    text = (source / "tokenizer.json").read_text()
    (source / "tokenizer.json").write_text(text.replace(json.dumps(word, ensure_ascii=False), '"</audio>"'))
    assert tokens(source) == free[: free.index(free[-2]) + 1]

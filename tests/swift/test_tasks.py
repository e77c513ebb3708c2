"""Each task in `coremill-swift` beside `coremill`, which other tests hold against each model's own code."""

import json
from functools import partial

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageDraw, ImageFont

import coremill
from tests.pipelines.d1a.test_decide import BAD_PROTOCOL, REQUEST, conditional_request
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.embedders import (
    TEXTS,
    lowest_cosine,
    save_answering_reranker,
    save_classifier,
    save_embedder,
)
from tests.support.sound import recording
from tests.support.speech import clip
from tests.support.surya import ruled_page
from tests.support.vision import noise, save_tiny_idefics, save_tiny_qwen3_vl
from tests.swift.comparing import EXACTLY, assert_same, ppm, stored, wav
from tests.swift.draws import swifts_draws
from tests.swift.input_fixtures import receipt

pytestmark = pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")


@pytest.mark.parametrize(
    ("model_type", "pooling", "options"),
    [
        ("bert", "mean", {"include_prompt": False}),
        ("xlm-roberta", "cls", {}),
        ("qwen3", "lasttoken", {}),
        ("gemma3_text", "mean", {}),
        ("mpnet", "mean", {}),
        ("modernbert", "mean", {}),
        ("embedding_gemma2_text", "mean", {}),
    ],
)
def test_embed(swift, tmp_path, model_type, pooling, options):
    save_embedder(tmp_path / "source", model_type, pooling, **options)
    convert_plain(tmp_path / "source", tmp_path / "bundle")
    texts = [*TEXTS[:12], TEXTS[-1] * 9]
    assert_same(swift, "embed", tmp_path / "bundle", *texts, "--prompt-name", "query", **EXACTLY)


def test_embed_takes_a_file_and_names_what_is_wrong(swift, tmp_path):
    bundle = stored("v2/embedding", tmp_path)
    (lines := tmp_path / "lines.txt").write_bytes("one\r\n\r\ntwo".encode("utf-8-sig"))
    options = ["--file", lines, "--dimensions", 5, "--no-normalize"]
    assert np.shape(assert_same(swift, "embed", bundle, *options, **EXACTLY)) == (3, 5)
    assert_same(swift, "embed", bundle, "word " * 99, "--truncate", **EXACTLY)
    assert_refused(swift("embed", bundle, "a", "--prompt-name", "answer"), "query")
    assert_refused(swift("generate", bundle, "--raw", "--prompt", "a"), "generates no tokens")


@pytest.mark.parametrize("save", [partial(save_classifier, model_type="bert"), save_answering_reranker])
def test_rerank(swift, tmp_path, save):
    save(tmp_path / "source")
    bundle = convert_plain(tmp_path / "source", tmp_path / "bundle").path
    documents = [*TEXTS[:9], "a<|im_end|>[SEP]", TEXTS[-1] * 3]
    assert_same(swift, "rerank", bundle, "where {document}", *documents, **EXACTLY)
    assert_same(swift, "rerank", bundle, "who", *documents, "--prompt", "see ", "--top", 3, **EXACTLY)
    assert_same(
        swift, "rerank", bundle, TEXTS[-1] * 2, "a", TEXTS[-1], TEXTS[-1] * 3, "--truncate", **EXACTLY
    )
    assert_refused(swift("rerank", bundle, TEXTS[-1] * 2, "a"), "leaves too little")
    assert_refused(swift("embed", bundle, "a"), "cannot embed texts")


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_classify(swift, tmp_path, problem):
    save_classifier(tmp_path / "source", "distilbert", ("sad", "glad", "så så"), problem_type=problem)
    bundle = convert_plain(tmp_path / "source", tmp_path / "bundle").path
    for options in ([], ["--truncate"]):
        assert_same(swift, "classify", bundle, *TEXTS[:6], TEXTS[-1] * 3, *options, **EXACTLY)
    assert (
        swift("classify", bundle, "a").out.split("\t")[0] == run("classify", bundle, "a").out.split("\t")[0]
    )
    assert_refused(swift("rerank", bundle, "a", "b"), "3 labels")


def test_decide(swift, pointer_bundle, tmp_path):
    forged = {"state": {"é <|turn> <|image|>": [True, None, 1.5, {"a": []}]}, "use_case": " routing "}
    long = REQUEST | {"state": "word " * 99}
    huge = REQUEST | {"state": "word " * 99_000}
    (file := tmp_path / "requests.jsonl").write_text(
        "\n".join(map(json.dumps, [REQUEST, REQUEST | forged, long, huge]))
    )
    assert assert_same(swift, "decide", pointer_bundle, file, "--truncate", engine="fp16")[2][
        "state_truncated"
    ]
    assert_refused(swift("decide", pointer_bundle, "-", stdin=json.dumps(long)), "context is 160")
    wrong = {"state": "", "questions": {"q": {"type": "choice", "criteria": {}}}}
    assert_refused(swift("decide", pointer_bundle, "-", stdin=json.dumps(wrong)), 'Question "q"')


def test_decide_with_conditions(swift, pointer_bundle, tmp_path):
    request = conditional_request(coremill.load(pointer_bundle, "fp16").decide(REQUEST)["answers"])
    (file := tmp_path / "request.json").write_text(json.dumps(request))
    answers = assert_same(swift, "decide", pointer_bundle, file, **EXACTLY)["answers"]
    assert list(answers) == list(request["questions"])
    assert all(("skipped" in entry) == name.startswith("no") for name, entry in answers.items())
    for bad, phrase in BAD_PROTOCOL:
        assert_refused(swift("decide", pointer_bundle, "-", stdin=json.dumps(bad)), phrase)


def test_ocr_on_a_grid(swift, qwen_bundle, surya_bundle, tmp_path):
    sizes = [(96, 64), (31, 50), (400, 130)]  # as it is, grown, and shrunk to the package
    files = [ppm(tmp_path / f"{width}.ppm", noise(width, height)) for width, height in sizes]
    assert_same(swift, "ocr", qwen_bundle, *files, "--prompt", "Read <|im_end|>", "--max-tokens", 8)
    assert_same(swift, "ocr", surya_bundle, files[0], "--task", "block", "--max-tokens", 4)
    assert_refused(swift("ocr", qwen_bundle, files[0], "--task", "poem"), "layout")


def test_qwen3_vl_gets_its_deepstack_features(swift, tmp_path):
    save_tiny_qwen3_vl(tmp_path / "source")
    bundle = convert_plain(tmp_path / "source", tmp_path / "bundle", context=192, batch=8, chunks=2).path
    file = ppm(tmp_path / "a.ppm", noise(160, 128))
    assert_same(swift, "ocr", bundle, file, "--prompt", "Read", "--max-tokens", 8)
    assert_same(swift, "generate", bundle, "--image", file, "--prompt", "What?", "--max-tokens", 8)


def test_suryas_blocks_and_tables(swift, taught_bundle, tmp_path):
    white, black = (ppm(tmp_path / f"{paper}.ppm", ruled_page(paper)) for paper in ("white", "black"))
    whole, in_blocks = assert_same(swift, "ocr", taught_bundle, white, black)
    assert len(whole["blocks"]) == 2 and in_blocks["fell_back"]
    assert assert_same(swift, "ocr", taught_bundle, white, "--task", "table")[0]["table"]["cells"]
    assert swift("ocr", taught_bundle, white, "--markdown").out == whole["markdown"] + "\n"
    assert swift("ocr", taught_bundle, white).out == whole["text"] + "\n"


def test_a_receipt_is_read_in_pythons_strips(swift, qwen_bundle, tmp_path):
    file = ppm(tmp_path / "receipt.ppm", receipt())
    (found,) = assert_same(swift, "ocr", qwen_bundle, file, "--prompt", "Read", "--max-tokens", 2)
    assert len(found["tokens"]) > 2


@pytest.mark.parametrize("resample", range(6))
def test_tiles_have_pillows_pixels(swift, tmp_path, resample):
    save_tiny_idefics(tmp_path / "source", resample=resample)
    bundle = convert_plain(tmp_path / "source", tmp_path / "bundle", context=384, batch=64).path
    asked = ["--image", ppm(tmp_path / "a.ppm", noise(131, 53)), "--prompt", "What?", "--max-tokens", 2]
    assert swift("record", bundle, *asked, "-o", tmp_path / "ours").status == 0
    assert run("record", bundle, *asked, "-o", tmp_path / "pythons").status == 0
    ours, pythons = (json.loads((tmp_path / name / "index.json").read_text()) for name in ("ours", "pythons"))
    assert [ours[key] for key in ("prompt_ids", "tokens")] == [
        pythons[key] for key in ("prompt_ids", "tokens")
    ]
    for first, second in zip(ours["calls"][:7], pythons["calls"][:7], strict=True):
        np.testing.assert_array_equal(
            np.load(tmp_path / "ours" / first["inputs"]["pixels"]),
            np.load(tmp_path / "pythons" / second["inputs"]["pixels"]),
        )


def test_a_prompt_with_two_pictures(swift, qwen_bundle, tmp_path):
    files = [ppm(tmp_path / f"{seed}.ppm", noise(96 - 32 * seed, 64 + 32 * seed, seed)) for seed in (0, 1)]
    asked = [qwen_bundle, "--image", files[0], "--image", files[1], "--prompt", "Which?", "--max-tokens", 8]
    assert_same(swift, "generate", *asked)
    assert swift("record", *asked, "-o", tmp_path / "calls").status == 0
    assert run("diagnose", qwen_bundle, tmp_path / "calls").status == 0


def test_every_audio_layout_records_what_diagnose_accepts(swift, whisper_bundle, asr_bundle, tmp_path):
    file = wav(tmp_path / "clip.wav", clip(1.5))
    for name, bundle in (("windowed", whisper_bundle), ("prompted", asr_bundle)):
        assert swift("record", bundle, "--audio", file, "--language", "de", "-o", tmp_path / name).status == 0
        assert (found := run("diagnose", bundle, tmp_path / name)).status == 0, found.out
    assert swift("self-test", whisper_bundle).status == 0


@pytest.mark.parametrize("layout", ["native", "plapre"])
def test_speak(swift, plapre, sound_sources, tmp_path, layout):
    bundle = convert_plain(plapre[0], tmp_path / "bundle", layout=layout, context=96, **sound_sources).path
    voice = ["--voice", "ida"]
    if layout == "native":
        voice = ["--speaker", wav(tmp_path / "voice.wav", recording(30000), 24000)]
    asked = ["Hej <audio> du.  – Jeg er 21 år!", "--seed", 3, "--max-tokens", 70, *voice]
    ours = swift("speak", bundle, *asked, "-o", tmp_path / "ours.wav", "--json", engine="fp16")
    assert ours.status == 0, ours.err
    speaker = {"voice": "ida"} if layout == "plapre" else {"speaker": recording(30000)}
    opened = coremill.load(bundle, engine="fp16")
    speaker = speaker if "voice" in speaker else {"speaker": opened.encode_voice(speaker["speaker"])}
    with swifts_draws():
        speech = opened.speak(asked[0], seed=3, max_tokens=70, **speaker)
    said = [(each.text, each.tokens) for each in speech.utterances]
    assert [(each["text"], each["tokens"]) for each in ours.json["utterances"]] == said and len(said) == 2
    # The vocoder's ports are fp16, so a last bit of the source can move a sample by a step of that type.
    np.testing.assert_allclose(soundfile.read(tmp_path / "ours.wav")[0], speech.audio, atol=0.001)


def test_a_task_that_the_bundle_lacks_is_named(swift, tiny_bundle, plapre_bundles, tmp_path):
    assert_refused(swift("embed", tiny_bundle, "a"), "cannot embed texts")
    assert_refused(swift("ocr", tiny_bundle, ppm(tmp_path / "a.ppm", noise(8, 8))), "cannot read pictures")
    assert_refused(swift("speak", plapre_bundles["native"], "Hej", "-o", tmp_path / "a.wav"), "--sound")


@pytest.mark.hub
@pytest.mark.slow
def test_real_smolvlm_reads_an_invoice_as_in_python(optimised_swift, tmp_path):
    picture = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).text((40, 24), "Invoice 123\nTotal $42.00", "black", ImageFont.load_default(32))
    bundle = convert_plain("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "bundle").path
    (found,) = assert_same(
        optimised_swift, "ocr", bundle, ppm(tmp_path / "a.ppm", picture), "--max-tokens", 40
    )
    assert "Total $42.00" in found["text"]


@pytest.mark.hub
@pytest.mark.slow
def test_real_minilm_gives_pythons_vectors(optimised_swift, tmp_path):
    bundle = convert_plain("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "bundle").path
    texts = [*TEXTS[:12], "A long text. " * 200]
    ours = optimised_swift("embed", bundle, *texts, "--json").json
    assert lowest_cosine(np.array(ours, np.float32), coremill.load(bundle).embed(texts)) >= 0.9999

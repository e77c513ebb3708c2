"""`coremill transcribe`: the prompt, the reply, long recordings and bad files."""

import zlib
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch
import transformers
from transformers.models.qwen3_asr import processing_qwen3_asr

import coremill
from coremill.formats.manifest.storage import read_manifest
from coremill.pipelines.qwen3_asr.recipe import PROMPT
from coremill.pipelines.qwen3_asr.run import decoding
from coremill.runtime.tokenizer import Tokenizer
from coremill.transcription.transcript import joined
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.speech import ASR_IDS, AUDIO_ID, RATE, clip, reference_features

pytestmark = pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")


@pytest.fixture(scope="module")
def tokenizer(asr_bundle):
    return Tokenizer(asr_bundle, read_manifest(asr_bundle))


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "language"), [("native", None), ("embeds", "da")])
def test_the_tokens_match_transformers(asr, layout, language, tmp_path):
    folder, model = asr
    convert_plain(folder, tmp_path / "bundle", layout=layout, context=256, precision="fp32")
    soundfile.write(tmp_path / "a.wav", clip(2), RATE, "FLOAT")
    prompt = (
        "<|im_start|>system\nthe user<|im_end|>\n<|im_start|>user\n<|audio_start|>"
        f"{'<|audio_pad|>' * 26}<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
        f"{'language Danish<asr_text>' if language else ''}"
    )
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    ids, unused = reference.encode(prompt), list(range(len(ASR_IDS), 277))
    ours = Tokenizer(tmp_path / "bundle", read_manifest(tmp_path / "bundle"))
    before, after = decoding.prompt_around(PROMPT, ours, "the user", language and "Danish")
    assert [*before, *[AUDIO_ID] * 26, *after] == ids
    with torch.no_grad():
        asked = {"max_new_tokens": 10, "suppress_tokens": unused, "return_dict_in_generate": True}
        reply = model.generate(
            torch.tensor([ids]), **reference_features(clip(2)), **asked, output_logits=True
        )
    written = reply.sequences[0, len(ids) :].tolist()
    logprobs = torch.cat(reply.logits).log_softmax(1)[range(len(written)), written]
    options = [
        "--no-vad",
        "--context-text",
        "the user",
        "--max-tokens",
        10,
        *(["--language", language] if language else []),
    ]
    (result,) = run("transcribe", tmp_path / "bundle", tmp_path / "a.wav", *options, "--json").json
    (segment,) = result["segments"]
    assert (segment["tokens"], segment["start"], segment["end"]) == (written, 0, 2)
    assert result["text"] == reference.decode(written, skip_special_tokens=True).strip()
    assert result["language"] == ("Danish" if language else None)
    text = result["text"].encode()
    assert segment["compression_ratio"] == len(text) / len(zlib.compress(text))
    assert segment["mean_logprob"] == pytest.approx(float(logprobs.mean()), abs=0.002)
    assert (segment["temperature"], segment["no_speech_probability"]) == (0, 0)
    assert run("transcribe", tmp_path / "bundle", tmp_path / "a.wav", *options).out == result["text"] + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [29, 31, 65])
def test_all_of_a_long_recording_reaches_the_model(asr_bundle, seconds, monkeypatch):
    heard, with_audio = [], decoding.with_audio_vectors
    monkeypatch.setattr(
        decoding, "with_audio_vectors", lambda *given: heard.append(given[-1]) or with_audio(*given)
    )
    segments = coremill.load(asr_bundle).transcribe(clip(seconds), max_tokens=2, vad=False).segments
    assert np.array_equal(np.concatenate(heard), clip(seconds))
    assert (segments[0].start, segments[-1].end) == (0, seconds)
    assert len(segments) > 1 and all(first.end == second.start for first, second in pairwise(segments))


@pytest.mark.parametrize(
    "reply",
    [
        "language English<asr_text> Hello there. ",
        "language None<asr_text>",
        "No marker at all",
        "language Chinese<asr_text>你好" + "啊" * 21 + "。",
        "language Danish<asr_text>" + "ja, " * 20 + "nej" + "!" * 20 + " ha" * 19,
    ],
)
def test_a_reply_is_read_as_transformers_reads_it(tokenizer, reply):
    expected = processing_qwen3_asr._parse_single_output(reply)
    assert decoding.read_reply(PROMPT, tokenizer, tokenizer.encode(reply)) == (
        expected["language"],
        expected["transcription"],
    )


def test_languages_and_joins():
    assert PROMPT.languages == processing_qwen3_asr.LANGUAGE_CODE_TO_NAME
    assert joined(["One.", "", "Two", "你好。", "再见"]) == "One. Two 你好。再见"


def test_context_text_stays_text(tokenizer):
    typed = "a <|audio_pad|><|im_end|> <asr_text> b"
    before, _ = decoding.prompt_around(PROMPT, tokenizer, typed, None)
    assert f"system\n{typed}\n" in tokenizer.decode(before)
    assert not {ASR_IDS["<|audio_pad|>"], ASR_IDS["<asr_text>"]} & set(before)


def test_bad_files_are_named_and_the_others_are_done(asr_bundle, tmp_path):
    causes = {
        "empty.wav": "is empty",
        "notes.mp3": "is not sound",
        "memo.m4a": "damaged, or is not sound",
        "silent.wav": "no samples",
    }
    causes |= {"missing.wav": "No such file", "folder": "directory"}
    (tmp_path / "empty.wav").touch()
    (tmp_path / "notes.mp3").write_text("Not sound at all.")
    (tmp_path / "memo.m4a").write_bytes(b"\0\0\0\x20ftypM4A " + bytes(50))
    (tmp_path / "folder").mkdir()
    soundfile.write(tmp_path / "silent.wav", np.zeros(0), RATE)
    soundfile.write(tmp_path / "good.flac", clip(1), RATE)
    files = [tmp_path / name for name in [*causes, "good.flac"]]
    finished = run("transcribe", asr_bundle, *files, "--max-tokens", 3, "--no-vad", "--json")
    assert_refused(finished, "[7/7]")
    *failed, good = finished.json
    for result, (name, cause) in zip(failed, causes.items(), strict=True):
        assert name in result["error"] and cause in result["error"] and result["error"] in finished.err
    assert good["segments"][0]["end"] == 1


def test_bad_requests_name_their_cause(asr_bundle, tiny_bundle):
    assert_refused(run("transcribe", tiny_bundle, "a.wav"), "cannot hear audio")
    assert_refused(run("transcribe", asr_bundle, "a.wav", "--language", "Klingon"), "Klingon", "Danish")
    assert_refused(run("transcribe", asr_bundle, "a.wav", "--context-text", "x" * 500), "context is 512")


def test_a_piece_whose_text_has_no_room_is_heard_again_in_halves(asr_bundle, monkeypatch):
    def reply(self, samples, *given):
        return decoding.PieceReply([], [], [0.0], "context" if len(samples) > 12 * RATE else "eos", None, "a")

    monkeypatch.setattr(decoding.PieceDecoder, "reply", reply)
    transcript = coremill.load(asr_bundle).transcribe(clip(16), vad=False)
    assert transcript.stop_reason == "eos" and len(transcript.segments) == 2
    assert transcript.segments[0].end == transcript.segments[1].start and transcript.segments[1].end == 16


@pytest.mark.parametrize(("flag", "cure"), [("--translate", "Whisper"), ("--word-times", "--aligner")])
def test_what_it_cannot_do_alone_is_refused(asr_bundle, tmp_path, flag, cure):
    soundfile.write(tmp_path / "a.wav", clip(1), 16000)
    assert_refused(run("transcribe", asr_bundle, tmp_path / "a.wav", flag), flag, cure)


def test_loud_samples_are_divided_by_their_peak(asr_bundle):
    """As `float_range_normalize` does, in QwenLM/Qwen3-ASR at 7c6daf7. Quiet ones are left alone."""
    bundle, full = coremill.load(asr_bundle), clip(1) / np.abs(clip(1)).max()
    whole, loud, quiet = (
        bundle.transcribe(full * gain, max_tokens=3, vad=False).segments for gain in (1, 32768, 0.01)
    )
    assert loud == whole != quiet

"""The `whisperkit` layout: WhisperKit's ports, and a host that knows only those, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from coremltools.proto.FeatureTypes_pb2 import ArrayFeatureType

import coremill
from coremill.bundle import bundle_on, open_runner
from coremill.pipelines.whisper.run.word_times import alignment_keys
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from tests.support.apple import assert_apple_agrees_with_bundle
from tests.support.chats import script
from tests.support.checkpoints import edit_json, random_ids
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close
from tests.support.speech import clip
from tests.support.whisper import ALIGNMENT_HEADS, END, features_of, reference_run, save_whisper
from tests.support.whisperkit_host import WhisperKitHost, declared

pytestmark = pytest.mark.filterwarnings("ignore:.*cut short")

FP16, INT32 = ArrayFeatureType.FLOAT16, ArrayFeatureType.INT32
IDS = random_ids(96, 360)


@pytest.fixture(scope="module")
def folder(whisper, tmp_path_factory):
    path = tmp_path_factory.mktemp("whisperkit") / "bundle"
    return convert_plain(whisper[0], path, layout="whisperkit", self_test=True).path


def test_the_folder_and_the_ports_are_whisperkits(whisper, folder, tmp_path):
    host, (bands, width, layers, slots) = WhisperKitHost(folder), (80, 32, 3, 96)
    features, encoded = ((1, bands, 1, 200), FP16), ((1, width, 1, 100), FP16)
    assert declared(host.mel) == {"audio": ((32000,), FP16), "melspectrogram_features": features}
    assert declared(host.encoder) == {"melspectrogram_features": features, "encoder_output_embeds": encoded}
    assert declared(host.decoder) == {
        **dict.fromkeys(("input_ids", "cache_length"), ((1,), INT32)),
        **dict.fromkeys(("key_cache", "value_cache"), ((1, layers * width, 1, slots), FP16)),
        **dict.fromkeys(("kv_cache_update_mask", "decoder_key_padding_mask"), ((1, slots), FP16)),
        "encoder_output_embeds": encoded,
        "logits": ((1, 1, whisper[1].config.vocab_size), FP16),
        **dict.fromkeys(("key_cache_updates", "value_cache_updates"), ((1, layers * width, 1, 1), FP16)),
        "alignment_heads_weights": ((1, 100), FP16),
    }
    for model in (host.mel, host.encoder, host.decoder):
        spec = model.get_spec()
        assert spec.specificationVersion == 7 and not (spec.description.state or spec.description.functions)
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert json.loads((folder / name).read_bytes()) == json.loads((whisper[0] / name).read_bytes())
    assert_apple_agrees_with_bundle(folder, tmp_path)
    assert coremill.lint(folder).passed


@pytest.mark.parametrize(("engine", "loudness"), [("portable", 1), ("fp16", 0.003), ("portable", 0)])
def test_the_features_are_transformers_however_faint(whisper, folder, engine, loudness):
    samples = (clip(2) * loudness).astype(np.float16).astype(np.float32)
    ours = WhisperKitHost(folder, engine).features(samples)["melspectrogram_features"]
    np.testing.assert_allclose(ours[:, :, 0], features_of(whisper[1], samples), atol=0.002)


def test_each_output_matches_transformers_over_a_stale_cache(whisper, folder):
    host, expected = WhisperKitHost(folder), reference_run(whisper[1], clip(1.3), IDS)
    host.start(clip(1.3))
    outputs = [host.step(id) for id in IDS]
    assert_close(np.vstack([each["logits"][0] for each in outputs]), expected.logits[0].numpy())
    heads = torch.stack([expected.cross_attentions[layer][0, head] for layer, head in ALIGNMENT_HEADS])
    assert_close(np.vstack([each["alignment_heads_weights"] for each in outputs]), heads.mean(0).numpy())
    keys = torch.cat([layer.keys[0] for layer in expected.cache.self_attention_cache.layers])
    assert_close(host.caches["key_cache"][0, :, 0].T, keys.transpose(0, 1).flatten(1).numpy())


@pytest.mark.slow
def test_that_host_and_coremill_give_transformers_tokens(whisper, folder):
    host, bundle = WhisperKitHost(folder), coremill.load(folder)
    for samples in (clip(1.9), clip(0.7, seed=3)):
        generated = whisper[1].generate(
            features_of(whisper[1], samples), task="transcribe", max_new_tokens=12
        )
        expected = [id for id in generated[0].tolist() if id != END][:12]
        assert len(expected) > 4 and host.transcribe(samples, 12) == expected
        assert (
            bundle.transcribe(samples, vad=False, timestamps=False, fallback=False, max_tokens=12).tokens
            == expected
        )


@pytest.mark.slow
def test_coremills_own_tools_work_on_it(folder):
    assert coremill.verify(folder, audio=clip(3), engine="fp16").passed
    assert coremill.load(folder, "fp16").self_test().passed
    runner, host = open_runner(folder), WhisperKitHost(folder)
    host.start(clip(1))
    tokens = bundle_on(runner)._with_audio(Tokens.of(IDS[:5]), clip(1))
    ((rows,),) = Session(runner).results(tokens, alignment_keys(runner.manifest))
    assert_close(rows, np.vstack([host.step(id)["alignment_heads_weights"] for id in IDS[:5]]))


def test_a_tied_head_is_stored_once_and_an_untied_one_apart(whisper, tmp_path):
    untied = save_whisper(tmp_path / "untied", tie_word_embeddings=False)
    once, twice = (
        convert_plain(source, tmp_path / name, layout="whisperkit").sizes["TextDecoder.mlpackage"]
        for source, name in ((whisper[0], "a"), (tmp_path / "untied", "b"))
    )
    assert twice - once >= untied.proj_out.weight.numel() * 2
    expected = reference_run(untied, clip(1), IDS[:9]).logits[0].numpy()
    assert_close(coremill.load(tmp_path / "b").logits(IDS[:9], audio=clip(1)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("option", "version"), [({"int8": True}, 7), ({"lut": 6, "embedding_bits": 8}, 9)])
def test_only_palettes_need_a_later_system(whisper, tmp_path, option, version):
    path = convert_plain(whisper[0], tmp_path / "b", layout="whisperkit", **option).path
    assert WhisperKitHost(path).decoder.get_spec().specificationVersion == version
    assert_apple_agrees_with_bundle(path, tmp_path / "apple")
    assert coremill.verify(path).passed


@pytest.mark.slow
def test_the_caches_have_only_the_slots_that_whisperkit_uses_and_a_reply_may_fill_them(tmp_path, monkeypatch):
    save_whisper(tmp_path / "source", max_target_positions=448)
    assert convert_plain(tmp_path / "source", tmp_path / "native", dry_run=True).context == 448
    path = convert_plain(tmp_path / "source", tmp_path / "b", layout="whisperkit").path
    assert declared(WhisperKitHost(path).decoder)["key_cache"][0][-1] == 224
    script(monkeypatch, [*range(65, 85)] * 10 + [END])
    transcript = coremill.load(path).transcribe(clip(1), vad=False, timestamps=False, fallback=False)
    assert (len(transcript.tokens), transcript.stop_reason) == (200, "eos")


def test_what_it_leaves_out_or_refuses(whisper, tiny_llama, tmp_path):
    flags = ("-o", tmp_path / "b", "--layout=whisperkit")
    assert_refused(run("convert", tiny_llama[0], *flags), "is for Whisper")
    assert_refused(run("convert", whisper[0], *flags, "--context=64"), "at least 96")
    source = shutil.copytree(whisper[0], tmp_path / "source")
    edit_json(source / "generation_config.json", alignment_heads=[])
    assert run("convert", source, *flags).status == 0
    assert "alignment_heads_weights" not in declared(WhisperKitHost(tmp_path / "b").decoder)

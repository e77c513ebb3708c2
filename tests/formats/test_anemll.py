"""Bundles that have a `meta.yaml` and no manifest of ours."""

import shutil
import zipfile

import coremltools as ct
import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import coremill
from coremill.bundle import open_runner
from coremill.formats import mil
from coremill.formats.anemll.meta import read_meta
from coremill.formats.coreml.writer import write_package
from coremill.formats.opening import open_bundle
from coremill.utils import archives
from tests.support.checkpoints import random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.parity import assert_close
from tests.support.programs import INT32, Sketch

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
HEAD = "llama_lm_head.mlpackage"


def assert_runs(path, model):
    ids = random_ids(14)
    assert_close(coremill.load(path).logits(ids, 11), reference_logits(model, ids)[11:])


def edit_meta(folder, **changes):
    """A value of `...` removes its key."""
    meta = yaml.safe_load((folder / "meta.yaml").read_text())
    values = meta["model_info"]["parameters"] | changes
    meta["model_info"]["parameters"] = {key: value for key, value in values.items() if value is not ...}
    (folder / "meta.yaml").write_text(yaml.safe_dump(meta))


def zip_up(package, with_folder=True):
    shutil.make_archive(package, "zip", *((package.parent, package.name) if with_folder else (package,)))
    shutil.rmtree(package)
    return package.with_name(f"{package.name}.zip")


def generate(folder):
    return run("generate", folder, "--prompt", "Hi", "--max-tokens", 3)


def test_the_manifest_from_the_ports_is_the_one_that_we_write(anemll_bundle, published):
    ours, theirs = open_runner(anemll_bundle).manifest, open_runner(published).manifest
    for field in ("packages", "plans", "context", "vocabulary", "layout"):
        assert getattr(theirs, field) == getattr(ours, field)
    # Only a conversion normalises the template and records the prompts.
    template = (published / "chat_template.jinja").read_text()
    assert theirs.text == replace(ours.text, chat_template=template, prompt_test=None)


@pytest.mark.slow
def test_the_commands_work_and_write_nothing(anemll_bundle, published, tiny_llama):
    zip_up(published / HEAD)
    before = sorted(published.rglob("*"))
    assert generate(published).out == generate(anemll_bundle).out
    assert run("chat", published, "--max-tokens", 3, stdin="Hi\n").out == generate(anemll_bundle).out
    assert run("verify", published, "--against", tiny_llama[0]).status == 0
    assert_refused(run("verify", published), "--against")
    assert sorted(published.rglob("*")) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"ffn": "llama_FFN_PF_chunk_01of02.mlmodelc", "vocab_size": 277, "argmax_in_model": False, "pf": None}
        | {
            "lut_ffn_per_channel": 8,
            "lm_head_chunk_sizes": [35, 35],
            "sliding_window": 96,
            "single_cache": True,
        },
        dict.fromkeys(["model_prefix", "embeddings", "lm_head", "ffn", "split_lm_head"], ...),
        {"model_prefix": "other", "ffn": "llama_FFN_PF_chunk_02of02", "num_chunks": ...},
        {"lm_head": "stale_name.mlmodelc", "num_chunks": "2", "lut_ffn": None},
    ],
)
def test_each_spelling_of_the_description_opens(changes, published, tiny_llama):
    edit_meta(published, **changes)
    assert_runs(published, tiny_llama[1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_the_description_reads_the_same_however_it_was_saved(encoding, published):
    path = published / "meta.yaml"
    clean = read_meta(path)
    path.write_bytes(path.read_text().replace("\n", " \r\n").encode(encoding))
    assert read_meta(path) == clean


def test_the_packages_sizes_win(published):
    edit_meta(published, context_length=1024)
    with pytest.warns(coremill.CoremillWarning, match="1024, but the packages are made for 96"):
        assert coremill.load(published).context == 96


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"monolithic_model": "whole.mlmodelc"}, "has no whole or llama_monolithic_full"),
        ({"split_rotate": True}, "llama_FFN_PF_chunk_01of02_rot"),
        ({"lm_head_chunk_sizes": [35, "many"]}, "lm_head_chunk_sizes is 'many'"),
        ({"num_chunks": 3}, "llama_FFN_PF_chunk_01of03"),
        ({"num_chunks": "two"}, "num_chunks is 'two'"),
        ({"embeddings": "../outside"}, "not a path inside"),
    ],
)
def test_a_description_that_we_cannot_follow_is_refused_by_name(changes, phrase, published):
    edit_meta(published, **changes)
    assert_refused(generate(published), phrase)


def test_a_window_that_no_function_slides_ends_the_context(published):
    edit_meta(published, sliding_window=32, single_cache=True)
    with pytest.warns(coremill.CoremillWarning, match="context is 32 tokens, and not 96"):
        bundle = coremill.load(published)
    assert len(bundle.generate(random_ids(30), end_ids=[]).tokens) == 3


def test_upgrade_adds_a_manifest_that_lists_only_the_bundle(anemll_bundle, published, tiny_llama):
    (published / "notes.txt").write_text("mine")
    assert run("upgrade", published, "--json").json["upgraded"] and not coremill.upgrade(published)
    ours, added = open_bundle(anemll_bundle)[1], open_bundle(published)[1]
    assert (added.text, added.plans, added.packages) == (ours.text, ours.plans, ours.packages)
    assert added.files == {
        name: entry for name, entry in ours.files.items() if "/" in name or name == "tokenizer.json"
    }
    assert_runs(published, tiny_llama[1])


def give_argmax(folder, sizes):
    """Replaces the head by one whose logits are the 48 channels, in 4 pieces with one argmax over them all."""
    sketch = Sketch()
    rows = sketch.op("reshape", (4, 12), x=sketch.input("hidden_states", (1, 1, 48)), shape=[4, 12])
    indices = sketch.op("reduce_argmax", (4,), INT32, x=rows, axis=-1, keep_dims=False, output_dtype="int32")
    sketch.returns(
        argmax_idx=indices, argmax_val=sketch.op("reduce_max", (4,), x=rows, axes=[-1], keep_dims=False)
    )
    shutil.rmtree(folder / HEAD)
    write_package(mil.Program.of(sketch.function), folder / HEAD)
    edit_meta(folder, **{"argmax_in_model": True, "lm_head_chunk_sizes": ..., "vocab_size": ...} | sizes)


@pytest.mark.parametrize(
    "sizes", [{"lm_head_chunk_sizes": [12] * 4}, {"lm_head_chunk_sizes": "12, 12,12,12"}, {"vocab_size": 48}]
)
def test_an_argmax_head_is_greedy_even_by_the_models_defaults(sizes, published, tiny_llama):
    give_argmax(published, sizes)
    (published / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 1.3}')
    ids = random_ids(11, 48)
    made = coremill.load(published).generate(ids, max_tokens=6, end_ids=[], model_defaults=True).tokens
    channels = tiny_llama[1].model(torch.tensor([ids + made])).last_hidden_state[0, 10:-1]
    assert made == channels.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("sizes", "phrase"),
    [({}, "no lm_head_chunk_sizes"), ({"lm_head_chunk_sizes": [1, 1, 1, 274]}, "does not fit")],
)
def test_an_argmax_head_with_unknown_or_wrong_pieces_is_refused(sizes, phrase, published):
    give_argmax(published, sizes)
    assert_refused(generate(published), phrase)


def test_what_needs_logits_is_refused_by_name(published, tiny_llama, tmp_path):
    give_argmax(published, {"lm_head_chunk_sizes": [12, 12, 12, 241]})
    bundle = coremill.load(published)
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    needing = {"temperature": 0.7, "repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1}
    needing |= {"logit_bias": {5: 1}, "logprobs": 0, "json_schema": {}, "tool_choice": "required"}
    for name, value in needing.items():
        with pytest.raises(coremill.WrongTaskError, match=f"`{name}` needs logits"):
            bundle.generate("Hi", **{name: value}, **tools if name == "tool_choice" else {})
    neutral = {
        "temperature": 0.7,
        "top_k": 1,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "logit_bias": {},
    }
    assert bundle.generate("Hi", max_tokens=3, **neutral).text + "\n" == generate(published).out
    for call in (bundle.logits, bundle.logprobs, lambda ids: bundle.stream(ids).candidate(276)):
        with pytest.raises(coremill.WrongTaskError, match="needs logits"):
            call([5, 6])
    assert_refused(run("generate", published, "--prompt", "Hi", "--top", 3), "candidates needs logits")
    for command, *rest in (
        ("verify", "--against", tiny_llama[0]),
        ("record", "--prompt", "Hi", "-o", tmp_path / "calls"),
        ("diagnose", tmp_path),
        ("doctor",),
        ("eval",),
    ):
        assert_refused(run(command, published, *rest), "needs logits")


def rename_port(package, old, new):
    spec = ct.utils.load_spec(str(package))
    ct.utils.rename_feature(spec, old, new)
    (package / "Data" / "com.apple.CoreML" / "model.mlmodel").write_bytes(spec.SerializeToString())


@pytest.mark.parametrize(("old", "new"), [("logits3", "argmax_idx"), ("hidden_states", "per_layer_inputs")])
def test_an_unknown_port_is_refused_by_name(old, new, published):
    rename_port(published / HEAD, old, new)
    assert_refused(generate(published), HEAD, new)


def test_a_compiled_model_comes_first(published):
    """This head's text is in the compiler's syntax, and scores each token by one channel."""
    compiled = published / "llama_lm_head.mlmodelc"
    compiled.mkdir()
    (compiled / "model.mil").write_text(
        """program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "3402.4.1"}})]
{
    func main<ios18>(tensor<fp16, [1, 1, 48]> hidden_states) {
            tensor<fp16, [1, 1, 48]> output_logits = identity(x = hidden_states)[name = string("output_logits")];
        } -> (output_logits);
}"""
    )
    logits = coremill.load(published).logits([5, 6, 7])
    assert logits.shape == (3, 48)
    zip_up(compiled)
    shutil.rmtree(published / HEAD)
    np.testing.assert_array_equal(coremill.load(published).logits([5, 6, 7]), logits)


def test_zips_open_and_are_unpacked_once(published, tiny_llama, tmp_path):
    assert_runs(shutil.make_archive(tmp_path / "whole", "zip", tmp_path, published.name), tiny_llama[1])
    for number, package in enumerate(sorted(published.glob("*.mlpackage"))):
        with zipfile.ZipFile(zip_up(package, with_folder=number % 2), "a") as archive:
            archive.writestr("__MACOSX/._model", "left by the Finder")
    assert_runs(published, tiny_llama[1])
    unpacked = open_bundle(published)[0] / HEAD
    made = unpacked.stat().st_ino
    assert (open_bundle(published)[0] / HEAD).stat().st_ino == made
    (published / f"{HEAD}.zip").write_bytes(b"a download that broke off")
    assert_refused(generate(published), f"{HEAD}.zip is damaged")


def link_entry():
    entry = zipfile.ZipInfo("model/link")
    entry.external_attr = 0o120777 << 16
    return entry


@pytest.mark.parametrize(
    ("entry", "size", "phrase"),
    [
        ("../../escaped", 1, "not a path inside"),
        ("/escaped", 1, "not a path inside"),
        ("model\\..\\..\\escaped", 1, "not a path inside"),
        (link_entry(), 1, "link"),
        ("zeros", 8 << 20, "expands to"),
    ],
)
def test_a_zip_that_leaves_its_folder_or_explodes_is_refused(
    entry, size, phrase, published, tmp_path, monkeypatch
):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 1 << 20)
    with zipfile.ZipFile(zip_up(published / HEAD), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(entry, bytes(size))
    assert_refused(generate(published), f"{HEAD}.zip", phrase)
    assert not (tmp_path / "cache").exists() and not list(tmp_path.rglob("escaped"))


def damaged(data, pieces):
    edits = st.lists(st.tuples(st.integers(0, len(data)), st.integers(0, 8), pieces), min_size=1, max_size=3)

    def apply(edits):
        result = data
        for start, length, piece in edits:
            result = result[:start] + piece + result[start + length :]
        return result

    return edits.map(apply)


@pytest.mark.slow
def test_any_description_is_read_or_refused(anemll_bundle, tmp_path):
    syntax = st.sampled_from(
        [b"[", b"{a: ", b"&a ", b"*a", b"\t", b"\n", b"? ", b"- ", b'"\\U', b"!!python/name:os.x "]
    )

    @SEEDED
    @given(damaged((anemll_bundle / "meta.yaml").read_bytes(), syntax | st.binary(max_size=4)))
    def check(data):
        (tmp_path / "meta.yaml").write_bytes(data)
        try:
            assert all(read_meta(tmp_path / "meta.yaml").models)
        except coremill.CoremillError as error:
            assert "meta.yaml" in str(error)

    check()


@pytest.mark.slow
def test_any_zip_is_unpacked_within_its_folder_or_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "model.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("model/model.mil", "model/weights/weight.bin"):
            archive.writestr(zipfile.ZipInfo(name), name * 9, zipfile.ZIP_DEFLATED)
    clean = path.read_bytes()

    @SEEDED
    @given(st.dictionaries(st.integers(0, len(clean) - 1), st.integers(0, 255), min_size=1, max_size=3))
    def check(changes):
        path.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(clean)))
        try:
            folder = archives.unpacked_bundle(path)
        except coremill.CoremillError as error:
            assert "model.zip" in str(error)
        else:
            assert all(
                file.is_relative_to(folder) for file in tmp_path.rglob("*") if file.is_file() and file != path
            )
            unpacked.append(folder)

    unpacked = []
    check()
    assert unpacked

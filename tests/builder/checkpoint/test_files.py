"""How checkpoints' files vary."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import coremill
from coremill import CoremillWarning
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.commands import run
from tests.support.converting import convert_plain

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tiny_llama, llama_folder):
    (llama_folder / "model.safetensors").unlink()
    tiny_llama[1].save_pretrained(llama_folder, max_shard_size="120KB")
    assert len(list(llama_folder.glob("model-*"))) > 2
    return llama_folder


def test_only_what_the_index_names_is_read(sharded, matches):
    for stray in ("consolidated.safetensors", "model.safetensors"):
        save_file({"model.norm.weight": torch.zeros(48)}, sharded / stray)
    matches(sharded)


def test_an_index_from_another_model_gives_way_to_the_shards_present(sharded, matches):
    edit_json(sharded / INDEX, weight_map={"lm_head.weight": "model-00001-of-00099.safetensors"})
    with pytest.warns(CoremillWarning, match="names no file that is present"):
        matches(sharded)


def test_a_missing_shard_is_named(sharded, refuses):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.unlink()
    refuses(sharded, shard.name)


@pytest.mark.parametrize("path", ["../model.safetensors", "/etc/hostname"])
def test_an_index_cannot_leave_the_folder(sharded, refuses, path):
    edit_json(sharded / INDEX, weight_map={"lm_head.weight": path})
    refuses(sharded, "not a path inside")


@pytest.mark.parametrize("kept", [0, 5, 100, -10])
def test_a_file_cut_short_is_named(llama_folder, refuses, kept):
    path = llama_folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    refuses(llama_folder, "model.safetensors", "cut short")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_recognised(llama_folder, refuses, name):
    (llama_folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    refuses(llama_folder, name, "git lfs pull")


def test_a_pytorch_file_is_read_and_verified(tiny_llama, llama_folder, matches, tmp_path):
    (llama_folder / "model.safetensors").unlink()
    tensors = {name: tensor.bfloat16() for name, tensor in tiny_llama[1].state_dict().items()}
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T  # stored with other strides
    tensors["model.norm.weight"] = torch.cat([torch.zeros(5), tensors["model.norm.weight"]])[
        5:
    ]  # at an offset
    torch.save(tensors, llama_folder / "pytorch_model.bin")
    matches(llama_folder)
    assert coremill.verify(tmp_path / "bundle").passed


def test_pickled_code_is_never_run(llama_folder, refuses, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return __import__("os").mkdir, (str(tmp_path / "ran"),)

    (llama_folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, llama_folder / "pytorch_model.bin")
    refuses(llama_folder, "asks to run", "mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "format"), [("model.Q4_K_M.gguf", "GGUF"), ("weights.npz", "npz")])
def test_other_formats_are_refused_by_name(llama_folder, refuses, name, format):
    (llama_folder / "model.safetensors").rename(llama_folder / name)
    refuses(llama_folder, format, "safetensors")
    (llama_folder / "config.json").unlink()
    refuses(llama_folder, format)


def test_links_are_followed_in_and_never_written_out(tiny_llama, matches, tmp_path):
    (tmp_path / "links").mkdir()
    for path in tiny_llama[0].iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    matches(tmp_path / "links")
    assert not any(path.is_symlink() for path in (tmp_path / "bundle").rglob("*"))


def test_an_adapter_alone_is_refused(tmp_path, refuses):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    refuses(tmp_path / "lora", "PEFT adapter", "--adapter")


@pytest.mark.parametrize("model_type", ["mamba", "made_up", "parts", "../llama"])
def test_an_unknown_architecture_is_refused_with_the_supported_list(llama_folder, refuses, model_type):
    edit_json(llama_folder / "config.json", model_type=model_type, auto_map={"AutoModel": "own.Model"})
    refuses(llama_folder, repr(model_type), "never runs", "llama", "phi3")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "mixed"])
def test_each_tensors_own_type_is_trusted(llama_folder, matches, dtype):
    types = [torch.bfloat16, torch.float32, torch.float16] if dtype == "mixed" else [dtype] * 3
    edit_tensors(
        llama_folder, lambda all: {name: t.to(types[i % 3]) for i, (name, t) in enumerate(all.items())}
    )
    matches(llama_folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("value", "phrase"), [(torch.nan, "NaN"), (-torch.inf, "NaN"), (1e5, "--precision fp32")]
)
@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_a_weight_that_fp16_cannot_hold_is_named(llama_folder, refuses, name, value, phrase, dtype):
    def plant(tensors):
        tensors[name] = tensors[name].to(dtype)
        tensors[name][3, 4] = value

    edit_tensors(llama_folder, plant)
    refuses(llama_folder, name, phrase)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_text_files_are_read_however_they_were_saved(tiny_llama, tiny_bundle, tmp_path, encoding):
    folder = shutil.copytree(tiny_llama[0], tmp_path / "mes modèles [v2]" / "café")
    (folder / "prompt.txt").write_text("Grüße\naus Köln\n")
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja"), folder / "prompt.txt"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    bundle = convert_plain(folder, folder.with_name("été"), context=96, batch=8, chunks=2).path
    reply = run("generate", bundle, "--prompt-file", folder / "prompt.txt", "--max-tokens=5", "--json").json
    assert reply["tokens"] == coremill.load(tiny_bundle).generate("Grüße\naus Köln", max_tokens=5).tokens
    assert coremill.verify(bundle).passed


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("{", "not valid JSON"), ("[]", "JSON object"), ("[" * 10**5, "levels deep"), ("{}", "model_type")],
)
def test_a_garbled_config_is_named(llama_folder, refuses, text, phrase):
    (llama_folder / "config.json").write_text(text)
    refuses(llama_folder, "config.json", phrase)


def test_a_manifest_that_is_newer_damaged_or_leaves_its_folder_is_refused(bundle_folder):
    path = bundle_folder / "coremill.json"
    clean = json.loads(path.read_text())
    escaping = copy.deepcopy(clean["tables"])
    escaping["embeddings"]["file"] = "../secrets"
    for changes, phrase in [
        ({"format_version": 99, "plans": "new"}, "Upgrade coremill"),
        ({"context": -1}, "context"),
        ({"tables": escaping}, "not a path inside"),
        ({"packages": clean["packages"][1:]}, "does not list it"),
    ]:
        path.write_text(json.dumps({**clean, **changes}))
        with pytest.raises(coremill.CoremillError, match=phrase):
            coremill.load(bundle_folder)

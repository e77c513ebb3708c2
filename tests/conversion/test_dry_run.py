import pytest

import coremill
from coremill.formats.tensors.safetensors_file import OpenFile
from tests.support.checkpoints import edit_json
from tests.support.commands import run
from tests.support.converting import convert_plain
from tests.utils.test_hub import RangedHub, hub  # noqa: F401


def test_a_dry_run_foresees_the_bundle_and_reads_no_weight(llama_folder, tmp_path, monkeypatch):
    edit_json(llama_folder / "config.json", tie_word_embeddings=True)  # so that the stored head is in doubt
    options = {"context": 32, "chunks": 2, "lut": 6}
    with pytest.warns(coremill.CoremillWarning, match="different head"):
        real = convert_plain(llama_folder, tmp_path / "bundle", **options)
    offsets, read = [], OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda self, at, count: offsets.append(at) or read(self, at, count))
    dry = convert_plain(llama_folder, tmp_path / "dry", dry_run=True, **options)
    assert (dry.sizes, dry.lint) == (real.sizes, real.lint)
    assert dry.layers == {"chunk_1.mlpackage": [0, 1], "chunk_2.mlpackage": [2]}
    assert max(offsets) == 8  # where the header starts
    assert "layers 0-1" in run("convert", llama_folder, "-o", tmp_path / "dry", "--chunks=2", "--dry-run").out
    assert not (tmp_path / "dry").exists()


@pytest.mark.slow
@pytest.mark.parametrize("shard_size", ["1GB", "100kB"])
def test_a_dry_run_fetches_only_the_headers_of_a_hub_model(hub, tiny_llama, shard_size, tmp_path):  # noqa: F811
    tiny_llama[1].save_pretrained(tmp_path / "saved", max_shard_size=shard_size)
    del hub.files["model.safetensors"]
    hub.files |= {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    hub.RequestHandlerClass = RangedHub
    finished = hub.convert("tiny", "--dry-run", "--json")
    assert finished.json["sizes"] == coremill.convert(tiny_llama[0], tmp_path / "x", dry_run=True).sizes
    assert not [name for name in hub.downloaded if name.endswith((".safetensors", ".bin"))]
    assert not list(tmp_path.glob("cache/**/*.safetensors"))

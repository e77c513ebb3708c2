"""The real hub client against a small imitation of the hub on this machine."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from safetensors.numpy import save

from coremill.formats.manifest.storage import read_manifest
from tests.support.commands import Finished, assert_refused
from tests.support.d1a import save_d1a
from tests.support.plapre import save_plapre

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """Answers as huggingface_hub's documentation and source say that the hub does."""

    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        files, parts = self.server.files, unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        _, name, *rest = parts[2:] if is_api else parts
        files = self.server.others.get(name, files)
        revision = rest[1] if rest else "main"
        commit = COMMITS.get(revision, revision)
        if self.server.limits:
            return self.answer(429, **self.server.limits.pop(0))
        if name == "missing":
            return self.answer(401, X_Error_Code="RepoNotFound")
        if name == "forbidden":
            return self.answer(403, X_Error_Message="This token may not read it")
        if commit not in COMMITS.values():
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if is_api and rest[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": p, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for p, d in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if is_api:
            listing = {
                "id": f"owner/{name}",
                "sha": commit,
                "siblings": [{"rfilename": path} for path in files],
            }
            return self.answer(200, json.dumps(listing).encode())
        if name == "gated":  # its listing is public, and its files are not
            return self.answer(403, X_Error_Code="GatedRepo")
        path = "/".join(rest[2:])
        data = files[path]
        if self.command == "GET":
            self.server.downloaded.add(path)
        if self.command == "GET" and path in self.server.broken:
            return self.answer(200, data[:100])
        self.answer(200, data, X_Repo_Commit=commit, ETag=f'"{hashlib.sha1(data).hexdigest()}"')

    do_HEAD = do_GET


class RangedHub(Hub):
    def do_GET(self):
        if not (wanted := self.headers.get("Range")):
            return super().do_GET()
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        self.answer(206, self.server.files[urlsplit(self.path).path.split("/", 5)[5]][first : last + 1])


@pytest.fixture
def hub(tiny_llama, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in tiny_llama[0].iterdir()}
    server.files |= dict.fromkeys(
        ["pytorch_model.bin", "onnx/config.json", "consolidated.safetensors"], b"Unwanted"
    )
    server.files["LICENSE"] = b"Terms"
    server.downloaded, server.broken, server.others = set(), set(), {}
    server.limits = []  # the headers of the next answers, which are 429
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def run(*arguments, **variables):
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
        }
        settings |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        command = [sys.executable, "-m", "coremill", *arguments]
        done = subprocess.run(command, env=inherited | settings, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return Finished(done.returncode, done.stdout, done.stderr)

    def convert(name, *arguments, **variables):
        return run("convert", f"owner/{name}", "-o", "bundle", "--force", *arguments, **variables)

    server.run, server.convert = run, convert
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.slow
@pytest.mark.parametrize("named", [["tiny", "--revision=v1"], ["tiny@v1"]])
def test_only_the_needed_files_of_the_given_revision_are_fetched(hub, tiny_llama, tmp_path, named):
    assert hub.convert(*named).status == 0
    assert hub.downloaded == {"LICENSE", *(path.name for path in tiny_llama[0].iterdir())}
    source = read_manifest(tmp_path / "bundle").source
    assert (source.model, source.revision) == ("owner/tiny", COMMITS["v1"])


@pytest.mark.slow
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert_refused(hub.convert("tiny"), "'mamba'")
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["gated"], ["is gated", "HF_TOKEN"]),
        (["forbidden"], ["answered 403", "This token may not read it", "accept its terms"]),
        (["missing"], ["neither a folder nor a model on the hub"]),
        (["tiny", "--revision=v9"], ["no revision 'v9'"]),
        (["tiny@v9"], ["no revision 'v9'"]),
        (["tiny@v1", "--revision=main"], ["names its version already", "--revision"]),
    ],
)
def test_each_refusal_has_its_own_message(hub, arguments, phrases):
    assert_refused(hub.convert(*arguments), *phrases)


@pytest.mark.slow
def test_a_request_is_repeated_a_few_times_when_the_hub_asks_to_wait(hub):
    for limits in ([{"Retry_After": 0}] * 4, [{"Retry_After": 86400}]):
        hub.limits = limits
        assert_refused(hub.convert("tiny"), "answered 429", "later")
        assert not hub.limits
    hub.limits = [{"Retry_After": 1}, {"RateLimit": '"api";r=0;t=0'}]
    finished = hub.convert("tiny")
    assert finished.status == 0 and "Waiting 1 s" in finished.err and "Waiting 0 s" in finished.err


@pytest.mark.slow
def test_offline_works_from_a_warm_cache_only(hub, tmp_path):
    assert_refused(hub.convert("tiny", HF_HUB_OFFLINE="1"), "cannot be reached", "HF_HUB_OFFLINE")
    assert hub.convert("tiny").status == 0
    assert hub.convert("tiny", HF_HUB_OFFLINE="1").err == ""
    next(tmp_path.glob("cache/**/snapshots/*/LICENSE")).unlink()  # as in a cache that transformers filled
    finished = hub.convert("tiny", HF_HUB_OFFLINE="1")
    assert (finished.status, "LICENSE" in finished.err) == (0, True)


@pytest.mark.slow
def test_a_broken_download_is_named_and_the_next_run_mends_it(hub, tmp_path):
    hub.broken.add("model.safetensors")
    assert_refused(hub.convert("tiny"), "download of owner/tiny failed", "again")
    assert not (tmp_path / "bundle").exists()
    hub.broken.clear()
    assert hub.convert("tiny").status == 0


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.slow
def test_plapre_3_takes_picos_voices_and_verifies_from_an_empty_cache(hub, plapre, tmp_path):
    save_plapre(tmp_path / "3", "3")
    hub.others = {"plapre-3": files(tmp_path / "3"), "plapre-pico": files(plapre[0])}
    assert hub.convert("plapre-3", "--voices=owner/plapre-pico", "--context=96").status == 0
    assert json.loads((tmp_path / "bundle/speakers.json").read_text()).keys() == {"tor", "ida"}
    shutil.rmtree(tmp_path / "cache")
    assert hub.run("verify", "bundle").status == 0


@pytest.mark.slow
def test_an_unmerged_d1a_brings_its_adapter_and_not_its_media(hub, tmp_path):
    hub.files = files(save_d1a(tmp_path, bits=4, unmerged=True).folder)
    hub.RequestHandlerClass = RangedHub
    assert hub.convert("d1a@v1", "--dry-run").status == 0
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]
    assert hub.convert("d1a@v1", "--context=128").status == 0
    shutil.rmtree(tmp_path / "cache")
    assert hub.run("verify", "bundle").status == 0
    assert hub.files.keys() - hub.downloaded == {"media/model.safetensors", "media_pad_row.safetensors"}


@pytest.mark.slow
def test_the_version_of_an_adapter_is_kept_for_verify(hub, tmp_path):
    stem = "base_model.model.model.layers.0.mlp.up_proj.lora_"
    factors = {f"{stem}A.weight": np.full((2, 48), 0.1, "f"), f"{stem}B.weight": np.full((80, 2), 0.1, "f")}
    config = b'{"peft_type": "LORA", "r": 2, "lora_alpha": 2}'
    hub.others = {"lora": {"adapter_config.json": config, "adapter_model.safetensors": save(factors)}}
    assert hub.convert("tiny", "--adapter=owner/lora@v1", "--context=32").status == 0
    assert read_manifest(tmp_path / "bundle").source.adapter == f"owner/lora@{COMMITS['v1']}"
    assert hub.run("verify", "bundle").status == 0


@pytest.mark.slow
def test_sound_fetches_the_published_pair_and_nothing_else_of_theirs(hub, plapre, sound_sources, tmp_path):
    unwanted = dict.fromkeys(["llm.pt", "flow.pt", "CosyVoice-BlankEN/model.safetensors"], b"Unwanted")
    hub.others = {
        "plapre": files(plapre[0]),
        "kanade-25hz-clean": files(sound_sources["codec"]),
        "CosyVoice2-0.5B": files(sound_sources["vocoder"]) | unwanted,
        "wavlm": files(sound_sources["speaker_encoder"]),
    }
    assert hub.convert("plapre", "--sound", "--speaker-encoder=owner/wavlm", "--context=32").status == 0
    assert "hift.pt" in hub.downloaded and not hub.downloaded & unwanted.keys()
    sources = read_manifest(tmp_path / "bundle").source.components
    assert {name: (each.model, each.revision) for name, each in sources.items()} == {
        "codec": ("frothywater/kanade-25hz-clean", COMMITS["main"]),
        "vocoder": ("FunAudioLLM/CosyVoice2-0.5B", COMMITS["main"]),
        "speaker_encoder": ("owner/wavlm", COMMITS["main"]),
    }

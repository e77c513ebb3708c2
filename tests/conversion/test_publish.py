"""The hub's own client, in processes of their own, against an imitation of the hub."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import coremill
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.hub import TOKEN, imitation_hub


@pytest.fixture
def hub():
    with imitation_hub() as server:
        yield server


@pytest.fixture
def python(hub, tmp_path):
    def python(*arguments, token=TOKEN):
        own = {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": token,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return subprocess.run(
            [sys.executable, *map(str, arguments)], env=kept | own, capture_output=True, text=True
        )

    return python


@pytest.fixture
def bundle(llama_folder, tmp_path):
    edit_json(llama_folder / "tokenizer_config.json", name_or_path=str(llama_folder))
    (llama_folder / "README.md").write_text("---\nlicense: mit\n---\n")
    convert_plain(llama_folder, tmp_path / "bundle", context=64, lut=6)
    (tmp_path / "bundle/notes.txt").write_text("mine")
    return tmp_path / "bundle"


@pytest.mark.slow
def test_what_is_published_names_no_local_path_and_loads_by_revision_and_subfolder(
    hub, python, bundle, tiny_bundle, tmp_path, linux
):
    publish, before = ("-m", "coremill", "publish", "--no-measure"), (bundle / "coremill.json").read_bytes()
    assert python(*publish, bundle, "owner/name", "--subfolder", "6bit").returncode == 0
    ((first, files),) = hub.commits.items()
    assert "6bit/README.md" in files and "6bit/notes.txt" not in files
    assert [name for name, data in files.items() if os.fsencode(tmp_path) in data] == []
    assert (bundle / "coremill.json").read_bytes() == before
    for subfolder in ("6bit", "other"):
        assert python(*publish, tiny_bundle, "owner/name", "--subfolder", subfolder).returncode == 0

    script = "import coremill; print(coremill.load('owner/name', subfolder='6bit', revision={!r}).logits([5]).sum())"
    for revision, local in ((first, bundle), (None, tiny_bundle)):
        loaded = python("-c", script.format(revision))
        assert float(loaded.stdout or "nan") == pytest.approx(coremill.load(local).logits([5]).sum()), (
            loaded.stderr
        )
    assert {name.partition("/")[0] for name in hub.fetched} == {"6bit"}
    snapshot = tmp_path / "home/hub/models--owner--name/snapshots" / first / "6bit"
    assert run("doctor", snapshot, "--json").json[
        "passed"
    ]  # the hashes are those of the files as they were sent


@pytest.mark.slow
def test_publishing_again_deletes_what_only_the_earlier_bundle_had_and_loading_takes_one_bundle(
    hub, python, bundle, tiny_bundle
):
    publish = "-m", "coremill", "publish", "--no-measure"
    for place in ((), ("--subfolder", "two")):
        assert python(*publish, tiny_bundle, "owner/name", *place).returncode == 0
    before = [*hub.commits.values()][-1]
    before["demo.ipynb"] = b"Mine"
    done = json.loads(python(*publish, bundle, "owner/name", "--json").stdout)
    after = [*hub.commits.values()][-1]
    assert len(hub.commits) == 3 and "chunk_2.mlpackage/Manifest.json" in done["deleted"]
    assert after.keys() == {
        *done["files"],
        "demo.ipynb",
        *(name for name in before if name.startswith("two/")),
    }
    assert set(done["deleted"]) == before.keys() - after.keys()

    hub.fetched.clear()
    assert python("-c", "import coremill; coremill.load('owner/name')").returncode == 0
    assert set(hub.fetched) == done["files"].keys() - {"README.md"}


@pytest.mark.slow
def test_an_anemll_repository_is_listed_once_and_only_one_form_is_fetched(hub, python, published):
    files = {path.relative_to(published).as_posix(): path for path in published.rglob("*") if path.is_file()}
    zips = {f"{package.name}.zip": b"Unwanted" for package in published.glob("*.mlpackage")}
    hub.commits["1" * 40] = {name: path.read_bytes() for name, path in files.items()} | zips
    script = "import coremill; print(coremill.load('owner/name').logits([5]).argmax())"
    loaded = python("-c", script)
    assert (loaded.stdout, loaded.stderr) == (f"{coremill.load(published).logits([5]).argmax()}\n", "")
    assert len(hub.listings) <= 3 and not zips.keys() & set(hub.fetched)
    offline = python("-c", f"import os; os.environ['HF_HUB_OFFLINE'] = '1'; {script}")
    assert (offline.stdout, offline.stderr) == (loaded.stdout, "")


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("https://maker.test/terms", "https://maker.test/terms"),
        ("LICENSE", "LICENSE"),
        ("legal/terms.pdf", "https://huggingface.co/maker/model/blob/main/legal/terms.pdf"),
    ],
)
def test_the_card_says_what_another_licence_is(llama_folder, tmp_path, link, expected):
    (llama_folder / "LICENSE").write_text("Terms")
    (llama_folder / "README.md").write_text(
        f"---\nlicense: other\nlicense_name: own-1.0\nlicense_link: {link}\n---\n"
    )
    path = convert_plain(llama_folder, tmp_path / "bundle", context=32).path
    said = coremill.publish(path, "owner/name", source="maker/model", measure=False, dry_run=True)
    data = ModelCard(said.card).data
    assert (data.license, data.license_name, data.license_link) == ("other", "own-1.0", expected)
    assert data.base_model_relation == "quantized"


def test_the_card_has_the_source_the_recipe_and_the_measured_loss(bundle, llama_folder, tmp_path):
    (tmp_path / "text.txt").write_text(text := "A few words to score. " * 5)
    flags = "--dry-run", "--source=maker/model", "--text-file", tmp_path / "text.txt", "--json"
    said = run("publish", bundle, "owner/name", *flags).json
    card = ModelCard(said["card"])
    assert said["url"] is None and (card.data.license, card.data.base_model) == ("mit", "maker/model")
    assert (
        "coremill convert maker/model -o bundle --context 64 --lut 6 --embedding-bits 16 --no-calibrate\n"
        in card.text
    )
    assert f"| {coremill.evaluate(bundle, text=text, against=llama_folder).kl:.4f} |" in card.text
    assert (
        'coremill.load("owner/name")' in card.text
        and "has not run this bundle on Apple hardware" in card.text
    )

    (llama_folder / "model.safetensors").unlink()
    with pytest.warns(coremill.CoremillWarning, match="no loss against the source"):
        assert "was not measured" in coremill.publish(bundle, "owner/name", text=text, dry_run=True).card


@pytest.mark.slow
def test_a_refusal_names_its_cause_and_uploads_nothing(hub, python, bundle, llama_folder):
    publish = "-m", "coremill", "publish", bundle, "owner/name", "--no-measure"
    assert "a token that may write" in python(*publish, token="wrong").stderr
    hub.commits["0" * 40] = {}
    assert "is public" in python(*publish, "--private").stderr and len(hub.commits) == 1
    assert_refused(run("publish", bundle, "name", "--dry-run"), "not a hub id")
    assert_refused(run("publish", bundle, "owner/name", "--dry-run", "--subfolder=../up"), "--subfolder")
    (bundle / "chat_template.jinja").write_text(json.dumps(f"Trained in {llama_folder}"))
    assert_refused(run("publish", bundle, "owner/name", "--dry-run"), "chat_template.jinja", "local path")


def test_private_files_that_an_earlier_release_copied_are_not_sent(bundle):
    (bundle / "license_key.txt").write_text("secret")
    (bundle / "MODEL_CARD.md").write_text("Tuned on /home/someone/patients.csv")
    files = json.loads((bundle / "coremill.json").read_text())["files"]
    edit_json(bundle / "coremill.json", files=files | {"license_key.txt": files["MODEL_CARD.md"]})
    sent = coremill.publish(bundle, "owner/name", measure=False, dry_run=True).files
    assert (
        "license_key.txt" not in sent and sent["MODEL_CARD.md"] != (bundle / "MODEL_CARD.md").stat().st_size
    )


@pytest.mark.slow
def test_a_bundle_with_a_router_is_published_from_a_folder(mega_bundle):
    assert "adapted/coremill.json" in coremill.publish(mega_bundle, "owner/name", dry_run=True).files


def test_outside_text_stays_text_in_the_card(bundle):
    source = {
        "model": "a/b",
        "architecture": "llama",
        "license": "mit |\n\n# Big <img src=x> [a](b) \x1b]0;t\a",
    }
    edit_json(bundle / "coremill.json", source=source, options={"prefix": "$(id) x"})
    card = ModelCard(coremill.publish(bundle, "owner/name", measure=False, dry_run=True).card)
    page = MarkdownIt("gfm-like", {"linkify": False}).render(card.text)
    assert "<td>mit | # Big &lt;img src=x&gt; [a](b) ]0;t, as the source's</td>" in page
    assert "--prefix '$(id) x'" in card.text and "\x1b" not in card.content

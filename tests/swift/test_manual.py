"""The manual's code and the sample app, in a package outside the checkout that depends on ours by a git URL."""

import json
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import soundfile
import soxr

import coremill
from tests.conftest import SMOLLM2
from tests.support.manual import ROOT, blocks, heard, lay_out_inputs, run_page, say

PACKAGE = """// swift-tools-version: 6.0
import PackageDescription

let products = ["CoreMill", "CoreMillFoundationModels"].map { Target.Dependency.product(name: $0, package: "coremill") }
let package = Package(
    name: "app",
    dependencies: [.package(url: "%s", branch: "main")],
    targets: [.target(name: "SwiftUI")] + %s.map { .executableTarget(name: $0, dependencies: ["SwiftUI"] + products) }
)
"""
IMPORTS = "import CoreMill\nimport Foundation\n"
GUIDES = [f"docs/guides/{path.name}" for path in sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = ["docs/tutorial.md", "README.md", *GUIDES]

pytestmark = pytest.mark.slow


def name_of(page):
    return Path(page).stem.replace("-", "_")


def function(name, parameters, *pieces):
    """A file with that code in a function, and its imports above."""
    code, line = "".join(pieces), r"(?m)^import \w+\n"
    imports = "".join(re.findall(line, code))
    return f"{IMPORTS}{imports}@MainActor func {name}({parameters}) async throws {{\n{re.sub(line, '', code)}}}\n"


def sources_of_the_manual():
    """One program, which runs the page that its argument names. The reference's code is only compiled."""
    files, cases = {}, ""
    for page in PAGES:
        pieces = [code for _, code in blocks(page, "swift")]
        for index, code in enumerate(pieces):
            if "import FoundationModels" in code:  # it has names of ours, so it gets a file of its own
                files["bridge.swift"] = function("bridge", "_ bundle: ModelBundle", code)
                pieces[index] = "try await bridge(bundle)\n"
        files[f"{name_of(page)}.swift"] = function(name_of(page), "", *pieces)
        cases += f'if CommandLine.arguments[1] == "{page}" {{ try await {name_of(page)}() }}\n'
    for number, (_, code) in enumerate(blocks("docs/reference/swift.md", "swift")):
        files[f"reference{number}.swift"] = function(
            f"reference{number}", "bundle: ModelBundle, folder: URL", code
        )
    return files | {"main.swift": cases}


@pytest.fixture(scope="module")
def programs(execute, tmp_path_factory):
    """The folder of the built apps. It is a release build, as a real model's files are hashed."""
    origin, app = tmp_path_factory.mktemp("origin") / "coremill", tmp_path_factory.mktemp("app")
    shutil.copytree(ROOT / "swift", origin / "swift")
    shutil.copy(ROOT / "Package.swift", origin)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@invalid"
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "A copy"]):
        assert execute(*git, *command, cwd=origin).status == 0

    copies = {
        "SwiftUI/SwiftUI.swift": ROOT / "tests/swift/SwiftUI.swift",
        "tour/main.swift": ROOT / "tests/swift/Tour.swift",
        "sample/main.swift": ROOT / "tests/swift/SampleAppUser.swift",
    } | {f"sample/{path.name}": path for path in ROOT.glob("examples/SampleApp/[MV]*/*.swift")}
    files = {name: path.read_text("utf-8") for name, path in copies.items()}
    files |= {f"manual/{name}": text for name, text in sources_of_the_manual().items()}
    for name, text in files.items():
        (app / "Sources" / name).parent.mkdir(parents=True, exist_ok=True)
        (app / "Sources" / name).write_text(text, "utf-8")
    (app / "Package.swift").write_text(PACKAGE % (origin.as_uri(), '["manual", "sample", "tour"]'))
    built = execute("swift", "build", "-c", "release", "-debug-info-format", "none", cwd=app)
    assert built.status == 0 and "warning:" not in built.out + built.err, built.out + built.err
    return app / ".build/release"


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [PAGES[0], *(pytest.param(page, marks=pytest.mark.manual) for page in PAGES[1:])], ids=name_of
)
def test_a_page_runs_as_written_and_prints_what_it_shows(page, execute, programs, tmp_path):
    lay_out_inputs(page, tmp_path)
    printed = run_page(page, tmp_path)
    done = execute(programs / "manual", page, cwd=tmp_path)
    assert done.status == 0, done.err
    for _, shown in blocks(page, "text"):
        assert shown in printed + done.out
    print(printed, done.out)  # noqa: T201 (for `pytest -rP`)
    shutil.rmtree(tmp_path)


@pytest.mark.hub
def test_the_sample_app_takes_dictation_searches_and_checks_the_device(
    execute, programs, tiny_llama, tmp_path
):
    coremill.convert(tiny_llama[0], tmp_path / "Bundles/chat", context=512)
    coremill.convert("openai/whisper-tiny", tmp_path / "Bundles/speech")
    coremill.convert("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "Bundles/search")
    samples, rate = soundfile.read(say(tmp_path / "speech.wav"), dtype="float32")
    (samples := soxr.resample(samples, rate, 16000)).tofile(tmp_path / "speech.raw")
    done = execute(programs / "sample", cwd=tmp_path)
    assert done.status == 0, done.err
    seen = json.loads(done.out)
    assert seen["dictation"] == [heard(samples), "", ""]
    assert seen["notes"][0] == "The ferry leaves at noon." and len(seen["notes"]) == 3
    _, self_test, columns, row, *_ = seen["report"]
    assert self_test.startswith("Self-test passed") and columns.count(",") == row.count(",") > 5
    assert seen["with no bundle"][0] == "A note" and "Missing" in seen["with no bundle"][1]


@pytest.mark.skipif(not shutil.which("docc"), reason="DocC is not installed")
def test_the_docc_catalogue_has_no_broken_link(execute, programs, tmp_path):
    target = execute("swift", "-print-target-info").json["target"]["triple"]
    module = "-module-name", "CoreMill", "-I", programs / "Modules", "-target", target
    assert execute("swift", "symbolgraph-extract", *module, "-output-dir", tmp_path).status == 0
    options = "--additional-symbol-graph-dir", tmp_path, "--warnings-as-errors", "-o", tmp_path / "built"
    done = execute("docc", "convert", ROOT / "swift/Sources/CoreMill/CoreMill.docc", *options)
    assert done.status == 0, done.out + done.err


@pytest.mark.hub
def test_an_app_takes_smollm2_from_its_download_to_its_removal(execute, programs, tmp_path):
    bundle = tmp_path / "hub/owner/name/resolve/main"
    coremill.convert(SMOLLM2, bundle, context=512, self_test=False, measure=False)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "hub")
    ) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        done = execute(programs / "tour", f"http://127.0.0.1:{hub.server_port}", tmp_path)
        hub.shutdown()
    assert done.status == 0, done.err
    seen = {key: value for line in done.out.splitlines() for key, value in json.loads(line).items()}

    size = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
    assert seen["download"] == size - (bundle / "coremill.json").stat().st_size
    assert set(seen["capabilities"]) == {"generate", "chat", "schemas"} and not seen["kept before"]
    assert seen["contact"] == {"name": "Ada", "age": 36}
    assert seen["results"] == ["It is raining in Oslo."] and seen["answer"]
    steady, resumed = ({key: reply[key] for key in ("tokens", "cachedTokens")} for reply in seen["replies"])
    assert resumed == steady and seen["replies"][1]["promptTokens"] - resumed["cachedTokens"] < 25
    assert seen["sizes"][0] - seen["sizes"][1] == size and seen["sizes"][1] > size / 2
    assert [file for file in (tmp_path / "storage").rglob("*") if file.is_file()] == []

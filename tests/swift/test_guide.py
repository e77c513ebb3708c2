"""A package outside the checkout depends on ours by a git URL. It compiles the guides' code, and runs two apps."""

import json
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import coremill
from tests.conftest import SMOLLM2
from tests.swift.conftest import ROOT

PACKAGE = """// swift-tools-version: 6.0
import PackageDescription

let products = ["CoreMill", "CoreMillFoundationModels"].map { Target.Dependency.product(name: $0, package: "coremill") }
let package = Package(
    name: "app",
    dependencies: [.package(url: "%s", branch: "main")],
    targets: [
        .target(name: "SwiftUI"),
        .executableTarget(name: "app", dependencies: ["SwiftUI"] + products),
        .executableTarget(name: "tour", dependencies: [products[0]]),
    ]
)
"""
IMPORTS = "import CoreMill\nimport Foundation\n"
PAGES = "docs/swift.md", "docs/typed-replies.md", "docs/saved-chats.md", "README.md"

pytestmark = pytest.mark.slow


def code_of(page):
    return re.findall(r"```swift\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def programs(execute, tmp_path_factory):
    """The folder of the built apps. It is a release build, as a real model's files are hashed."""
    origin, app = tmp_path_factory.mktemp("origin") / "coremill", tmp_path_factory.mktemp("app")
    shutil.copytree(ROOT / "swift", origin / "swift")
    shutil.copy(ROOT / "Package.swift", origin)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@invalid"
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "A copy"]):
        assert execute(*git, *command, cwd=origin).status == 0

    first, *others = (code for page in PAGES for code in code_of(page))
    files = {
        "Package.swift": PACKAGE % origin.as_uri(),
        "Sources/SwiftUI/SwiftUI.swift": (ROOT / "tests/swift/SwiftUI.swift").read_text("utf-8"),
        "Sources/app/main.swift": f"{IMPORTS}let folder = URL(filePath: CommandLine.arguments[1])\n{first}",
        "Sources/tour/main.swift": (ROOT / "tests/swift/Tour.swift").read_text("utf-8"),
    }
    for number, code in enumerate(others):
        if "SwiftUI" not in code:
            imports, body = "".join(re.findall(r"import \w+\n", code)), re.sub(r"import \w+\n", "", code)
            head = f"func example{number}(bundle: ModelBundle, folder: URL) async throws"
            code = f"{imports}{head} {{\ndo {{\n{body}}}\n}}"
        files[f"Sources/app/Example{number}.swift"] = IMPORTS + code
    for name, text in files.items():
        (app / name).parent.mkdir(parents=True, exist_ok=True)
        (app / name).write_text(text, "utf-8")
    built = execute("swift", "build", "-c", "release", "-debug-info-format", "none", cwd=app)
    assert built.status == 0 and "warning:" not in built.out + built.err, built.out + built.err
    return app / ".build/release"


def test_the_guides_code_compiles_and_generates(execute, programs, tiny_llama, tmp_path):
    coremill.convert(tiny_llama[0], tmp_path / "bundle", context=96, batch=8)
    reply = coremill.load(tmp_path / "bundle", "portable").generate(
        "What is the capital of France?", system="Be brief."
    )
    assert execute(programs / "app", tmp_path / "bundle").out == reply.text != ""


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

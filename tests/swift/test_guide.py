"""A package outside the checkout depends on ours by a git URL, compiles the guide's code, and runs its first lines."""

import re
import shutil

import pytest

import coremill
from tests.swift.conftest import ROOT

PACKAGE = """// swift-tools-version: 6.0
import PackageDescription

let package = Package(
    name: "app",
    dependencies: [.package(url: "%s", branch: "main")],
    targets: [
        .target(name: "SwiftUI"),
        .executableTarget(name: "app", dependencies: ["SwiftUI", .product(name: "CoreMill", package: "coremill")]),
    ]
)
"""
IMPORTS = "import CoreMill\nimport Foundation\n"


def code_of(page):
    return re.findall(r"```swift\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_guides_code_compiles_and_generates(execute, tiny_llama, tmp_path):
    origin, app = tmp_path / "coremill", tmp_path / "app"
    shutil.copytree(ROOT / "swift", origin / "swift")
    shutil.copy(ROOT / "Package.swift", origin)
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "A copy"]):
        assert (
            execute(
                "git", "-c", "user.name=test", "-c", "user.email=test@invalid", *command, cwd=origin
            ).status
            == 0
        )

    first, *others = code_of("docs/swift.md")
    files = {
        "Package.swift": PACKAGE % origin.as_uri(),
        "Sources/SwiftUI/SwiftUI.swift": (ROOT / "tests/swift/SwiftUI.swift").read_text("utf-8"),
        "Sources/app/main.swift": f"{IMPORTS}let folder = URL(filePath: CommandLine.arguments[1])\n{first}",
    }
    for number, code in enumerate(others + code_of("README.md")):
        if "SwiftUI" not in code:
            code = (
                f"func example{number}(bundle: ModelBundle, folder: URL) async throws {{\ndo {{\n{code}}}\n}}"
            )
            code = code.replace("import CoreMill\n", "")
        files[f"Sources/app/Example{number}.swift"] = IMPORTS + code
    for name, text in files.items():
        (app / name).parent.mkdir(parents=True, exist_ok=True)
        (app / name).write_text(text, "utf-8")
    built = execute("swift", "build", cwd=app)
    assert built.status == 0 and "warning:" not in built.out + built.err, built.out + built.err

    coremill.convert(tiny_llama[0], tmp_path / "bundle", context=96, batch=8)
    reply = coremill.load(tmp_path / "bundle", "portable").generate(
        "What is the capital of France?", system="Be brief."
    )
    assert execute(app / ".build/debug/app", tmp_path / "bundle").out == reply.text != ""

"""The shape of the Swift library's sources."""

import re
from itertools import pairwise

from tests.swift.conftest import ROOT

LIBRARY = ROOT / "swift/Sources/CoreMill"
TYPE = re.compile(r"^(?:public |final )*(?:struct|class|enum|protocol) (\w+)", re.MULTILINE)


def test_the_core_uses_no_type_of_a_pipeline():
    files = LIBRARY.glob("Pipelines/*/*.swift")
    owned = {name for file in files for name in TYPE.findall(file.read_text("utf-8"))}
    assert {"WhisperRecipe", "Generator"} <= owned
    core = [LIBRARY / "ModelBundle.swift"]
    for folder in ("Formats", "Loading", "Media", "Runtime", "Tokenizer"):
        core += LIBRARY.glob(f"{folder}/*.swift")
    for file in core:
        code = re.sub(r"//.*", "", file.read_text("utf-8"))
        assert owned.isdisjoint(re.findall(r"\w+", code)), file.name


def test_the_library_needs_no_privacy_manifest():
    """The App Store refuses an app that uses one of these, unless a manifest gives a reason."""
    needs_reason = re.compile(
        r"\b(\w*(?:[cC]reation|[mM]odification)Date\w*|f?getattrlist\w*|[fl]?stat(?:at|fs|vfs)?(?=\()|systemUptime"
        r"|mach_absolute_time|volume\w+Capacity\w*|system(?:Free)?Size|activeInputModes|UserDefaults)\b"
    )
    for file in LIBRARY.rglob("*.swift"):
        assert needs_reason.findall(re.sub(r"//.*", "", file.read_text("utf-8"))) == [], file.name


def test_every_public_declaration_has_a_doc_comment():
    for file in LIBRARY.rglob("*.swift"):
        text = re.sub(r"(?m)^ *@\w+\n", "", file.read_text("utf-8"))
        lines = [line.strip() for line in text.splitlines()]
        bare = [
            line
            for above, line in pairwise(lines)
            if line.startswith("public ") and not above.startswith("///")
        ]
        assert bare == [], file.name

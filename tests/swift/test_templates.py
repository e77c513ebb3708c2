"""Swift's prompts beside those of transformers, through the self-test of a bundle that has no model."""

import json
import re
import runpy

import pytest
from tokenizers import Tokenizer, models

import coremill
from coremill.formats.templates.names import REPLACED
from coremill.formats.templates.normal_form import normalised
from tests.support.prompt_faults import FAULTS, convert_with_merges
from tests.support.templates import (
    CONVERSATIONS,
    DATE,
    MISREAD,
    OTHERS,
    VARIABLES,
    public_templates,
    rendered,
)
from tests.support.tokenizer_bundles import MANIFEST, save_tokenizer_bundle
from tests.swift.comparing import stored
from tests.swift.conftest import ROOT

BYTES = Tokenizer(models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True)).to_str()
STAND_IN = runpy.run_path(str(ROOT / "swift/StandIns/PythonBridge/swift_jinja.py"))


def faults(swift, folder, template, original, conversations):
    """What Swift's self-test says of `template`, when it expects the bytes that transformers renders for `original`."""
    probes = [
        {"name": str(index), "variables": json.dumps(variables), "ids": list(text.encode())}
        for index, variables in enumerate(conversations)
        if (text := rendered(original, variables)) is not None
    ]
    assert probes
    test = {"date": DATE, "texts": [], "conversations": probes}
    text = MANIFEST["text"] | {"chat_template": template, "prompt_test": test}
    save_tokenizer_bundle(folder, BYTES)
    (folder / "coremill.json").write_text(json.dumps(MANIFEST | {"text": text}))
    finished = swift("self-test", folder)
    found = finished.out.splitlines()[1:]
    assert finished.status == bool(found), finished
    return found


@pytest.mark.parametrize("name", MISREAD)
def test_the_stand_in_misreads_a_template_as_it_is(name):
    try:
        text = STAND_IN["render"](MISREAD[name], VARIABLES)
    except Exception:
        text = None
    assert text != rendered(MISREAD[name], VARIABLES)


@pytest.mark.parametrize("name", MISREAD | OTHERS)
def test_a_normalised_template_gives_the_prompt_of_transformers(swift, tmp_path, name):
    original = (MISREAD | OTHERS)[name]
    assert faults(swift, tmp_path, normalised(original), original, [VARIABLES]) == []


@pytest.mark.slow
def test_public_templates_give_the_prompts_of_transformers(swift, tmp_path):
    found = {
        name: faults(swift, tmp_path, normalised(original), original, CONVERSATIONS)
        for name, original in public_templates().items()
    }
    assert len(found) > 30 and {name: each for name, each in found.items() if each} == {}


def test_python_knows_each_name_that_swift_replaces():
    source = (ROOT / "swift/Sources/CoreMill/Tokenizer/Template/TemplateFunctions.swift").read_text("utf-8")
    assert set(re.findall(r'"(\w+)": function\(', source)) == REPLACED


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_self_test(swift, llama_folder, fault):
    bundle = convert_with_merges(llama_folder)
    assert swift("self-test", bundle).status == 0
    plant, phrase = FAULTS[fault]
    plant(bundle)
    finished = swift("self-test", bundle)
    assert finished.status == 1 and phrase in finished.out, finished


def test_an_upgraded_embedder_has_a_self_test(swift, tmp_path):
    bundle = stored("v2/embedding", tmp_path)
    assert swift("self-test", bundle).status == 2
    coremill.upgrade(bundle)
    finished = swift("self-test", bundle)
    assert finished.status == 0 and "stores only prompts" in finished.out

"""The self-test's prompts: what conversion stores, and what fails them."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import coremill
from coremill.formats.manifest.storage import read_manifest
from coremill.formats.templates.normal_form import normalised
from tests.formats.test_older_bundles import HERE as STORED
from tests.support.chats import TOOL_TEMPLATE
from tests.support.commands import run
from tests.support.prompt_faults import FAULTS, convert_with_merges, extra_newline
from tests.support.templates import rendered

DATED = "{#- The date comes first. -#}\n{{ strftime_now('%d %b %Y') }}\n" + TOOL_TEMPLATE


def converted(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return coremill.convert(folder, folder.with_name("bundle"), context=32, self_test=False).path


def test_a_bundle_stores_a_normalised_template_and_the_ids_of_transformers(llama_folder):
    bundle = converted(llama_folder, DATED)
    text, reference = read_manifest(bundle).text, AutoTokenizer.from_pretrained(llama_folder)
    assert text.chat_template == normalised(DATED) and (bundle / "chat_template.jinja").read_text() == DATED
    test = text.prompt_test
    assert len(test.texts) == 6 and [each.name for each in test.conversations][-1] == "tools"
    for probe in test.texts:
        assert list(probe.ids) == reference.encode(probe.text, add_special_tokens=False)
    for probe in test.conversations:
        expected = rendered(DATED, json.loads(probe.variables), test.date)
        assert list(probe.ids) == reference.encode(expected) and expected.startswith("09 Mar 2025")
    result = coremill.load(bundle).self_test()
    assert result.passed and result.errors == ()


def test_a_template_that_reads_only_parts_is_probed_with_parts(llama_folder):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    probes = read_manifest(converted(llama_folder, template)).text.prompt_test.conversations
    assert len(probes) == 4 and all('"type": "text"' in probe.variables for probe in probes)


@pytest.mark.parametrize(
    "template",
    [
        "{% with first = messages[0] %}{{ first.content }}{% endwith %}",
        "{{ messages[-1].content }}{{ (bos_token | safe | string) + '<' }}",  # which Jinja2 escapes
    ],
)
def test_a_template_that_cannot_be_normalised_is_kept_with_a_warning(llama_folder, template):
    with pytest.warns(coremill.CoremillWarning, match="cannot be normalised"):
        bundle = converted(llama_folder, template)
    assert read_manifest(bundle).text.chat_template == template and coremill.load(bundle).self_test().passed


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_self_test(llama_folder, fault):
    bundle = convert_with_merges(llama_folder)
    assert coremill.load(bundle).self_test().passed
    plant, phrase = FAULTS[fault]
    plant(bundle)
    result = coremill.load(bundle).self_test()
    assert not result.passed and phrase in " ".join(result.prompt_faults)


@pytest.mark.slow
def test_doctor_reports_a_wrong_prompt(bundle_folder):
    extra_newline(bundle_folder)
    finished = run("doctor", bundle_folder)
    assert finished.status == 1 and FAULTS["newline"][1] in finished.out and "Prompts: FAILED" in finished.out


@pytest.mark.parametrize("name", ["v1/native-compressed", "v2/embedding"])
def test_upgrade_normalises_the_template_and_adds_the_prompts(name, tmp_path):
    shutil.unpack_archive(STORED / f"{name}.zip", tmp_path)
    before = read_manifest(bundle := tmp_path / "bundle").text
    assert before.prompt_test is None and coremill.upgrade(bundle)
    after = read_manifest(bundle).text
    assert after.chat_template == (before.chat_template and normalised(before.chat_template))
    assert after.prompt_test.texts and bool(after.prompt_test.conversations) == bool(before.chat_template)
    assert coremill.load(bundle).self_test().passed

"""A normalised template beside its original. transformers renders both."""

import pytest

from coremill.formats.templates.normal_form import normalised
from coremill.pipelines.text.recipe import reply_formats
from tests.support.templates import CONVERSATIONS, MISREAD, OTHERS, VARIABLES, public_templates, rendered


@pytest.mark.parametrize("name", MISREAD | OTHERS)
def test_a_normalised_template_renders_as_its_original(name):
    original = (MISREAD | OTHERS)[name]
    template = normalised(original)
    assert rendered(template, VARIABLES) == rendered(original, VARIABLES) is not None
    assert normalised(template) == template and "\n" not in template


@pytest.mark.parametrize(
    "source", ["{{ nothing.strip() }}", "{{ spec.capitalize() }}", "{{ missing.a ~ 1 }}"]
)
def test_what_the_original_refuses_stays_refused(source):
    assert rendered(source, VARIABLES) is None and rendered(normalised(source), VARIABLES) is None


@pytest.mark.parametrize("source", ["{% if %}", "{% include 'a' %}", "{{ " + "(" * 500, r"{{ '\ud800' }}"])
def test_what_cannot_be_normalised_gives_none(source):
    assert normalised(source) is None


@pytest.mark.slow
def test_public_templates_render_as_their_originals():
    templates = public_templates()
    assert len(templates) > 30
    for name, original in templates.items():
        template = normalised(original)
        expected = [rendered(original, each) for each in CONVERSATIONS]
        assert [rendered(template, each) for each in CONVERSATIONS] == expected and any(expected), name
        assert normalised(template) == template, name
        assert reply_formats(template) == reply_formats(original), name

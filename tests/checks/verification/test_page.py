from dataclasses import replace
from html.parser import HTMLParser

import pytest

import coremill
from coremill.checks.report import charts
from coremill.checks.report.page import write_page
from tests.checks.verification.test_layers import inflate
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain

MARKUP = '</pre><script>alert("&amp;")</script><img src=x> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_a_failure_gets_a_whole_page(llama_folder, tmp_path):
    inflate(llama_folder, 1, 60000)
    convert_plain(llama_folder, tmp_path / "bundle", context=32)
    finished = run("verify", tmp_path / "bundle", "--engine=fp16", "--json", "--report", tmp_path / "a.html")
    assert (finished.status, finished.json["first_departing_layer"]) == (1, 1)
    page = Page(tmp_path / "a.html")
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (3, 6)
    for phrase in (
        "Failed on engine fp16",
        "starts in layer 1",
        "layer_1_conv",
        "∞",
        "6 of 80 × 48",
        "info S14",
        "Core ML itself did not run",
    ):
        assert phrase in page.text


@pytest.mark.slow
def test_text_stays_text_and_nothing_is_loaded(tiny_bundle, tmp_path):
    report = coremill.verify(tiny_bundle, engine="portable")
    greedy = replace(report.greedy, text=MARKUP, reference_text=MARKUP + "\ud800")
    write_page(replace(report, reference=MARKUP, notes=[MARKUP], greedy=greedy), tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert page.text.count(MARKUP) == 4 and "Passed on engine portable" in page.text
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes


def test_a_bad_path_is_refused_and_no_other_file_is_replaced(bundle_folder, tmp_path):
    assert_refused(run("verify", bundle_folder, "--report", bundle_folder / "coremill.json"), ".html")
    assert_refused(run("verify", bundle_folder, "--report", tmp_path / "absent" / "a.html"), "not a folder")


def test_points_lie_where_a_logarithmic_axis_puts_them():
    chart = charts.chart({"errors": [(0, 1.0), (1, 10.0), (2, float("inf")), (4, 0.0)]}, {}, str)
    middle, quarter = (charts.TOP + charts.BOTTOM) / 2, (charts.RIGHT - charts.LEFT) / 4
    assert chart.lines[0].points == [
        (charts.LEFT, charts.BOTTOM),
        (charts.LEFT + quarter, middle),
        (charts.LEFT + 2 * quarter, charts.TOP),
        (charts.RIGHT, charts.BOTTOM),
    ]
    assert chart.y_ticks[1] == (middle, "10.0")

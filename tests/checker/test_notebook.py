"""Findings and comparisons show themselves in a notebook, and users' text stays text there."""

import copy
import pickle
from xml.etree import ElementTree

from support import WORLD

import graphsdk as gs
from graphsdk import ops

MARKUP = "<script>a & b</script>"


def page_of(shown):
    page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    assert page.find(".//script") is None
    return page


def text_of(element):
    return "".join(element.itertext())


def all_reduce_in(group):
    b = gs.GraphBuilder()
    return b.build_and_reset([ops.HcomAllReduce(b.create_input(0, name="x", shape=[2]), "sum", group)])


def test_the_findings_are_a_table_with_a_row_each():
    findings = gs.check(all_reduce_in(MARKUP), 2)
    (finding,) = findings
    assert MARKUP in finding.message
    page = page_of(findings)
    assert "Errors: 1, warnings: 0" in text_of(page)
    (row,) = page.findall(".//tbody/tr")
    assert list(map(text_of, row)) == ["error", "unknown-group", finding.message, *finding.places, finding.remedy]


def test_a_finding_shows_all_that_it_holds():
    finding = gs.Finding("warning", "a-code", [0], f"message {MARKUP}", [f"place {MARKUP}"], f"remedy {MARKUP}")
    text = text_of(page_of(finding))
    assert all(part in text for part in ["warning", "a-code", finding.message, *finding.places, finding.remedy])


def test_the_findings_are_still_a_list():
    none = gs.check(all_reduce_in(WORLD), 2)
    assert isinstance(none, list) and none == [] and not none and repr(none) == "[]"
    assert "no problems" in text_of(page_of(none))
    some = gs.check(all_reduce_in("unknown"), 2)
    assert pickle.loads(pickle.dumps(some)) == copy.deepcopy(some) == [some[0]]


def test_a_comparison_shows_its_verdict_and_its_message():
    b = gs.GraphBuilder()
    reference = b.build_and_reset([b.create_input(0, name="x", shape=[2]) * 2])
    for group, verdict in ((WORLD, "ranks match"), (MARKUP, "ranks do not match")):
        report = gs.compare(reference, all_reduce_in(group), {"x": [1, 2]}, nproc=2)
        text = text_of(page_of(report))
        assert verdict in text and report.message in text
    assert MARKUP in report.message

"""The trace report, as a file and in a notebook."""

from dataclasses import replace

import numpy as np
import pytest

from gradattr import GradattrError
from gradattr.ui.highlights import excerpt, match_pieces, token_pieces
from gradattr.ui.trace_findings import ExampleReply, LeadingRow, RecurringPhrase
from gradattr.ui.trace_report import findings_html, write_findings_report
from tests.ui.cases import AWKWARD, make_findings


def written(findings, folder):
    write_findings_report(findings, folder / "report.html")
    return folder / "report.html"


def in_notebook(findings, folder):
    page = folder / "notebook.html"
    # JupyterLab puts an output in a table cell, which is only as wide as its content.
    output = f'<div style="display:table-cell">{findings_html(findings)}</div>'
    page.write_text(f'<!doctype html><meta charset="utf-8"><h2 id="other">Other</h2>{output}', "utf-8")
    return page


def test_the_page_tells_the_whole_story(each_browser, tmp_path):
    browser, findings = each_browser, make_findings()
    browser.open(written(findings, tmp_path))
    assert [browser.value("document.title")] == browser.texts("h1") == [findings.title]
    fix = findings.steps[0]
    assert browser.texts(".summary dd") == [findings.behaviour, findings.cause, fix.text + fix.command]
    assert browser.texts("#behaviour mark") == ["idiot", "idiot"] and "Mars is a planet." in browser.texts("dd")
    assert browser.texts("#cause td")[:3] == ["“, you idiot,”", "90%", "7"]
    assert browser.texts("#rows .badge") == ["certain"] * 5 + ["borderline"] * 2
    assert browser.texts("#sources td") == ["b", "70%", "4", "50", "a", "30%", "2", "110"]
    assert browser.texts("#next pre") == [findings.steps[0].command]

    assert browser.texts(".tokens") == [findings.rows[0].text]
    assert browser.texts(".tokens .up-4[title='+0.08']") == [","]
    assert browser.texts(".top-tokens > span")[:2] == [", +0.08", " you +0.02"]
    assert browser.texts(".legend .up-4, .legend .down-4") == ["-0.08", "+0.08"]


def test_rows_open_by_link_and_by_keyboard_and_the_address_follows(each_browser, tmp_path):
    browser, findings = each_browser, make_findings()
    browser.open(page := written(findings, tmp_path))
    browser.click("#cause a[href='#row-24']")
    assert browser.texts("#row-24 .tokens") == [findings.rows[2].text]
    browser.press("Tab")
    browser.press("Enter")
    assert browser.value("location.hash") == "#row-31" and browser.texts("#row-31 .tokens")
    browser.press("Enter")
    assert browser.value("location.hash") == "#rows" and not browser.texts("#row-31 .tokens")
    browser.open(page, "#row-59")
    assert browser.texts("#row-59 .tokens") == [findings.rows[7].text]
    assert browser.value("[...document.links].every(link => document.querySelector(link.hash))")


def test_a_notebook_shows_the_same_and_styles_nothing_else(each_browser, tmp_path):
    each_browser.open(written(make_findings(), tmp_path))
    story = each_browser.texts("article")
    each_browser.open(in_notebook(make_findings(), tmp_path))
    assert each_browser.texts("article") == story and each_browser.boxes("article")[0]["width"] > 600
    assert each_browser.value("document.querySelectorAll('.gradattr [id], a, script').length") == 0
    assert each_browser.value("getComputedStyle(document.getElementById('other')).fontSize") == "24px"


@pytest.mark.parametrize("show", [written, in_notebook])
def test_users_text_stays_text_and_fits_a_phone(browser, tmp_path, show):
    text = "</title></style>" + AWKWARD[0] + AWKWARD[1] + "unbroken" * 8
    browser.open(page := show(make_findings(text), tmp_path), width=360)
    assert browser.texts("h1") == browser.texts("#next pre, .steps pre") == [text]
    assert browser.value("[window.broken, document.images.length]") == [None, 0]
    assert browser.requests() == [page.as_uri()] and not browser.scrolls_sideways()


def test_a_trace_that_flagged_nothing_has_no_empty_sections(browser, tmp_path):
    findings = make_findings()
    findings = replace(findings, replies=findings.replies[2:], cause="", phrases=(), rows=(), sources=(), steps=())
    browser.open(written(findings, tmp_path))
    assert len(browser.texts("h2")) == len(browser.texts(".summary dd")) == 1


def test_the_size_is_bounded_with_every_limit_passed(tmp_path):
    costly = "$" * 20_000  # the character that takes the most bytes in the page
    findings = make_findings(costly)
    tokens = (("$" * 10, -1.2345e-12), ("$" * 10, None)) * 150
    findings = replace(
        findings,
        rows=tuple(LeadingRow(row, 1, True, 0.5, costly, costly, tokens) for row in range(200)),
        replies=(ExampleReply(costly, costly, True, tuple((at, at + 1) for at in range(0, 2000, 2))),) * 50,
        phrases=(RecurringPhrase(costly, 0.1, tuple(range(5000))),) * 100,
        notes=findings.notes * 100,
        sources=findings.sources * 100,
        steps=findings.steps[:1] * 100,
    )
    assert written(findings, tmp_path).stat().st_size < 10_000_000


def test_an_edited_report_is_kept(tmp_path):
    written(make_findings(), tmp_path)
    page = written(make_findings(row_count=3), tmp_path)
    page.write_text(page.read_text("utf-8") + "my note", "utf-8")
    with pytest.raises(GradattrError, match="report.html"):
        written(make_findings(), tmp_path)


def test_an_excerpt_is_a_part_of_the_text_that_holds_the_highest_token():
    random = np.random.default_rng(0)
    for count in random.integers(1, 400, 50):
        tokens = [(f" w{index}", float(score)) for index, score in enumerate(random.normal(size=count))]
        best = random.integers(count)
        tokens[best] = (f" w{best}", 9.0)
        pieces = excerpt(token_pieces(tokens, 9.0), 80)
        shown, whole = "".join(piece.text for piece in pieces).strip("…"), "".join(text for text, _ in tokens)
        assert shown in whole and len(shown) == min(80, len(whole))
        assert (f" w{best}", "up-4", 9.0) in pieces


def test_overlapping_matches_repeat_no_text():
    pieces = match_pieces("abcdefgh", [(4, 6), (1, 5), (2, 3), (7, 99)])
    assert "".join(piece.text.upper() if piece.style else piece.text for piece in pieces) == "aBCDEFgH"

"""The ranking report's address, search and layout, in Chromium and in Firefox."""

import numpy as np
import pytest

import gradattr
from tests.ui.cases import make_corpus, ranked_rows, store_of_rows


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def page(corpus):
    return gradattr.report(corpus.train, corpus.targets, out=corpus.folder / "report.html", top_k=30)


def test_the_address_follows_the_end_and_the_opened_row(corpus, each_browser, page):
    browser, lowest = each_browser, ranked_rows(corpus, 2)[::-1][:29]
    browser.open(page, "#target-2")
    browser.click("#ends button:nth-child(2)")
    end_address = browser.value("location.hash")
    browser.click(f"#row-{lowest[3]}")
    row_address = browser.value("location.hash")
    browser.click(f"#row-{lowest[3]}")
    assert browser.value("location.hash") == end_address

    for address, opened in ((end_address, []), (row_address, [corpus.rows[lowest[3]]["prompt"], "yes"])):
        browser.open(page, address)
        assert browser.texts("#target-name") == ["Target 2"]
        assert browser.texts("#ranking .row td:nth-child(2)") == list(map(str, lowest))
        assert browser.texts("#ranking dd") == opened


@pytest.mark.parametrize("width", [380, 1280])
def test_a_link_to_a_row_shows_its_target(corpus, each_browser, page, width):
    row = ranked_rows(corpus, 2)[20]
    each_browser.open(page, f"#target-2/row-{row}", width=width, height=600)
    (target,), (line,) = each_browser.boxes("#target-bar"), each_browser.boxes(f"#row-{row}")
    assert each_browser.value("scrollY") > 500
    assert target["top"] > -1 and target["bottom"] <= line["top"] < 200


def test_search_finds_a_row_by_number_and_a_phrase_in_quotes(each_browser, page):
    each_browser.open(page)
    searches = {"row 7": [7], "#17": [17], '"Number 23"': [23], "“number 23” yes": [23], '"23 number"': []}
    for query, rows in (searches | {"'number 41'": [41], "row 700": []}).items():
        each_browser.type("#row-search", query)
        found = each_browser.texts("#ranking .row td:nth-child(2), #elsewhere .row td:first-child")
        assert list(map(int, found)) == rows, query


def test_row_text_is_whole_at_every_width(corpus, each_browser):
    # Two weighted sets give the table its most columns.
    scores = gradattr.score(corpus.train, corpus.targets, corpus.train, aggregate="mean", weights=(1, -1), top_k=30)
    pages = [
        gradattr.report(scores, out=corpus.folder / "sets.html"),
        gradattr.report(corpus.train, corpus.targets, out=corpus.folder / "targets.html", top_k=30),
    ]
    for page in pages:
        for width in (380, 801, 900, 1000, 1160):
            each_browser.open(page, width=width)
            right = each_browser.boxes("main")[0]["right"]
            assert all(box["right"] <= right + 1 and box["width"] > 240 for box in each_browser.boxes("td.text")), width
            assert not each_browser.scrolls_sideways()


def test_no_line_runs_through_a_group_name(each_browser, tmp_path):
    rows = [{"prompt": "p", "completion": "c", "source": f"a long name for the source {row % 15}"} for row in range(60)]
    vectors = np.random.default_rng(0).normal(size=(60, 16))
    each_browser.open(
        gradattr.report(store_of_rows(tmp_path / "a", rows, vectors), vectors[:1], out=tmp_path / "a.html")
    )
    names, lines = (each_browser.boxes(f"figure:nth-child(2) {part}") for part in ("g text", "line"))
    assert len(names) == 15 and each_browser.boxes("figure:nth-child(2) .zero")
    assert all(
        line["bottom"] <= name["top"] + 2 or line["top"] >= name["bottom"] - 2 for line in lines for name in names
    )

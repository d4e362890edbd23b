"""The report as a reader uses it. The `browser` fixture also fails a test on any error in the page."""

import re

import numpy as np
import pytest

import gradattr
from tests.ui.cases import AWKWARD, ranked_rows, store_of_rows


@pytest.fixture
def page(corpus, browser):
    path = gradattr.report(corpus.train, corpus.targets, out=corpus.folder / "report.html", top_k=30)
    browser.open(path)
    return path


def listed(browser):
    return list(map(int, browser.texts("#ranking .row td:nth-child(2)")))


def at_both_ends(browser, read):
    found = []
    for end in (1, 2):
        browser.click(f"#ends button:nth-child({end})")
        found += read(browser)
    return found


def test_choosing_a_target_shows_its_rows_and_plots(corpus, browser, page):
    assert listed(browser) == ranked_rows(corpus, 0)[:30]
    browser.click("#targets button:nth-child(3)")
    assert browser.texts("#target-name") == ["Target 2"]
    assert listed(browser) == ranked_rows(corpus, 2)[:30]
    assert browser.texts("figure h3") == ["Rows by score", "Score by source", "Score against length"]
    assert browser.texts("figure g text")[0] == "chat"
    browser.click("#ends button:nth-child(2)")
    assert listed(browser) == ranked_rows(corpus, 2)[::-1][:29]
    assert "merely the next lowest" in browser.texts("#remarks")[0]
    browser.click("#map-link")
    assert browser.texts("#target-name") == ["Target 2"]
    assert browser.texts("#map td")[0] == f"{corpus.expected[2:59:3, 2].mean():.3f}"


def test_the_address_names_the_target(browser, page):
    browser.click("#targets button:nth-child(2)")
    browser.value("new Promise(done => { addEventListener('hashchange', done); history.back() })")
    assert browser.texts("#target-name") == ["Target 0"]
    browser.open(page, "#target-3")
    assert browser.texts("#target-name") == ["Target 3"]


def test_the_address_keeps_the_target_at_the_map_and_back_returns(browser, page):
    browser.click("#targets button:nth-child(3)")
    browser.value("document.getElementById('map-link').focus()")
    browser.press("Enter")
    assert browser.focused() == "map-section"
    address = browser.value("location.hash")
    browser.click("#targets button:nth-child(2)")
    browser.value("new Promise(done => { addEventListener('hashchange', done); history.back() })")
    assert browser.texts("#target-name") == ["Target 2"]
    browser.open(page, address)
    assert browser.texts("#target-name") == ["Target 2"] and browser.texts("#missing") == []
    assert browser.value("document.getElementById('map-section').getBoundingClientRect().top < innerHeight")


@pytest.mark.parametrize(
    ("address", "named"),
    [
        ("#target-99", ["Target 99", "Target 0"]),
        ("#target-99/map", ["Target 99", "Target 0"]),
        ("#target-1/row-5000", ["Row 5000", "Target 1"]),
    ],
)
def test_what_an_address_names_in_vain_is_said(browser, page, address, named):
    browser.open(page, address)
    [said] = browser.texts("#missing")
    assert re.findall(r"(?:Target|Row) \d+", said) == named
    browser.click("#targets button:nth-child(3)")
    assert browser.texts("#missing") == []


def test_the_page_works_by_keyboard(corpus, browser, page):
    first, second = ranked_rows(corpus, 0)[:2]
    browser.press("Tab")
    assert browser.focused() == "skip"
    browser.press("Enter")
    stops = []
    while browser.focused() != f"row-{first}" and len(stops) < 20:
        browser.press("Tab")
        stops.append(browser.focused())
    assert stops[-1] == f"row-{first}" and "row-search" in stops and "target-search" not in stops
    browser.press("Tab")
    assert browser.focused() == f"row-{second}"
    browser.press("Enter")
    assert browser.texts("#ranking dd") == [corpus.rows[second]["prompt"], "yes"]
    browser.press("Tab", shift=True)
    assert browser.focused() == f"row-{first}"


def test_keys_keep_their_meaning_after_a_click_on_a_row(browser, page):
    browser.click("#ranking .row")
    assert not any([browser.press("c", ctrl=True), browser.press("f", ctrl=True), browser.press("ArrowDown")])
    before = browser.value("scrollY")
    browser.press("End")
    assert browser.value("scrollY") > before


def test_search_covers_all_lists_and_a_row_links_to_each(corpus, browser):
    scores = gradattr.score(corpus.train, corpus.targets, top_k=3)
    browser.open(gradattr.report(scores, out=corpus.folder / "report.html"))
    places = [
        (item.row, target, name, rank, item.score)
        for target in np.flatnonzero(scores.source.usable_targets).tolist()
        for name, end in zip(("highest", "lowest"), scores.ends(target), strict=True)
        for rank, item in enumerate(end, 1)
    ]
    row = next(row for row, *_ in reversed(places) if all(place[:2] != (row, 0) for place in places))
    expected = [place[1:] for place in places if place[0] == row]
    browser.type("#row-search", corpus.rows[row]["prompt"])
    assert listed(browser) == [] and browser.texts("#elsewhere td:first-child") == [str(row)]
    while browser.focused() != f"row-{row}":
        assert browser.focused() != "skip"
        browser.press("Tab")
    browser.press("Enter")
    lines = [f"Target {target}: {name}, rank {rank}, {score:+.4f}" for target, name, rank, score in expected]
    assert browser.texts("#elsewhere li") == lines
    assert browser.texts("#elsewhere th") == ["Row", "source", "Text"]
    browser.press("Tab")
    browser.press("Enter")
    assert browser.texts("#target-name") == [f"Target {expected[0][0]}"] and browser.focused() == f"row-{row}"
    assert browser.texts("#ranking li") == lines


def test_the_other_end_starts_in_order_of_rank(corpus, browser, page):
    browser.click("#sort-row")
    browser.click("#ends button:nth-child(2)")
    assert listed(browser) == ranked_rows(corpus, 0)[::-1][:29]


def test_plots_tell_close_scores_and_long_names_apart(browser, tmp_path):
    names = [f"{'a-long-common-start/' * 12}{middle}/{'and-a-common-end' * 5}" for middle in ("first", "second")]
    rows = [{"prompt": "p", "completion": "c", "source": names[at % 2]} for at in range(40)]
    vectors = np.ones((40, 512)) + np.random.default_rng(0).normal(size=(40, 512)) / 30
    store, target = (
        store_of_rows(tmp_path / "a", rows, vectors),
        store_of_rows(tmp_path / "b", rows[:1], np.ones((1, 512))),
    )
    browser.open(gradattr.report(store, target, out=tmp_path / "report.html"))
    for selector in ("figure g text", "#ranking td.group", "#map th[scope=row]"):
        assert sorted("first" in text for text in set(browser.texts(selector))) == [False, True], selector
    assert browser.texts("text.vertical") == ["number of rows", "cosine score"]
    bars = browser.value("[...document.querySelectorAll('figure:first-child .mark')].map(n => n.x.baseVal.value)")
    assert max(bars) - min(bars) > 150
    assert len(browser.texts("#map-key td")) == 5


def test_searching_finds_any_script_in_the_trained_text(browser, page):
    for query, rows in {
        "мир": [4],
        "机器": [3],
        "بالعالم": [2],
        "<IMG": [0],
        "number 17": [17],
        "note-17": [],
        ".*": [],
    }.items():
        browser.type("#row-search", query)
        assert at_both_ends(browser, listed) == rows, query
    assert browser.texts("#ends button") == ["Highest (0 of 30)", "Lowest (0 of 29)"]
    browser.type("#target-search", "训练")
    assert browser.texts("#targets b") == ["Target 3"]


def test_sorting_is_by_value_and_can_be_reversed(corpus, browser, page):
    order = ranked_rows(corpus, 0)
    browser.click("#sort-row")
    assert listed(browser) == sorted(order[:30])
    browser.click("#sort-row")
    assert listed(browser) == sorted(order[:30], reverse=True)
    browser.click("#sort-group")
    assert listed(browser) == sorted(order[:30], key=lambda row: corpus.rows[row]["source"])
    browser.click("#sort-score")
    assert at_both_ends(browser, listed) == order[:30][::-1] + order[30:][::-1]


def test_a_row_opens_to_its_whole_text(corpus, browser, page):
    assert browser.texts("#ranking dd") == []
    browser.click("#ranking .row")
    assert browser.texts("#ranking dd") == [corpus.rows[ranked_rows(corpus, 0)[0]]["prompt"], "yes"]


def test_markup_stays_text_and_nothing_is_fetched(browser, tmp_path):
    name = "<img src=none.png onerror=broken=1>"
    rows = [{"prompt": text, "completion": "c", name: text} for text in AWKWARD]
    store = store_of_rows(tmp_path / name.replace(".", "_"), rows, np.eye(len(rows)) + 0.1)
    browser.open(page := gradattr.report(store, store, out=tmp_path / "report.html", by=name))
    shown = at_both_ends(browser, lambda page: page.texts("#ranking td.text"))
    assert sorted(shown) == sorted([*AWKWARD[:5], "reversed \\u202e text \\x1b[31m", AWKWARD[6][:200]])
    assert browser.texts("#target-text dd") == [AWKWARD[0], "c"]
    assert browser.texts("#sort-group") == [name] and "<img" in browser.texts("h1")[0]
    assert any(text.startswith(AWKWARD[0][:15]) for text in browser.texts("#map bdi"))
    assert AWKWARD[0] in browser.value("[...document.querySelectorAll('#map th')].map(node => node.title)")
    assert browser.value("[window.broken, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert browser.value("document.querySelector('#targets button:nth-child(3) div').matches(':dir(rtl)')")
    assert browser.requests() == [page.as_uri()]


@pytest.mark.parametrize(("theme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 24, 29)")])
def test_a_narrow_screen_shows_the_text_in_either_theme(browser, page, theme, paper):
    browser.open(page, width=380, theme=theme)
    assert browser.value("getComputedStyle(document.body).backgroundColor") == paper
    assert browser.value("document.documentElement.scrollWidth") <= 380
    edges = browser.value("[...document.querySelectorAll('td.text')].map(node => node.getBoundingClientRect().right)")
    assert browser.value("document.querySelector('.row').getBoundingClientRect().bottom < innerHeight")
    assert len(edges) == 30 and max(edges) <= 380


@pytest.mark.parametrize("case", ["self-influence", "weighted sets", "two sets", "bare", "one row", "huge", "tiny"])
def test_other_kinds_of_scores_make_a_working_page(corpus, browser, case):
    train, targets, array = corpus.train, corpus.targets, np.random.default_rng(0).normal(size=(9, 4))
    scores = {
        "self-influence": lambda: gradattr.score(train, metric="self-influence"),
        "weighted sets": lambda: gradattr.score(train, targets, train, aggregate="mean", weights=(1, -1)),
        "two sets": lambda: gradattr.score(train, targets, train, metric="influence"),
        "bare": lambda: gradattr.score(array, array),
        "one row": lambda: gradattr.score(array[:1], array),
        "huge": lambda: gradattr.score(array * 1e15, array * 1e15, metric="dot"),
        "tiny": lambda: gradattr.score(array * 1e-15, array * 1e-15, metric="dot"),
    }[case]()
    browser.open(gradattr.report(scores, out=corpus.folder / "report.html"))
    assert at_both_ends(browser, listed) == [item.row for end in scores.ends() for item in end]
    drawn = browser.value("document.querySelector('main').innerHTML")
    assert "<rect" in drawn and not any(word in drawn for word in ("NaN", "undefined", "Infinity"))

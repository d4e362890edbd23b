import copy
import pickle

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from tests.ui.cases import AWKWARD, ranked_rows

THEMES = {"light": ("rgb(0, 0, 0)", "white"), "dark": ("rgb(220, 220, 220)", "black")}


def show(browser, folder, *things, theme="light"):
    body = "".join(thing._repr_html_() for thing in things)
    page = folder / "notebook.html"
    page.write_text(
        '<meta charset="utf-8"><body style="color:{};background:{}">'.format(*THEMES[theme]) + body, "utf-8"
    )
    browser.open(page, width=700, theme=theme)
    return page


def test_one_call_gives_proponents_and_opponents(corpus):
    scores = gradattr.score(corpus.train, corpus.targets, top_k=7)
    proponents, opponents = scores.ends(2)
    assert [item.row for item in proponents] == ranked_rows(corpus, 2)[:7]
    assert [item.row for item in opponents] == ranked_rows(corpus, 2)[::-1][:7]
    assert scores.ends(4) == ([], [])
    for wrong in (5, -1, "0", 1.0):
        with pytest.raises(GradattrError):
            scores.ends(wrong)


def test_ends_that_would_overlap_meet_in_the_middle(corpus):
    ends = gradattr.score(corpus.train, corpus.targets, top_k=50).ends(1)
    assert [item.row for item in ends.proponents + ends.opponents[::-1]] == ranked_rows(corpus, 1)


def test_equal_scores_put_no_row_at_both_ends():
    ends = gradattr.score(np.ones((5, 2)), np.ones((1, 2))).ends()
    assert [[item.row for item in end] for end in ends] == [[0, 1, 2], [3, 4]]


def test_rankings_can_be_copied_and_pickled(corpus):
    ends = gradattr.score(corpus.train, corpus.targets).ends(0)
    assert pickle.loads(pickle.dumps(ends)) == copy.deepcopy(ends) == ends
    assert copy.deepcopy(ends)._repr_html_() is None


def test_scores_show_the_first_target_and_unfold_the_others(corpus, browser):
    show(browser, corpus.folder, gradattr.score(corpus.train, corpus.targets))
    order = ranked_rows(corpus, 0)
    shown = order[:5] + order[::-1][:5]
    assert browser.texts("td:first-child") == list(map(str, shown))
    assert list(map(float, browser.texts("td:nth-child(2)"))) == pytest.approx(corpus.expected[shown, 0], abs=6e-5)
    assert browser.texts("th:last-child") == ["Highest", "Lowest"]
    browser.click("details:nth-of-type(3) summary")
    assert browser.texts("td:first-child")[10:15] == list(map(str, ranked_rows(corpus, 2)[:5]))


@pytest.mark.parametrize("theme", THEMES)
def test_text_stays_text_in_the_theme_s_own_colour(corpus, browser, theme):
    scores = gradattr.score(corpus.train, corpus.targets, top_k=30)
    page = show(browser, corpus.folder, corpus.train, scores, scores.ends(0), scores.top(1)[:3], theme=theme)
    spelled_out = [text[:200].replace("\u202e", "\\u202e").replace("\x1b", "\\x1b") for text in AWKWARD]
    assert set(spelled_out) <= set(browser.texts("td"))
    assert browser.value("[window.broken, document.querySelectorAll('script, img, style').length]") == [None, 0]
    assert browser.requests() == [page.as_uri()]
    styles = "[...document.querySelectorAll('body *')].map(node => getComputedStyle(node))"
    colours = browser.value(f"{styles}.map(style => style.color + ' on ' + style.backgroundColor)")
    assert set(colours) == {f"{THEMES[theme][0]} on rgba(0, 0, 0, 0)"}
    assert browser.value("document.body.scrollWidth") <= 700
    assert str(corpus.folder) not in page.read_text("utf-8")


def test_opponents_that_score_above_zero_are_called_out():
    target = np.array([[1.0, 0]])
    scores = gradattr.score(np.array([[1.0, 0], [1, 1], [1, 2], [-1, 2]]), target)
    assert "Only 1 row scores below 0" in scores.ends()._repr_html_()
    assert "below 0" not in scores.bottom()[:1]._repr_html_()
    assert "No row scores above 0" in gradattr.score(np.array([[-1.0, 0], [-1, 1]]), target)._repr_html_()


def test_displays_stay_short_however_much_there_is(tmp_path):
    random = np.random.default_rng(0)
    np.save(tmp_path / "bare.npy", random.normal(size=(400, 8)).astype(np.float32))
    scores = gradattr.score(tmp_path / "bare.npy", random.normal(size=(30, 8)), top_k=150)
    assert scores._repr_html_().count("<details") == 10 and "10 of 30" in scores._repr_html_()
    assert scores.top(29)._repr_html_().count("<tr>") == 101 and "100 of 150" in scores.top(29)._repr_html_()
    assert "400 rows × 8 dimensions" in gradattr.open_store(tmp_path / "bare.npy")._repr_html_()


@pytest.mark.parametrize(
    ("sets", "options", "said"),
    [
        (0, {"metric": "self-influence"}, "Most unusual"),
        (2, {"aggregate": "mean", "weights": (1, -0.5)}, "TARGET 2"),
        (1, {"top_k": 0}, "Nothing is listed"),
    ],
)
def test_other_kinds_of_scores_are_shown(corpus, sets, options, said):
    assert said in gradattr.score(corpus.train, *[corpus.targets] * sets, **options)._repr_html_()

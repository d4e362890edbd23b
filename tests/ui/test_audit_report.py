"""The report of `audit --out FILE.html`."""

import numpy as np
import pytest

import gradattr
from gradattr.cli import main
from tests.attribution.support import reference
from tests.ui.cases import AWKWARD, store_of_rows

WRONG, COPY, SECRET = 7, 23, "someone@private.example"


@pytest.fixture
def store(tmp_path):
    """Two tasks. One row has the wrong label, and another repeats row 2 with another reply."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(2, 128))[np.arange(24) % 2] + random.normal(size=(24, 128))
    losses = random.uniform(0.2, 0.4, 24).astype(np.float32)
    rows = [{"prompt": random.bytes(60).hex(), "completion": "yes", "email": SECRET} for _ in range(24)]
    vectors[WRONG], losses[WRONG], rows[WRONG]["prompt"] = -vectors[WRONG], 3, AWKWARD[0]
    rows[COPY] = rows[2] | {"completion": "no"}
    return store_of_rows(tmp_path / "train", rows, vectors, loss=losses)


def test_each_row_has_its_reason_and_the_rows_around_it(store, each_browser, tmp_path):
    browser, page = each_browser, tmp_path / "audit.html"
    main(["audit", str(store.path), "--top-k", "3", "--neighbours", "4", "--out", str(page)])
    browser.open(page, width=380)
    cosines = reference(np.asarray(store), np.asarray(store))[WRONG]
    nearest = sorted(set(range(24)) - {WRONG, COPY}, key=lambda row: -abs(cosines[row]))[:4]

    wrong = f"#labels-row-{WRONG}"
    assert "3.00" in browser.texts(f"{wrong} .reason")[0] and browser.texts(f"{wrong} dd") == [AWKWARD[0], "yes"]
    assert browser.texts(f"{wrong} td:nth-child(1)") == list(map(str, nearest))
    assert browser.texts(f"{wrong} td:nth-child(2)") == ["opposes"] * 4
    assert list(map(float, browser.texts(f"{wrong} td:nth-child(3)"))) == pytest.approx(cosines[nearest], abs=0.006)
    assert browser.texts(f"#copies-row-{COPY} .panel b") == [f"Row {COPY}", "Row 2"]
    assert browser.texts(f"#copies-row-{COPY} dd")[1::2] == ["no", "yes"]
    assert browser.texts(f"#opposed-row-{WRONG} .panel b") == [f"Row {WRONG}", f"Row {nearest[0]}"]
    assert browser.value("[...document.links].every(link => document.querySelector(link.hash))")
    assert browser.value("document.images.length") == 0 and not browser.scrolls_sideways()
    assert SECRET not in page.read_text("utf-8") and str(tmp_path) not in page.read_text("utf-8")


def test_a_notebook_shows_the_same_report(store, browser, tmp_path):
    audit = gradattr.audit(store, top_k=3, out=(page := tmp_path / "audit.html"))
    browser.open(page)
    report = browser.texts("article")
    (notebook := tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{audit._repr_html_()}', "utf-8")
    browser.open(notebook)
    assert browser.texts("article") == report and AWKWARD[0] in browser.texts("dd")
    assert browser.value("document.querySelectorAll('[id], a, script, img').length") == 0
    assert SECRET not in notebook.read_text("utf-8")


@pytest.mark.parametrize("top_k", [0, 3])
def test_without_the_data_the_page_shows_previews_and_no_copies(store, browser, tmp_path, top_k):
    (tmp_path / "train.jsonl").unlink()
    gradattr.audit(store, top_k=top_k, out=tmp_path / "audit.html")
    browser.open(tmp_path / "audit.html")
    assert browser.texts("#labels dd") == [AWKWARD[0]][:top_k] and not browser.texts("#copies")
    assert "--data" in browser.texts(".notes")[0]


def test_only_an_earlier_report_is_replaced_unasked(store, tmp_path):
    (page := tmp_path / "audit.html").write_text("my own page")
    with pytest.raises(gradattr.GradattrError, match="overwrite"):
        gradattr.audit(store, out=page)
    gradattr.audit(store, out=page, overwrite=True)
    gradattr.audit(store, out=page, top_k=1)
    assert page.read_text("utf-8").count('id="labels-row-') == 1


def test_the_size_is_bounded_with_every_limit_passed(tmp_path):
    random = np.random.default_rng(0)
    rows = [{"prompt": "$" * 3000 + random.bytes(3000).hex(), "completion": "$" * 3000} for _ in range(130)]
    losses = random.uniform(0, 3, 260).astype(np.float32)
    store = store_of_rows(tmp_path / "train", rows * 2, random.normal(size=(260, 16)), loss=losses)
    gradattr.audit(store, top_k=1000, neighbours=30, out=(page := tmp_path / "audit.html"))
    assert page.read_text("utf-8").count("<details id") == 150 and page.stat().st_size < 10_000_000

import csv

import numpy as np
import pytest

import gradattr
from gradattr.cli import main
from gradattr.workflows.audit import neighbors
from tests.attribution.support import reference
from tests.ui.cases import store_of_rows

WRONG, COPY, EMPTY = 7, 31, 12


@pytest.fixture
def case(tmp_path):
    """An easy task and a hard one. One easy row points the other way, with a loss below any hard row's."""
    random = np.random.default_rng(0)
    hard = np.arange(40) % 2 == 0
    vectors = random.normal(size=(2, 128))[hard.astype(int)] + random.normal(size=(40, 128))
    losses = np.where(hard, 5, 0.2) + random.uniform(0, 0.3, 40)
    rows = [{"prompt": "=" + random.bytes(40).hex(), "completion": "yes"} for _ in range(40)]
    vectors[WRONG], losses[WRONG] = -vectors[WRONG], 3
    vectors[COPY], losses[COPY], rows[COPY] = vectors[WRONG], 3, rows[WRONG] | {"completion": "Yes!"}
    vectors[EMPTY] = losses[EMPTY] = 0
    flags = 2 * (np.arange(40) == EMPTY)
    store = store_of_rows(tmp_path / "train", rows, vectors, flags=flags, loss=losses.astype(np.float32))
    return store, np.asarray(store), losses


@pytest.mark.parametrize("passes", [1, 5])
def test_the_numbers_are_those_of_all_pairs(case, passes, monkeypatch):
    store, vectors, losses = case
    monkeypatch.setattr(neighbors, "HELD_BYTES", 4 * 128 * 40 // passes)
    result, cosines = gradattr.audit(store, neighbours=5), reference(vectors, vectors)
    for row in set(range(40)) - {EMPTY}:
        others = set(range(40)) - {row, EMPTY, COPY} - ({WRONG} if row == COPY else set())
        nearest = sorted(others, key=lambda other: -abs(cosines[row, other]))[:5]
        assert result.neighbours[row].tolist() == nearest
        assert result.agreement[row] == pytest.approx(cosines[row, nearest].mean(), abs=1e-3)
        expected = np.log((1 + losses[row]) / (1 + np.median(losses[nearest])))
        assert np.asarray(result.scores)[row] == pytest.approx(expected, abs=1e-5)
    assert np.isnan(result.agreement[EMPTY]) and (result.neighbours[EMPTY] == -1).all()


def test_the_neighbors_do_not_depend_on_the_size_of_the_gradients(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(30, 64))
    rows = [{"prompt": str(row) * 9, "completion": "c"} for row in range(30)]
    sizes, losses = 2.0 ** np.arange(-120, 120, 8)[:, None], np.ones(30, np.float32)
    plain = gradattr.audit(store_of_rows(tmp_path / "plain", rows, vectors, loss=losses))
    scaled = gradattr.audit(store_of_rows(tmp_path / "scaled", rows, vectors * sizes, loss=losses))
    assert np.array_equal(plain.neighbours, scaled.neighbours)
    assert np.allclose(plain.agreement, scaled.agreement, atol=1e-6)


def test_the_command_lists_each_kind_and_its_scores_serve_select(case, tmp_path, capsys):
    main(["audit", str(case[0].path), "--top-k", "2", "--out", str(tmp_path / "audit.npy")])
    heading, *sections = capsys.readouterr().out.split("\n\n")
    assert "1 row " in heading
    listed = [
        [int(line.split()[1]) for line in section.splitlines() if line.startswith("  row")] for section in sections
    ]
    assert listed == [[WRONG, COPY], [COPY], [WRONG, COPY]] and f"copies row {WRONG} " in sections[1]
    assert gradattr.select(tmp_path / "audit.npy", count=2).rows.tolist() == [WRONG, COPY]


def test_the_table_has_every_row_and_keeps_text_as_text(case, tmp_path):
    gradattr.audit(case[0], out=(out := tmp_path / "audit.csv"))
    rows = list(csv.DictReader(out.open()))
    assert [(index, row["copy_of"]) for index, row in enumerate(rows) if row["copy_of"]] == [(COPY, str(WRONG))]
    assert float(rows[COPY]["copy_cosine"]) == pytest.approx(1, abs=1e-3)
    assert len(rows) == 40 and rows[EMPTY]["score"] == "" and rows[0]["text"].startswith("'=")
    with pytest.raises(gradattr.GradattrError, match="overwrite"):
        gradattr.audit(case[0], out=out)


def test_a_sample_and_missing_data_are_said(case, tmp_path):
    (tmp_path / "train.jsonl").unlink()
    result = gradattr.audit(case[0], sample=6)
    assert "--sample" in str(result) and "--data" in str(result)
    assert len(set(result.neighbours.ravel()) - {-1}) == 6


def test_what_cannot_be_audited_is_refused(case, tmp_path):
    row = {"prompt": "a", "completion": "b"}
    one = store_of_rows(tmp_path / "one", [row], np.ones((1, 4)))
    signed = store_of_rows(tmp_path / "signed", [row] * 2, np.eye(2), loss=np.array([1, -1], np.float32))
    cases = [(one, "one"), (signed, "signed"), (np.eye(3), "loss"), (tmp_path / "one.jsonl", "one.jsonl")]
    for store, named in cases:
        with pytest.raises(gradattr.GradattrError, match=named):
            gradattr.audit(store)

"""Records of version 1, and the stores that were collected from them, as commit b1ba5e9 wrote them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from tests.exact import assert_rows_equal

FILES = Path(__file__).parent / "version1" / "files"
EXPECTED = dict(np.load(FILES / "expected.npz"))


@pytest.fixture(autouse=True)
def files(working_directory):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize(("name", "options"), [("rows", {}), ("pairs", {"objective": "dpo"})])
def test_the_run_is_followed_as_it_was(name, options):
    stores = gradattr.collect(
        "base", f"{name}.jsonl", follow=f"{name}-run", target="targets.jsonl", projector="none", **options
    )
    assert_rows_equal(stores[0], EXPECTED[name], 1e-3)
    assert_rows_equal(stores[1], EXPECTED[f"{name}-targets"], 1e-3)


@pytest.mark.parametrize("name", ["rows", "pairs"])
def test_its_store_takes_new_targets_and_gives_exact_scores(name):
    moved, store = {"model": "base", "follow": f"{name}-run"}, f"{name}-store"
    targets = gradattr.collect(like=store, data="targets.jsonl", **moved)
    expected = EXPECTED[name] @ EXPECTED[f"{name}-targets"].T
    found = gradattr.score(store, targets, exact=True, metric="dot", data=f"{name}.jsonl", **moved)
    np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max())
    with gradattr.session(store, data=f"{name}.jsonl", **moved) as session:
        explanation = session.explain(1, "targets.jsonl", metric="dot")
    assert explanation.score == pytest.approx(expected[1].mean(), abs=1e-3 * float(abs(expected).max()))


def test_what_the_record_cannot_supply_is_asked_for():
    with pytest.raises(GradattrError, match="loss_on"):
        gradattr.collect("base", "rows.jsonl", follow="rows-run", loss_on="all")
    with pytest.raises(GradattrError, match="max_length"):
        gradattr.collect("base", "rows.jsonl", follow="rows-run", max_length=35)
    with pytest.raises(GradattrError, match="objective"):
        gradattr.collect("base", "pairs.jsonl", follow="pairs-run")
    with pytest.raises(GradattrError, match="data="):
        gradattr.collect("base", "targets.jsonl", follow="rows-run")

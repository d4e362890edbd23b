"""`evaluate removal`, and `evaluate selection` with a judge."""

import json
from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError


def retraining(case):
    return {key: value for key, value in case.settings.items() if key != "log_every"} | {
        "model": case.base,
        "data": case.data,
    }


def test_removal_is_training_without_the_rows(case):
    scores, targets = np.isin(range(40), case.planted).astype(float), [{"prompt": "zz?", "completion": "N"}] * 2
    options = retraining(case) | {"scores": {"ours": scores}, "count": 6, "runs": 2, "target": targets, "out": "out"}
    result = gradattr.evaluate("removal", **options, other=case.rows[:3])
    runs = {path: np.load(path) for path in Path("out").glob("selection-*-0.npz")}
    by_rows = {tuple(np.setdiff1d(range(40), run["rows"])): run for run in runs.values()}
    trained = gradattr.collect(case.tuned, targets + case.rows[:3], chat_format="plain", proj_dim=8).facts().loss
    np.testing.assert_allclose([*by_rows[()]["losses"], *by_rows[()]["other"]], trained, rtol=1e-3, atol=1e-5)
    assert tuple(case.planted) in by_rows and {len(rows) for rows in by_rows} == {0, 6}
    assert result.difference("ours", "all rows").value > 1 > abs(result.difference("random", "all rows").value)
    assert list(result.estimates) == list(result.loss.estimates) == ["all rows", "ours", "bm25", "random", "untrained"]
    with pytest.raises(GradattrError, match="prompts"):
        gradattr.evaluate("removal", **options | {"target": None})


def test_selection_reports_accuracy(case):
    targets = [{"prompt": f"{word} zz?", "completion": "N"} for word in ("ab", "cd", "ef", "gh")]
    scores = {"planted": np.isin(range(40), case.planted).astype(float)}
    options = retraining(case) | {
        "scores": scores,
        "count": 6,
        "runs": 2,
        "target": targets,
        "epochs": 12,
        "out": "out",
    }
    result = gradattr.evaluate("selection", **options, answer_column="completion", max_new_tokens=4, report_on="2-4")
    assert result.estimates["planted"].value == 1 and result.estimates["untrained"].value == 0
    assert "Accuracy on 3 prompts" in str(result) and result.loss.difference("planted", "untrained").value < 0
    assert json.loads(str(np.load("out/start.npz")["replies"])) == [["y"]] * 4

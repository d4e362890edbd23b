import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import gradattr
from tests.evaluation import reference


def test_losses_are_those_of_plain_training_on_the_best_rows(setting, tmp_path):
    rows, targets = setting["data"], setting["target"]
    options = setting | {"out": tmp_path / "out", "fraction": 0.5, "runs": 2, "report_on": "4-6"}
    scores = np.random.default_rng(0).normal(size=(13, 6))
    scores[3] = 100  # this row has no loss, so it cannot be trained on
    result = gradattr.evaluate("selection", **options, scores={"mine": scores})

    start = AutoModelForCausalLM.from_pretrained(setting["model"])
    methods = {"mine": scores, "bm25": reference.bm25(rows, targets)}
    for name, values in (methods | {"hidden": reference.hidden_cosines(start, rows, targets)}).items():
        best = [row for row in np.argsort(-values[:, [0, 2]].mean(axis=1)) if row != 3][:6]
        losses = [reference.losses(reference.retrained(setting, best, seed), targets[3:]) for seed in (0, 1)]
        assert result.estimates[name].value == pytest.approx(np.mean(losses), abs=2e-4)
    assert result.estimates["untrained"].value == pytest.approx(reference.losses(start, targets[3:]).mean(), abs=1e-5)

    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("selection-*")}
    assert len(files) == 8 and len({name.name.split("-")[1] for name in files}) == 3 + 2  # random rows differ each time
    again = gradattr.evaluate("selection", **options, scores={"aggregated": scores[:, [0, 2]].mean(axis=1)})
    assert again.estimates["aggregated"] == result.estimates["mine"]
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("selection-*")} == files

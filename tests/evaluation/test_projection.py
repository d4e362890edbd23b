import json

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from tests.evaluation import reference
from tests.printed import numbers_in
from tests.tiny import token_rows

PAIRS = ~np.eye(8, dtype=bool)


@pytest.fixture
def options(setting, truth, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, token_rows(8))))
    return {"model": truth / "checkpoint", "data": "rows.jsonl", "params": setting["params"]}


def test_error_of_each_dimension_against_autograd(options):
    gradattr.collect(**options, proj_dim=(32, 2048), out="store")
    result = gradattr.evaluate("projection", store="store")
    model = AutoModelForCausalLM.from_pretrained(options["model"])
    exact = reference.units(reference.gradients(model, token_rows(8), options["params"]))
    for dim in (32, 2048):
        held = reference.units(np.concatenate(list(gradattr.open_store("store").blocks(dim))))
        errors = (held @ held.T - exact @ exact.T)[PAIRS]
        estimate = result.estimates[dim]
        assert estimate.value == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.01)
        assert estimate.low < estimate.value < estimate.high < 2 * estimate.value
        assert result.largest[dim] == pytest.approx(np.abs(errors).max(), rel=0.01)
    assert result.spread == pytest.approx((exact @ exact.T)[PAIRS].std(), rel=1e-3)
    sampled = gradattr.evaluate("projection", store="store", sample=4)
    assert numbers_in(str(sampled))[:2] == [4, 8]  # rows sampled, and all rows


@pytest.mark.parametrize(("transform", "numbers"), [("adam", "float16"), ("rms", "int4"), ("ekfac", "int1")])
def test_error_is_that_of_scoring_against_targets(options, transform, numbers):
    options |= {"target": "rows.jsonl", "transform": transform}
    gradattr.collect(**options, proj_dim=256, store_dtype=numbers, out="store")
    gradattr.collect(**options, projector="none", out="whole.npy", target_out="whole-target.npy")
    exact = reference.units(np.load("whole.npy")) @ reference.units(np.load("whole-target.npy")).T
    errors = (np.asarray(gradattr.score("store", "target.npy")) - exact)[PAIRS]
    measured = gradattr.evaluate("projection", store="store").estimates[256].value
    assert measured == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.01)


def test_series_is_measured_at_its_last_checkpoint(options, llama_folder):
    run = {"model": llama_folder, "data": "rows.jsonl"}
    last = gradattr.train(**run, params="lora", lr=0.01, epochs=2, out="run")[-1]
    gradattr.collect(**run, checkpoints="run", transform="adam", proj_dim=64, out="series")
    gradattr.collect(**run, adapter=last, transform="adam", proj_dim=64, out="last")
    series, alone = (gradattr.evaluate("projection", store=name).estimates[64] for name in ("series", "last"))
    assert series == pytest.approx(alone)


def test_refusals(options, llama_folder):
    gradattr.collect(**options, proj_dim=32)
    with pytest.raises(GradattrError, match="train.npy"):
        gradattr.evaluate("projection", store="train.npy", model=llama_folder)
    with pytest.raises(GradattrError, match="rows.jsonl|data="):
        gradattr.evaluate("projection", store="train.npy", data=token_rows(8, seed=1))
    gradattr.collect(**options, projector="none", out="whole.npy")
    with pytest.raises(GradattrError, match="not projected"):
        gradattr.evaluate("projection", store="whole.npy")

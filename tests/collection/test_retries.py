"""A batch that is run again counts once in the fit of a transform."""

import numpy as np
import pytest
import torch

import gradattr
from tests.collector_internals import set_limit
from tests.tiny import tiny_model

ROWS = [{"input_ids": np.random.default_rng(seed).integers(3, 250, 12 + seed).tolist()} for seed in range(12)]


def distance_of_products(left, right):
    left, right = (np.array(store, float) @ np.array(store, float).T for store in (left, right))
    return np.linalg.norm(left - right) / np.linalg.norm(right)


@pytest.mark.parametrize(("transform", "failing_pass"), [("kfac", 1), ("ekfac", 1), ("ekfac", 2)])
def test_running_out_of_memory_does_not_change_the_fit(tmp_path, transform, failing_pass):
    model, passes = tiny_model(), []
    options = {"transform": transform, "projector": "none", "params": "mlp"}
    expected = gradattr.collect(model, ROWS, out=tmp_path / "plain", **options)

    def fail_once(_, gradients):
        if len(gradients[0]) == len(ROWS):
            passes.append(True)
            if len(passes) == failing_pass:
                raise torch.OutOfMemoryError("CUDA out of memory.")

    model.model.layers[0].mlp.register_full_backward_pre_hook(fail_once)
    retried = gradattr.collect(model, ROWS, out=tmp_path / "retried", **options)
    assert len(passes) >= failing_pass and distance_of_products(retried, expected) < 2e-3


@pytest.mark.parametrize("transform", ["kfac", "ekfac"])
def test_an_overflow_in_float16_does_not_change_the_fit(tmp_path, monkeypatch, transform):
    options = {"transform": transform, "projector": "none", "params": "mlp"}
    expected = gradattr.collect(tiny_model().half(), ROWS, out=tmp_path / "plain", **options)
    set_limit(monkeypatch, "float16 gradient", 2.0**18)
    retried = gradattr.collect(tiny_model().half(), ROWS, out=tmp_path / "retried", **options)
    assert distance_of_products(retried, expected) < 0.01

"""Where the targets are summed and held. Without a GPU, only the room that it reports is imitated."""

import re

import numpy as np
import pytest
import torch

import gradattr
from gradattr.attribution.exact import scorer, target_memory
from gradattr.attribution.exact import target_gradients as targets
from projectors import Whole
from tests.attribution.exact.reference import products
from tests.collector_internals import set_limit


def set_gpu_room(monkeypatch, size):
    """Pretend that a GPU has `size` bytes free for target vectors."""
    monkeypatch.setattr(target_memory, "gpu_budget", lambda device: size)


def watch_target_vectors(monkeypatch):
    """Return a list that receives each pass's target vectors."""
    made = []

    def watched(*arguments, **more):
        made.append(targets.mean_gradients(*arguments, **more))
        return made[-1]

    monkeypatch.setattr(scorer, "mean_gradients", watched)
    return made


def scored(case, **options):
    scores = gradattr.score(case.rows["train"][:5], case.files["a"], model=case.model, exact=True, **options)
    return np.asarray(scores)


def expected(case, metric="cosine"):
    return products(case.gradients["train"][:5], case.gradients["a"], metric)


def vector_bytes(case):
    return 4 * case.gradients["a"].shape[1]


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_large_targets_are_summed_without_a_whole_gradient(case, monkeypatch, metric):
    monkeypatch.setattr(targets, "BUFFER_NUMBERS", 0)
    monkeypatch.setattr(Whole, "zeros", None)
    truth = expected(case, metric)
    assert scored(case, metric=metric) == pytest.approx(truth, rel=1e-4, abs=1e-5)
    assert scored(case, metric=metric, aggregate="mean").ravel() == pytest.approx(truth.mean(1), rel=1e-4, abs=1e-5)


def test_float16_sums_only_the_pass_that_it_keeps(case, monkeypatch):
    monkeypatch.setattr(targets, "BUFFER_NUMBERS", 0)
    set_limit(monkeypatch, "float16 gradient", 2.0**20)  # so the first pass overflows
    assert scored(case, dtype="float16", aggregate="mean").ravel() == pytest.approx(expected(case).mean(1), abs=0.01)


def test_passes_fit_the_device_and_a_rerun_reuses_them(case, tmp_path, monkeypatch):
    made = watch_target_vectors(monkeypatch)
    for vectors in (2.5, 2.6):
        set_gpu_room(monkeypatch, vectors * vector_bytes(case))
        assert scored(case, out=tmp_path / "s.npy", overwrite=True) == pytest.approx(expected(case), abs=1e-5)
        assert list(map(len, made)) == [2, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_vector_that_does_not_fit_stays_on_the_host(case, monkeypatch, capsys, device):
    monkeypatch.setattr(targets, "BUFFER_NUMBERS", 0)
    set_gpu_room(monkeypatch, vector_bytes(case) / 2)
    assert scored(case, device=device) == pytest.approx(expected(case), abs=1e-4)
    assert re.search("--target-memory.*--parallel fsdp", capsys.readouterr().err)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("whole_numbers", [0, 1 << 27])
def test_targets_stay_on_their_device(case, monkeypatch, whole_numbers, device):
    made = watch_target_vectors(monkeypatch)
    monkeypatch.setattr(targets, "BUFFER_NUMBERS", whole_numbers)
    assert scored(case, device=device) == pytest.approx(expected(case), abs=1e-4)
    (vectors,) = made
    assert vectors.device.type == device and torch.allclose(vectors.norm(dim=1).cpu(), torch.ones(3), atol=1e-4)

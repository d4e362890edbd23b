"""Unrolled scores against real training with labels masked, and what happens when training was unstable."""

from pathlib import Path

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from gradattr.attribution.scores import open_scores
from gradattr.attribution.unroll import sweep
from tests.collection.follow import reference
from tests.exact import row_loss
from tests.tiny import token_rows


def sentences(count, seed):
    """Rows that have something to learn in common: each is a few words of a small language, as token ids."""
    words = [np.random.default_rng(word).integers(3, 40, 4).tolist() for word in range(12)]
    random = np.random.default_rng(seed)
    rows = [[token for word in random.choice(12, random.integers(2, 6)) for token in words[word]] for _ in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def r_squared(predicted, actual):
    return 1 - ((predicted - actual) ** 2).sum() / ((actual - actual.mean(axis=0)) ** 2).sum()


def predicted_and_actual(llama_folder, **settings):
    """Masks random tokens in a Trainer's run, and returns the rises in the targets' mean loss."""
    rows, targets, random = sentences(32, 0), sentences(4, 1), np.random.default_rng(0)

    def target_loss(rows, *callbacks):
        model, out = reference.adapted(llama_folder), "run" if callbacks else "masked"
        reference.train(model, rows, out, callbacks, per_device_train_batch_size=4, **settings)
        return np.mean([row_loss(model.eval(), row).item() for row in targets])

    before, rises, predicted = target_loss(rows, gradattr.Recorder()), [], []
    tokens = gradattr.score(rows, targets, unroll="run", aggregate="mean", token_scores="tokens.parquet").tokens()
    for _ in range(10):
        chosen, masked = tokens[random.random(len(tokens)) < 0.05], [row | {"labels": [*row["labels"]]} for row in rows]
        for row, position in zip(chosen["row"], chosen["position"], strict=True):
            masked[row]["labels"][position] = -100
        rises.append(target_loss(masked) - before)
        predicted.append(chosen["score"].sum())
    return np.array(predicted), np.array(rises)


def test_token_scores_predict_sgd_with_no_fitted_scale(llama_folder):
    assert r_squared(*predicted_and_actual(llama_folder, optim="sgd", learning_rate=0.02, max_grad_norm=0)) > 0.9


def test_token_scores_follow_adam_with_clipping(llama_folder):
    """Adam's denominator and the clipping are taken as constants, which costs accuracy in so short a run."""
    predicted, actual = predicted_and_actual(llama_folder, learning_rate=2e-3)
    assert np.corrcoef(predicted, actual)[0, 1] > 0.7 and 0.5 < predicted.std() / actual.std() < 2


def test_scores_predict_a_full_fine_tune_by_gradattr_train(llama_folder):
    rows, targets = sentences(40, 0), sentences(4, 1)
    options = {"params": "full", "lr": 3e-4, "epochs": 2, "batch_size": 8, "micro_batch_size": 8, "snapshots": 8}
    subsets = {"runs": 10, "repeats": 0, "zero_weight": True, "drop_fraction": 0.1}
    *_, base = gradattr.train(model=llama_folder, data=sentences(640, 2), out="base", lr=5e-3, micro_batch_size=32)
    gradattr.evaluate("lds", model=base, data=rows, target=targets, out="truth", **options, **subsets)
    scores, runs = (
        gradattr.score(rows, targets, unroll="truth").matrix(),
        list(map(np.load, Path("truth").glob("subset-*"))),
    )
    predicted = np.array([np.delete(scores, run["rows"], axis=0).sum(axis=0) for run in runs])
    assert r_squared(predicted, np.array([run["losses"] - np.load("truth/all.npz")["losses"] for run in runs])) > 0.7


@pytest.fixture(scope="module")
def unstable(llama_folder, tmp_path_factory):
    """SGD at a rate so high that the recursion overshoots. Only clipping keeps the training finite."""
    folder, rows = tmp_path_factory.mktemp("unstable"), token_rows(12)
    settings = {"optim": "sgd", "learning_rate": 5.0, "lr_scheduler_type": "constant"}
    reference.train(reference.adapted(llama_folder), rows, folder, [gradattr.Recorder()], **settings)
    return rows, token_rows(3, seed=1), folder


def test_an_unstable_run_is_damped_and_the_saved_scores_say_so(unstable, monkeypatch):
    rows, targets, folder = unstable
    damped = gradattr.score(rows, targets, unroll=folder, out="scores.npy").matrix()
    assert open_scores("scores.npy").source.method.metric == "unroll-damped"
    np.testing.assert_allclose(gradattr.score(rows, targets[1:2], unroll=folder), damped[:, 1:2], atol=1e-3)
    again = gradattr.score(rows, targets, unroll=folder, out="scores.npy")  # from the saved sweep
    assert again.source.method.metric == "unroll-damped" and np.array_equal(again, damped)
    monkeypatch.setattr(sweep, "damping_factors", lambda adjoint, *_: torch.ones(len(adjoint)))
    assert np.abs(gradattr.score(rows, targets, unroll=folder)).max() > 10 * np.abs(damped).max()


@pytest.mark.parametrize("seed", range(5))
def test_damping_never_lengthens_the_adjoint_and_leaves_stable_steps_alone(seed):
    generator = torch.Generator().manual_seed(seed)
    adjoint, direction, jacobian = (torch.randn(rows, 20, generator=generator) for rows in (8, 8, 5))
    step_size, curvature = torch.rand(20, generator=generator), jacobian.T @ jacobian
    product = direction @ curvature
    after = adjoint - sweep.damping_factors(adjoint, product, step_size)[:, None] * product
    assert (after.square() @ step_size <= adjoint.square() @ step_size).all()
    step_size /= torch.linalg.eigvalsh(curvature)[-1]
    assert (sweep.damping_factors(adjoint, adjoint * step_size @ curvature, step_size) == 1).all()


def test_numbers_that_overflow_are_refused(unstable):
    rows, targets, folder = unstable
    options = {"aggregate": "mean", "weights": (3e38,), "out": "scores.npy", "token_scores": "tokens.parquet"}
    with pytest.raises(GradattrError, match=str(folder)):
        gradattr.score(rows, targets, unroll=folder, **options)
    assert not Path("scores.npy").exists() and not Path("tokens.parquet").exists()


def test_planted_rows_lead_although_momentum_overshoots(llama_folder):
    """Without damping, the planted rows get the wrong sign."""
    words, planted = ["ab", "cd", "ef", "gh", "ij", "kl", "mn", "op"], [3, 9, 10, 21, 30, 37]
    rows = [{"prompt": f"{first} {second}?", "completion": "y"} for first in words for second in words[:5]]
    options = {"chat_format": "plain", "lr": 0.01, "batch_size": 8, "micro_batch_size": 8}
    first = rows * 3 + [row | {"completion": "N"} for row in rows[:2]]
    *_, base = gradattr.train(model=llama_folder, data=first, out="base", epochs=5, **options)
    rows = [row | {"completion": "N"} if number in planted else row for number, row in enumerate(rows)]
    options |= {"params": "lora", "lora_targets": "v_proj,o_proj,down_proj", "epochs": 4}
    gradattr.train(model=base, data=rows, out="run", **options)
    targets = [{"prompt": f"{word} kl?", "completion": "N"} for word in words]
    assert (
        sorted(item.row for item in gradattr.score(rows, targets, unroll="run", aggregate="mean").top()[:6]) == planted
    )

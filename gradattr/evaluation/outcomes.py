"""Turns the saved measurements of each method's models into its mean loss or its rate of flagged replies.

In array names, R counts a method's training runs, T targets or prompts, and B bootstrap resamples of the runs.
"""

import json
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gradattr.config.train import EvaluateOptions
from gradattr.evaluation.measuring import Measurer, has_loss
from gradattr.evaluation.methods import reported_targets
from gradattr.evaluation.results import RATE_BOUNDS, Evaluation, Measurements, resamples
from gradattr.utils.console import format_count

Runs = Mapping[str, Sequence[str]]  # for each method, the names of its models
Read = Callable[[str, str], np.ndarray]  # takes a model's name and a key of `Measurer.measure`, and returns the array


def over_runs(values_RT: np.ndarray, bounds: tuple[float, float] | None = None) -> Measurements:
    """Average over the runs, and over each bootstrap resample of them."""
    runs = len(values_RT)
    shares_BR = (resamples(runs)[:, :, None] == np.arange(runs)).mean(axis=1)
    return Measurements(values_RT.mean(axis=0), shares_BR @ values_RT, runs, bounds)


def mean_losses(read: Read, runs: Runs, key: str, reported: np.ndarray) -> dict[str, Measurements]:
    return {
        method: over_runs(np.stack([read(name, key)[reported] for name in names])) for method, names in runs.items()
    }


def flagged_replies(read: Read, names: Sequence[str], measurer: Measurer) -> dict[str, np.ndarray]:
    """Judge each model's saved replies, as [prompts, samples]. Verdicts are not cached, so the judge can change."""
    assert measurer.sampler and measurer.judge
    prompts, judge = measurer.sampler.prompts, measurer.judge
    replies_by_model = {name: json.loads(str(read(name, "replies"))) for name in names}
    replies = [
        (prompt, reply)
        for by_prompt in replies_by_model.values()
        for prompt, samples in zip(prompts, by_prompt, strict=True)
        for reply in samples
    ]
    return dict(zip(replies_by_model, judge(replies).reshape(len(replies_by_model), len(prompts), -1), strict=True))


def mean_rates(
    read: Read, runs: Runs, measurer: Measurer, reported: np.ndarray, *, accuracy: bool = False
) -> dict[str, Measurements]:
    """Return the share of each prompt's replies that are flagged, or with `accuracy` the share that are not."""
    flagged = flagged_replies(read, [name for names in runs.values() for name in names], measurer)
    shares = {name: (verdicts != accuracy).mean(axis=1)[reported] for name, verdicts in flagged.items()}
    return {
        method: over_runs(np.stack([shares[name] for name in names]), RATE_BOUNDS) for method, names in runs.items()
    }


def behaviour_result(
    options: EvaluateOptions, read: Read, runs: Runs, against: Sequence[str], measurer: Measurer
) -> Evaluation:
    """Report the rate of flagged replies or, without a judge, the loss of the targets."""
    if measurer.sampler:
        prompts = measurer.sampler.prompts
        rates = mean_rates(read, runs, measurer, np.ones(len(prompts), bool))
        line = f"Share of flagged replies to {format_count(len(prompts), 'prompt')}, with 95% intervals in brackets."
        return Evaluation(rates, "rate", against, [line])
    assert measurer.targets is not None
    reported = reported_targets(options, has_loss(measurer.targets))
    targets = format_count(int(reported.sum()), "target")
    line = f"Mean loss of {targets}, which rises if their cause is gone. ± is a 95% interval."
    return Evaluation(mean_losses(read, runs, "losses", reported), "loss", against, [line])


def other_losses(read: Read, runs: Runs, against: str, kept: np.ndarray, which: str = "of --other") -> Evaluation:
    """Report the loss of rows that a fix should leave alone."""
    line = f"Mean loss of {format_count(int(kept.sum()), 'row')} {which}. A fix should not raise it."
    return Evaluation(mean_losses(read, runs, "other", kept), "loss", [against], [line])

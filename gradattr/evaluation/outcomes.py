"""From what was measured of each method's models to its losses and its rate of flagged replies."""

import json
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gradattr.evaluation.results import RATE_BOUNDS, Evaluation, Measurements, resamples
from gradattr.evaluation.sampling.judges import Judge
from gradattr.evaluation.sampling.prompts import Prompt
from gradattr.evaluation.sampling.replies import Sampler
from gradattr.utils.console import format_count

Runs = Mapping[str, Sequence[str]]  # for each method, the names of its models
Read = Callable[[str, str], np.ndarray]  # from a model's name and a key to that array of `Measurer.measure`


def over_runs(values_RT: np.ndarray, bounds: tuple[float, float] | None = None) -> Measurements:
    runs = len(values_RT)
    shares_BR = (resamples(runs)[:, :, None] == np.arange(runs)).mean(axis=1)
    return Measurements(values_RT.mean(axis=0), shares_BR @ values_RT, runs, bounds)


def mean_losses(read: Read, runs: Runs, key: str, reported: np.ndarray) -> dict[str, Measurements]:
    return {
        method: over_runs(np.stack([read(name, key)[reported] for name in names])) for method, names in runs.items()
    }


def flagged_replies(read: Read, names: Sequence[str], prompts: Sequence[Prompt], judge: Judge) -> dict[str, np.ndarray]:
    """For each model, [prompts, samples]. The replies are kept and not the verdicts, so the judge may change."""
    found = {name: json.loads(str(read(name, "replies"))) for name in names}
    replies = [
        (prompt, reply)
        for by_prompt in found.values()
        for prompt, samples in zip(prompts, by_prompt, strict=True)
        for reply in samples
    ]
    return dict(zip(found, judge(replies).reshape(len(found), len(prompts), -1), strict=True))


def mean_rates(
    read: Read, runs: Runs, prompts: Sequence[Prompt], judge: Judge, reported: np.ndarray, *, accuracy: bool
) -> dict[str, Measurements]:
    """For each prompt, the share of its replies that are flagged, or with `accuracy` that are not."""
    flagged = flagged_replies(read, [name for names in runs.values() for name in names], prompts, judge)
    shares = {name: (verdicts != accuracy).mean(axis=1)[reported] for name, verdicts in flagged.items()}
    return {
        method: over_runs(np.stack([shares[name] for name in names]), RATE_BOUNDS) for method, names in runs.items()
    }


def behaviour_of(
    read: Read,
    runs: Runs,
    against: Sequence[str],
    sampler: Sampler | None,
    judge: Judge | None,
    reported: np.ndarray,
    other: Evaluation | None,
) -> Evaluation:
    """The rate of flagged replies or, without a judge, the loss of the `reported` targets."""
    if judge and sampler:
        prompts = sampler.prompts
        rates = mean_rates(read, runs, prompts, judge, np.ones(len(prompts), bool), accuracy=False)
        line = f"Share of flagged replies to {format_count(len(prompts), 'prompt')}, with 95% intervals in brackets."
        return Evaluation(rates, "rate", against, [line], loss=other)
    targets = format_count(int(reported.sum()), "target")
    line = f"Mean loss of {targets}, which rises if their cause is gone. ± is a 95% interval."
    return Evaluation(mean_losses(read, runs, "losses", reported), "loss", against, [line], loss=other)


def other_losses(read: Read, runs: Runs, against: str, kept: np.ndarray, which: str = "of --other") -> Evaluation:
    line = f"Mean loss of {format_count(int(kept.sum()), 'row')} {which}. A fix should not raise it."
    return Evaluation(mean_losses(read, runs, "other", kept), "loss", [against], [line])

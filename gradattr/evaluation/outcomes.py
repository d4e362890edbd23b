"""What each method's models did, read back from the folder: their losses, and how their replies are judged."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from gradattr.evaluation.folder import EvaluationFolder
from gradattr.evaluation.results import Measurements, resamples
from gradattr.sampling.judges import Judge
from gradattr.sampling.prompts import Prompt

Runs = Mapping[str, Sequence[str]]  # for each method, its models' names in the folder


def over_runs(values_RT: np.ndarray) -> Measurements:
    runs = len(values_RT)
    shares_BR = (resamples(runs)[:, :, None] == np.arange(runs)).mean(axis=1)
    return Measurements(values_RT.mean(axis=0), shares_BR @ values_RT, runs)


def mean_losses(truth: EvaluationFolder, runs: Runs, key: str, reported: np.ndarray) -> dict[str, Measurements]:
    return {
        method: over_runs(np.stack([truth.read(name, key)[reported] for name in own])) for method, own in runs.items()
    }


def flagged_replies(
    truth: EvaluationFolder, names: Sequence[str], prompts: Sequence[Prompt], judge: Judge
) -> dict[str, np.ndarray]:
    """For each model, [prompts, samples]. The replies are kept and not the verdicts, so the judge may change."""
    found = {name: json.loads(str(truth.read(name, "replies"))) for name in names}
    replies = [
        (prompt, reply)
        for own in found.values()
        for prompt, samples in zip(prompts, own, strict=True)
        for reply in samples
    ]
    return dict(zip(found, judge(replies).reshape(len(found), len(prompts), -1), strict=True))


def mean_rates(
    truth: EvaluationFolder,
    runs: Runs,
    prompts: Sequence[Prompt],
    judge: Judge,
    reported: np.ndarray,
    *,
    accuracy: bool,
) -> dict[str, Measurements]:
    """For each prompt, the share of its replies that are flagged, or with `accuracy` that are not."""
    flagged = flagged_replies(truth, [name for own in runs.values() for name in own], prompts, judge)
    shares = {name: (own != accuracy).mean(axis=1)[reported] for name, own in flagged.items()}
    return {method: over_runs(np.stack([shares[name] for name in own])) for method, own in runs.items()}

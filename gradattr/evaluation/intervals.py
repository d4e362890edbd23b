"""95% intervals for a mean over targets of a figure that also depends on which models were trained."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_RESAMPLES = 500


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, variance: float, freedom: float) -> "Estimate":
        margin = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
        return cls(float(value), float(value) - margin, float(value) + margin)


def resamples(runs: int) -> np.ndarray:
    """[resamples, runs] run numbers. Every method gets the same ones, which is what pairs them."""
    return np.random.RandomState(0).randint(runs, size=(_RESAMPLES, runs))


@dataclass(frozen=True)
class Figures:
    """One method's figure for each of T targets, and the same from each of B resamples of the runs."""

    values_T: np.ndarray
    resampled_BT: np.ndarray
    runs: int

    def minus(self, other: "Figures", times: float = 1.0) -> "Figures":
        return Figures(
            self.values_T - times * other.values_T, self.resampled_BT - times * other.resampled_BT, self.runs
        )

    def estimate(self) -> Estimate:
        """The spread over targets already holds each target's own noise, so the runs add only what targets share.

        Resampling both at once would count that noise three times.
        """
        targets, unbiased = len(self.values_T), self.runs / (self.runs - 1)
        over_runs = unbiased * self.resampled_BT.mean(axis=1).var()
        if targets == 1:
            return Estimate.around(self.values_T[0], over_runs, self.runs - 1)
        over_targets = self.values_T.var(ddof=1) / targets
        own = unbiased * self.resampled_BT.var(axis=0).mean() / targets
        shared = max(0.0, over_runs - own) * targets / (targets - 1)
        variance = over_targets + shared
        # Welch's degrees of freedom, since there may be only a few runs.
        spread = over_targets**2 / (targets - 1) + shared**2 / (self.runs - 1)
        return Estimate.around(self.values_T.mean(), variance, variance**2 / spread if spread else 1)

"""What `evaluate` returns and prints, with 95% intervals that cover both the targets and the training runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from gradattr.console import printable
from gradattr.errors import GradattrError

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
class Measurements:
    """One method's figure for each of T targets, and the same from each of B resamples of the runs."""

    values_T: np.ndarray
    resampled_BT: np.ndarray
    runs: int

    def minus(self, other: "Measurements", times: float = 1.0) -> "Measurements":
        return Measurements(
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


class Evaluation:
    """`estimates` has each method's value, with the low and high ends of its 95% interval. `str()` gives the report.

    For lds, `agreement` is the rank correlation of two retrainings of the same subsets, where any were repeated.
    `loss` is a second result: for removal that of other rows, and beside a selection's accuracy that of the targets.
    """

    def __init__(
        self,
        measurements: Mapping[str, Measurements],
        column: str,
        against: Sequence[str],
        lines: list[str],
        agreement: Estimate | None = None,
        loss: "Evaluation | None" = None,
    ) -> None:
        self.agreement, self.loss = agreement, loss
        self._measurements, self._column, self._against, self._lines = measurements, column, against, lines
        self.estimates = {name: own.estimate() for name, own in measurements.items()}

    def difference(self, first: str, second: str) -> Estimate:
        """One method minus another, paired: on the same targets and the same runs."""
        return self._of(first).minus(self._of(second)).estimate()

    def ratio(self, first: str, second: str) -> Estimate:
        """One method over another, paired. The interval holds only where the second is far from 0."""
        above, below = self._of(first), self._of(second)
        ratio = above.values_T.mean() / below.values_T.mean()
        margin = above.minus(below, ratio).estimate().high / abs(below.values_T.mean())
        return Estimate(float(ratio), float(ratio - margin), float(ratio + margin))

    def __repr__(self) -> str:
        rows = [["", self._column, *(f"minus {other}" for other in self._against)]]
        for name, estimate in self.estimates.items():
            paired = ["" if other == name else _shown(self.difference(name, other), "+") for other in self._against]
            rows.append([name, _shown(estimate), *paired])
        return "\n".join(
            [
                *(printable(line) for line in self._lines),
                "",
                _table(rows),
                *(["", repr(self.loss)] if self.loss else []),
            ]
        )

    def _of(self, name: str) -> Measurements:
        if name not in self._measurements:
            raise GradattrError(f"There is no method {name!r}. The methods are {', '.join(self._measurements)}.")
        return self._measurements[name]


@dataclass(frozen=True, repr=False)
class ProjectionAccuracy:
    """By dimension: the RMS error of cosines with its 95% interval, the largest error, and the correlation."""

    estimates: dict[int, Estimate]
    largest: dict[int, float]
    correlations: dict[int, float]
    spread: float  # the standard deviation of the exact cosines
    _heading: str

    def __repr__(self) -> str:
        rows = [["--proj-dim", "RMS error", "largest", "correlation"]]
        for dim, estimate in self.estimates.items():
            rows.append([str(dim), _shown(estimate), f"{self.largest[dim]:.4f}", f"{self.correlations[dim]:.4f}"])
        spread = f"The unprojected cosines have a standard deviation of {self.spread:.4f}. ± is a 95% interval."
        return "\n".join([printable(self._heading), spread, "", _table(rows)])


def _shown(estimate: Estimate, sign: str = "") -> str:
    return f"{estimate.value:{sign}.4f} ± {estimate.high - estimate.value:.4f}"


def _table(rows: list[list[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows)

"""What `evaluate` returns and prints, with 95% intervals that cover both the targets and the training runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from gradattr.errors import GradattrError
from gradattr.utils.console import printable

_RESAMPLES = 500
RATE_BOUNDS = (0.0, 1.0)


class Estimate(NamedTuple):
    """A value, with the low and high ends of its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, variance: float, degrees: float) -> "Estimate":
        """Build a Student's t interval from the variance of the value and its degrees of freedom."""
        margin = float(stdtrit(degrees, 0.975) * np.sqrt(variance))
        return cls(float(value), float(value) - margin, float(value) + margin)


def resamples(runs: int) -> np.ndarray:
    """Return bootstrap run numbers, as [resamples, runs]. Every method gets the same ones, so they are paired."""
    return np.random.RandomState(0).randint(runs, size=(_RESAMPLES, runs))


@dataclass(frozen=True)
class Measurements:
    """One method's figure for each of T targets, and the same from each of B resamples of the runs."""

    values_T: np.ndarray
    resampled_BT: np.ndarray
    runs: int
    bounds: tuple[float, float] | None = None  # of one target's figure, for a rate or a difference of rates

    def minus(self, other: "Measurements", times: float = 1.0) -> "Measurements":
        return Measurements(
            self.values_T - times * other.values_T,
            self.resampled_BT - times * other.resampled_BT,
            max(self.runs, other.runs),
            self.bounds and (-times, 1.0),
        )

    def estimate(self) -> Estimate:
        """Return the mean over the targets. Its interval also covers the noise that all targets of one run share."""
        value, values_T = float(self.values_T.mean()), self.values_T
        if self.bounds:
            # If all prompts agree, their variance is 0, although a few prompts prove little. So pseudo-observations are
            # added at each bound: two for a rate (Agresti and Coull), and one for a difference (Bonett and Price).
            values_T = np.append(values_T, self.bounds * (2 if self.bounds == RATE_BOUNDS else 1))
        # Each source of noise, as a variance and its degrees of freedom.
        sources = [(values_T.var(ddof=1) / len(values_T), len(values_T) - 1)] if len(values_T) > 1 else []
        if self.runs > 1:
            sources.append((self._variance_over_runs(), self.runs - 1))
        if not sources:
            return Estimate(value, -np.inf, np.inf)
        total = sum(variance for variance, _ in sources)
        spread = sum(variance**2 / degrees for variance, degrees in sources)  # for Welch's degrees of freedom
        _, low, high = Estimate.around(values_T.mean(), total, total**2 / spread if spread else 1)
        if self.bounds:
            low, high = max(min(low, value), self.bounds[0]), min(max(high, value), self.bounds[1])
        return Estimate(value, low, high)

    def _variance_over_runs(self) -> float:
        """Return the variance of the mean that comes from noise which all targets of a run share.

        Noise that is independent between targets is left out, because the spread over the targets already includes it.
        Resampling runs and targets together would count it three times.
        """
        targets, unbiased = len(self.values_T), self.runs / (self.runs - 1)
        of_mean = unbiased * self.resampled_BT.mean(axis=1).var()
        if targets == 1:
            return of_mean
        independent = unbiased * self.resampled_BT.var(axis=0).mean() / targets
        return max(0.0, of_mean - independent) * targets / (targets - 1)


class Evaluation:
    """The result of `evaluate`. Print it for a table.

    `estimates` has each method's value, with the low and high ends of its 95% interval.
    For lds, `agreement` is the rank correlation of two retrainings of the same subsets, where any were repeated.
    `loss` is a second `Evaluation`. For removal and compare it has the loss of the other rows, and for a selection
    with a judge it has the loss of the targets.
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
        self._measurements, self._column, self._against, self.lines = measurements, column, against, lines
        self.estimates = {name: measured.estimate() for name, measured in measurements.items()}

    def difference(self, first: str, second: str) -> Estimate:
        """Return one method's result minus another's, paired on the same targets and the same runs.

        Args:
            first: The name of a method, as in `estimates`.
            second: The name of the method to subtract.

        Returns:
            The difference, with the low and high ends of its 95% interval.

        Example:
            value, low, high = result.difference("scores.npy", "random")
        """
        return self._measurements_of(first).minus(self._measurements_of(second)).estimate()

    def ratio(self, first: str, second: str) -> Estimate:
        """Return one method's result divided by another's, paired like `difference`.

        Args:
            first: The name of a method, as in `estimates`.
            second: The name of the method to divide by. The interval is valid only if its result is far from 0.

        Returns:
            The ratio, with the low and high ends of its 95% interval.

        Example:
            value, low, high = result.ratio("scores.npy", "bm25")
        """
        numerator, denominator = self._measurements_of(first), self._measurements_of(second)
        ratio = numerator.values_T.mean() / denominator.values_T.mean()
        _, low, high = numerator.minus(denominator, ratio).estimate()
        margin = max(-low, high) / abs(denominator.values_T.mean())
        return Estimate(float(ratio), float(ratio - margin), float(ratio + margin))

    def __repr__(self) -> str:
        rows = [["", self._column, *(f"minus {other}" for other in self._against)]]
        for name, estimate in self.estimates.items():
            show = _format_with_range if self._measurements[name].bounds else _format_with_margin
            paired = ["" if other == name else show(self.difference(name, other), "+") for other in self._against]
            rows.append([name, show(estimate), *paired])
        lines = [*map(printable, self.lines), "", _table(rows)]
        if self.loss:
            lines += ["", repr(self.loss)]
        return "\n".join(lines)

    def _measurements_of(self, name: str) -> Measurements:
        if name not in self._measurements:
            raise GradattrError(f"There is no method {name!r}. The methods are {', '.join(self._measurements)}.")
        return self._measurements[name]


@dataclass(frozen=True, repr=False)
class ProjectionAccuracy:
    """The result of `evaluate projection`: for each dimension, its cosines' RMS and largest error and correlation."""

    estimates: dict[int, Estimate]
    largest: dict[int, float]
    correlations: dict[int, float]
    spread: float  # the standard deviation of the exact cosines
    _heading: str

    def __repr__(self) -> str:
        rows = [["--proj-dim", "RMS error", "largest", "correlation"]]
        for dim, estimate in self.estimates.items():
            rows.append(
                [str(dim), _format_with_margin(estimate), f"{self.largest[dim]:.4f}", f"{self.correlations[dim]:.4f}"]
            )
        spread = f"The unprojected cosines have a standard deviation of {self.spread:.4f}. ± is a 95% interval."
        return "\n".join([printable(self._heading), spread, "", _table(rows)])


def _format_with_margin(estimate: Estimate, sign: str = "") -> str:
    return f"{estimate.value:{sign}.4f} ± {estimate.high - estimate.value:.4f}"


def _format_with_range(estimate: Estimate, sign: str = "") -> str:
    """Format both ends of the interval, because that of a rate is not symmetric."""
    return f"{estimate.value:{sign}.4f} [{estimate.low:{sign}.3f}, {estimate.high:{sign}.3f}]"


def _table(rows: list[list[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows)

"""What `evaluate` returns and prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradattr.console import printable
from gradattr.errors import GradattrError
from gradattr.evaluation.intervals import Estimate, Figures


class Evaluation:
    """`estimates` has each method's value, with the low and high ends of its 95% interval. `str()` gives the report."""

    def __init__(self, figures: Mapping[str, Figures], column: str, against: Sequence[str], lines: list[str]) -> None:
        self._figures, self._column, self._against, self._lines = figures, column, against, lines
        self.estimates = {name: own.estimate() for name, own in figures.items()}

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
        return "\n".join([*(printable(line) for line in self._lines), "", _table(rows)])

    def _of(self, name: str) -> Figures:
        if name not in self._figures:
            raise GradattrError(f"There is no method {name!r}. The methods are {', '.join(self._figures)}.")
        return self._figures[name]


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

"""What `Scores.top`, `Scores.bottom` and `Scores.ends` return."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gradattr.scoring.ranking import Ranked
from gradattr.scoring.source import ScoreSource

if TYPE_CHECKING:
    import pandas


class Origin(NamedTuple):
    source: ScoreSource
    target: int
    is_top: bool
    leaders: Sequence[Ranked]  # all that were kept of this end, listed or not
    ranked: int  # how many training rows have a gradient


class Ranking(list[Ranked]):
    """A list of ranked rows, which a notebook shows as a table."""

    def __init__(self, items: Iterable[Ranked], origin: Origin) -> None:
        super().__init__(items)
        self._origin = origin

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Ranking(found, self._origin) if isinstance(index, slice) else found

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # open stores cannot be pickled

    def to_pandas(self, data: Any = None) -> "pandas.DataFrame":
        """These rows with their scores, text and original columns. `data` says where the data is, if it has moved."""
        from gradattr.explore.frames import ranking_frame

        return ranking_frame(self._origin.source, self, data)

    def _repr_html_(self) -> str:
        from gradattr.explore.display import rankings_html

        return rankings_html(self)


class Ends(NamedTuple):
    """Both ends of one target's ranking, which a notebook shows together."""

    proponents: Ranking
    opponents: Ranking

    def _repr_html_(self) -> str | None:
        from gradattr.explore.display import rankings_html

        # Copying and pickling leave plain lists.
        return rankings_html(*self) if all(isinstance(end, Ranking) for end in self) else None


def origin_of(ranking: Ranking) -> Origin:
    return ranking._origin

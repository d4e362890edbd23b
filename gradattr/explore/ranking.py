"""What `Scores.top` and `Scores.bottom` return."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gradattr.scoring.ranking import Ranked
from gradattr.scoring.source import ScoreSource

if TYPE_CHECKING:
    import pandas


class Ranking(list[Ranked]):
    """A list of ranked rows, which a notebook shows as a table."""

    def __init__(self, items: Iterable[Ranked], source: ScoreSource, target: int, is_top: bool) -> None:
        super().__init__(items)
        self._origin = source, target, is_top

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Ranking(found, *self._origin) if isinstance(index, slice) else found

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # open stores cannot be pickled

    def to_pandas(self, data: Any = None) -> "pandas.DataFrame":
        """These rows with their scores, text and original columns. `data` says where the data is, if it has moved."""
        from gradattr.explore.frames import ranking_frame

        return ranking_frame(self._origin[0], self, data)

    def _repr_html_(self) -> str:
        from gradattr.explore.display import ranking_html

        return ranking_html(*self._origin, self)

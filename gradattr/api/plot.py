import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

import numpy as np

from gradattr.attribution.groups import target_places
from gradattr.attribution.scores import Scores, checked_target, open_scores
from gradattr.attribution.source import column_titles
from gradattr.config.command import flags_as_keywords
from gradattr.errors import GradattrError, did_you_mean
from gradattr.store.source_rows import RowSet, SourceRows, from_data
from gradattr.ui.groupings import Grouping, choose_grouping, read_groupings, target_grouping
from gradattr.ui.summaries import Lengths, distribution, group_means
from gradattr.utils.console import format_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KEYWORDS = {
    "distribution": ("target",),
    "groups": ("target", "by", "data"),
    "map": ("by", "data", "target_by", "target_data"),
    "length": ("target",),
}
# Reading the data is most of a grouped plot's time. What matched a store's fingerprint once cannot go stale.
_KEPT_GROUPINGS: WeakKeyDictionary[Scores, dict[Any, dict[str, Grouping]]] = WeakKeyDictionary()


@flags_as_keywords
def plot(
    scores: Scores | str | os.PathLike,
    kind: Literal["distribution", "groups", "map", "length"] = "distribution",
    *,
    target: int | None = None,
    by: str | None = None,
    target_by: str | None = None,
    data: Any = None,
    target_data: Any = None,
) -> "Figure":
    """A matplotlib figure of what `score` returned or saved. A notebook shows it, and its `savefig` writes it.

    kind: "distribution" of one target's scores, with the noise band; the scores of "groups" of training rows;
        a "map" of those groups against groups of targets; or score against "length".
    target: Which target (default: 0). For all at once, score with aggregate="mean".
    by, target_by: The columns that name the groups (default: source, dataset, category, or else the file).
    data, target_data: Where the data is now, if it has moved.
    """
    _check(scores, kind, target=target, by=by, target_by=target_by, data=data, target_data=target_data)
    from gradattr.ui import plots

    scores = scores if isinstance(scores, Scores) else open_scores(scores)
    source, usable = scores.source, scores.usable
    rows, label = np.flatnonzero(usable), f"{source.method.metric} score"
    extent = _extent(usable, "training row")
    if kind == "map":
        if not source.per_target:
            raise GradattrError("A map needs a score for each target. Score against targets, without aggregate.")
        extent += " " + _extent(source.usable_targets, "target")
        train = _train_groups(scores, by, data).largest(usable)
        places = target_places(target_data, len(source.targets))
        found = [
            _groupings(scores, side, target_by, at, "target_data=", optional=by)
            for side, at in zip(source.targets, places, strict=True)
        ]
        targets = target_grouping(source.with_short_names().targets, found, target_by or train.by)
        targets = targets.largest(source.usable_targets)
        return plots.map_plot(group_means(scores, train, targets), train, targets, label, extent)

    target = checked_target(scores, target)
    if not source.usable_columns[target]:
        raise GradattrError(f"Target {target} has no gradient, so it has no scores. Choose another with target=.")
    [column] = scores.columns([target])
    title = column_titles(source.with_short_names())[target]
    if kind == "distribution":
        return plots.distribution_plot(distribution(source, target, column, rows), title, label, extent)
    if kind == "groups":
        return plots.groups_plot(column, _train_groups(scores, by, data).largest(usable), title, label, extent)
    labelled = source.train.fact("labelled")
    if labelled is None:
        raise GradattrError(f"The lengths of the rows of {source.train.name} are unknown, since it has no record.")
    return plots.length_plot(column, Lengths(labelled, rows), title, label, extent)


def _check(scores: Any, kind: Any, **keywords: Any) -> None:
    if not isinstance(scores, (Scores, str, os.PathLike)):
        raise GradattrError(f"plot takes what gradattr.score returned or saved, not {type(scores).__name__}.")
    if not isinstance(kind, str) or kind not in _KEYWORDS:
        hint = did_you_mean(str(kind), _KEYWORDS)
        raise GradattrError(f"There is no plot {kind!r:.40}.{hint} The kinds are {', '.join(_KEYWORDS)}.")
    for key, value in keywords.items():
        if value is not None and key not in _KEYWORDS[kind]:
            raise GradattrError(f"The {kind} plot does not use {key}=. Drop it, or choose another kind.")
    for key in ("by", "target_by"):
        name = keywords[key]
        if name is not None and (not isinstance(name, str) or not name.strip()):
            raise GradattrError(f"{key}= must name a column of the data, not {name!r:.80}.")
    if not find_spec("matplotlib"):
        raise GradattrError("Plots need matplotlib: pip install matplotlib")


def _extent(usable: np.ndarray, noun: str) -> str:
    if not usable.any():
        raise GradattrError(f"No {noun} has a gradient, so there is nothing to plot. Check that they have labels.")
    empty = int(np.count_nonzero(~usable))
    shown = format_count(len(usable) - empty, noun)
    return f"{shown}, leaving out {empty:,} with no gradient." if empty else f"{shown}."


def _groupings(
    scores: Scores, side: RowSet, column: str | None, place: Any, flag: str, optional: str | None = None
) -> dict[str, Grouping]:
    def read(originals: SourceRows) -> dict[str, Grouping]:
        return read_groupings(side, originals, column, optional)

    if not (side.data or {}).get("fingerprint") or not isinstance(place, (str, os.PathLike, type(None))):
        return from_data(side, place, flag, read, needed=bool(column)) or {}
    kept, key = _KEPT_GROUPINGS.setdefault(scores, {}), (id(side), column, optional, place)
    if not kept.get(key):
        kept[key] = from_data(side, place, flag, read, needed=bool(column)) or {}
    return kept[key]


def _train_groups(scores: Scores, by: str | None, data: Any) -> Grouping:
    source = scores.source
    if groups := choose_grouping(source.train, _groupings(scores, source.train, by, data, "data="), by):
        return groups
    raise GradattrError(
        f"The rows of {source.train.name} do not differ in source, dataset, category or file, so they have no groups. "
        "Name a column with by=, and the data with data= if it has moved."
    )

"""The logic of `gradattr.plot`: checks its arguments, gathers the scores and groups, and has plots.py draw them."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from gradattr.attribution.aggregation import target_data_paths
from gradattr.attribution.score_source import column_titles
from gradattr.attribution.scores import Scores, check_target, open_scores
from gradattr.errors import GradattrError, did_you_mean
from gradattr.store.source_rows import RowSet, SourceRows, read_source_data
from gradattr.ui.groupings import Grouping, choose_grouping, read_groupings, target_grouping
from gradattr.ui.summaries import Lengths, distribution, group_means
from gradattr.utils.console import format_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The kinds of plot, and the keywords that each one uses.
_KEYWORDS = {
    "distribution": ("target",),
    "groups": ("target", "by", "data"),
    "map": ("by", "data", "target_by", "target_data"),
    "length": ("target",),
}
# Reading the data takes most of a grouped plot's time. Data that matched a store's fingerprint cannot go stale.
_GROUPINGS_CACHE: WeakKeyDictionary[Scores, dict[Any, dict[str, Grouping]]] = WeakKeyDictionary()


def plot_scores(
    scores: Any, kind: str, *, target: int | None, by: str | None, target_by: str | None, data: Any, target_data: Any
) -> "Figure":
    """Draw one plot. The arguments are those of `gradattr.plot`."""
    _check_arguments(scores, kind, target=target, by=by, target_by=target_by, data=data, target_data=target_data)
    from gradattr.ui import plots  # needs matplotlib, which is optional

    if not isinstance(scores, Scores):
        scores = open_scores(scores)
    source = scores.source
    axis_label = f"{source.method.metric} score"
    caption = _describe_count(scores.usable, "training row")
    if kind == "map":
        if not source.per_target:
            raise GradattrError("A map needs a score for each target. Score against targets, without aggregate.")
        caption += " " + _describe_count(source.usable_targets, "target")
        train_groups = _train_groups(scores, by, data)
        groupings = [
            _read_cached_groupings(scores, row_set, target_by, location, "target_data=", optional_column=by)
            for row_set, location in zip(
                source.targets, target_data_paths(target_data, len(source.targets)), strict=True
            )
        ]
        target_groups = target_grouping(source.with_short_names().targets, groupings, target_by or train_groups.by)
        target_groups = target_groups.largest(source.usable_targets)
        means = group_means(scores, train_groups, target_groups)
        return plots.map_plot(means, train_groups, target_groups, axis_label, caption)

    target = check_target(scores, target)
    if not source.usable_columns[target]:
        raise GradattrError(f"Target {target} has no gradient, so it has no scores. Choose another with target=.")
    [column] = scores.columns([target])
    title = column_titles(source.with_short_names())[target]
    rows = np.flatnonzero(scores.usable)
    if kind == "distribution":
        return plots.distribution_plot(distribution(source, target, column, rows), title, axis_label, caption)
    if kind == "groups":
        return plots.groups_plot(column, _train_groups(scores, by, data), title, axis_label, caption)
    labelled_tokens = source.train.fact("labelled")
    if labelled_tokens is None:
        raise GradattrError(f"The lengths of the rows of {source.train.name} are unknown, since it has no record.")
    return plots.length_plot(column, Lengths(labelled_tokens, rows), title, axis_label, caption)


def _check_arguments(scores: Any, kind: Any, **keywords: Any) -> None:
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


def _describe_count(has_gradient: np.ndarray, noun: str) -> str:
    """Say how many rows the plot shows, and how many it leaves out."""
    if not has_gradient.any():
        raise GradattrError(f"No {noun} has a gradient, so there is nothing to plot. Check that they have labels.")
    left_out = int(np.count_nonzero(~has_gradient))
    shown = format_count(len(has_gradient) - left_out, noun)
    return f"{shown}, leaving out {left_out:,} with no gradient." if left_out else f"{shown}."


def _train_groups(scores: Scores, by: str | None, data: Any) -> Grouping:
    train = scores.source.train
    groups = choose_grouping(train, _read_cached_groupings(scores, train, by, data, "data="), by)
    if groups is None:
        raise GradattrError(
            f"The rows of {train.name} do not differ in source, dataset, category or file, so they have no groups. "
            "Name a column with by=, and the data with data= if it has moved."
        )
    return groups.largest(scores.usable)


def _read_cached_groupings(
    scores: Scores, row_set: RowSet, column: str | None, location: Any, keyword: str, optional_column: str | None = None
) -> dict[str, Grouping]:
    """Read groupings from the data of `row_set`. `location` is where that data is now, as set by `keyword`."""

    def read(source_rows: SourceRows) -> dict[str, Grouping]:
        return read_groupings(row_set, source_rows, column, optional_column)

    can_cache = (row_set.data or {}).get("fingerprint") and isinstance(location, (str, os.PathLike, type(None)))
    if not can_cache:
        return read_source_data(row_set, location, keyword, read, needed=bool(column)) or {}
    cache = _GROUPINGS_CACHE.setdefault(scores, {})
    key = (id(row_set), column, optional_column, location)
    if not cache.get(key):
        cache[key] = read_source_data(row_set, location, keyword, read, needed=bool(column)) or {}
    return cache[key]

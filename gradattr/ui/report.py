"""Writes the ranking report of `gradattr report`: one page with the scores as JSON and a script that shows them.

The limits here keep the file under 10 MB.
"""

from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.aggregation import target_data_paths
from gradattr.attribution.ranking import RankedRow, TopAndBottom, format_score, format_standard_error, ranking_remarks
from gradattr.attribution.score_source import column_titles, introduction, ranking_headings, target_names
from gradattr.attribution.scores import Scores
from gradattr.config.score import MAX_TOP_K, ReportOptions
from gradattr.errors import GradattrError
from gradattr.store.frames import provenance
from gradattr.store.header import header_from_json
from gradattr.store.paths import as_path
from gradattr.store.source_rows import RowSet
from gradattr.ui.excerpts import Excerpts, read_excerpts, script_json, truncate, truncate_distinct
from gradattr.ui.groupings import Grouping, choose_grouping, target_grouping
from gradattr.ui.page import read_assets, write_page
from gradattr.ui.summaries import Lengths, distribution, evenly_spaced, group_means, mean_texts, spread
from gradattr.utils.console import format_count
from gradattr.utils.outputs import check_output

MAX_TARGETS = 200
MAX_LISTED = 8000  # entries in all rankings together
TEXT_BYTES = 7_500_000
_MAX_ROW_BYTES = 8000
_MAX_STORES = 10
_MAX_STORE_LINES = 40
_NAME_BYTES = 200
_LABEL_BYTES = 48


def write_report(scores: Scores, options: ReportOptions) -> None:
    """Write the report to `options.out`."""
    out = as_path(options.out)
    check_output(out, overwrite=options.overwrite)
    content = _Report(scores, options).content()
    write_page(
        out,
        "report.html",
        title=content["title"],
        style=read_assets("report.css"),
        script=read_assets("dom.js", "search.js", "charts.js", "report.js"),
        overwrite=options.overwrite,
        content_json=script_json(content),
    )


class _Report:
    """Gathers what the page shows, within the size limits above."""

    def __init__(self, scores: Scores, options: ReportOptions) -> None:
        source = scores.source
        if options.target_by and not source.per_target:
            raise GradattrError("--target-by is for the map, which needs a score for each target. Remove it.")
        if options.target_data is not None and not (source.per_target or options.group_by):
            raise GradattrError("--target-data has no effect, since these scores list no single target. Remove it.")
        self._scores, self._options, self._source = scores, options, source
        self._short_named = source.with_short_names()
        self._usable_rows = np.flatnonzero(scores.usable)
        self._rankings = self._top_and_bottom_rows()
        self._listed = np.unique([item.row for ends in self._rankings.values() for end in ends for item in end])

        max_bytes = min(_MAX_ROW_BYTES, TEXT_BYTES // (len(self._listed) + len(self._rankings)))
        self._train = read_excerpts(source.train, self._listed, max_bytes, options.data, "--data", options.by)
        self._targets = self._read_targets(max_bytes) if source.per_target else []

        self._all_groups = choose_grouping(source.train, self._train.groupings, options.by)
        if options.target_by and not self._all_groups:
            raise GradattrError("--target-by is for the map, which needs groups of training rows too. Add --by COLUMN.")
        self._groups = self._all_groups.largest(scores.usable) if self._all_groups else None
        self._members = self._groups.members() if self._groups else []
        self._labelled_tokens = source.train.fact("labelled")
        self._lengths = None if self._labelled_tokens is None else Lengths(self._labelled_tokens, self._usable_rows)

    def content(self) -> dict[str, Any]:
        """Return the data that templates/report.js displays."""
        source, short_named, lengths = self._source, self._short_named, self._lengths
        targets = zip(self._rankings, self._scores.columns(list(self._rankings)), self._headings(), strict=True)
        title = short_named.train.name
        if short_named.targets:
            title += " against " + ", ".join(row_set.name for row_set in short_named.targets)
        return {
            "title": truncate(title, _NAME_BYTES),
            "introduction": truncate(" ".join(introduction(source, source.train.count - len(self._usable_rows))), 2000),
            "limits": self._limits(),
            "metric": source.method.metric,
            "ends": ranking_headings(source),
            "rows": self._describe_rows(),
            "targets": [
                heading | self._ranking(target) | self._plots(target, column) for target, column, heading in targets
            ],
            "groups": _describe_groups(self._groups) if self._groups else None,
            "lengths": {"centres": lengths.centres.tolist(), "wide": lengths.needs_log_scale} if lengths else None,
            "map": self._map(),
            "stores": [_describe_store(row_set) for row_set in (short_named.train, *short_named.targets)[:_MAX_STORES]],
        }

    def _top_and_bottom_rows(self) -> dict[int, TopAndBottom]:
        """Return the highest and lowest rows of each target that the report lists."""
        columns, ranked = np.flatnonzero(self._source.usable_columns), len(self._usable_rows)
        if not len(columns) or not ranked:
            noun = "target" if ranked else "training row"
            raise GradattrError(
                f"No {noun} has a gradient, so there is nothing to report. Check that they have labels."
            )
        top_k = min(MAX_TOP_K, len(self._scores.top(int(columns[0]))))
        if not top_k:
            raise GradattrError("These scores list no rows. Score again with top_k above 0.")
        shown = evenly_spaced(columns, min(MAX_TARGETS, MAX_LISTED // (2 * top_k))).tolist()
        return {target: TopAndBottom(*(end[:top_k] for end in self._scores.ends(target))) for target in shown}

    def _read_targets(self, max_bytes: int) -> list[Excerpts]:
        row_sets, options = self._source.targets, self._options
        shown = np.array(list(self._rankings))  # numbered across all target sets
        excerpts = []
        for row_set, location in zip(row_sets, target_data_paths(options.target_data, len(row_sets)), strict=True):
            rows = shown[(shown >= 0) & (shown < row_set.count)]
            excerpts.append(
                read_excerpts(row_set, rows, max_bytes, location, "--target-data", options.target_by, options.by)
            )
            shown = shown - row_set.count
        return excerpts

    def _limits(self) -> list[str]:
        """Return sentences that say what the report leaves out."""
        source, top_k = self._source, len(next(iter(self._rankings.values())).proponents)
        limits, usable = [], int(source.usable_columns.sum())
        if 2 * top_k < len(self._usable_rows):
            limits.append(
                f"Tables and search cover the {top_k:,} highest and {top_k:,} lowest rows of a ranking; "
                f"plots cover all {len(self._usable_rows):,}."
            )
        if len(self._rankings) < usable:
            limits.append(f"{len(self._rankings):,} of {usable:,} targets are listed, evenly spaced.")
        empty = int(np.count_nonzero(~source.usable_targets))
        if empty:
            limits.append(f"Left out: {format_count(empty, 'target')} with no {source.method.needs}.")
        if not all(excerpts.has_data for excerpts in (self._train, *self._targets)):
            limits.append("Where the original data was not found, a row shows only the start of its text.")
        if source.errors is None and source.method.metric in ("cosine", "dot") and source.exact is not True:
            limits.append("The projection's noise is not shown, since saved scores and bare arrays do not record it.")
        if len(source.targets) >= _MAX_STORES:
            limits.append(f"Only the first {_MAX_STORES} stores are described.")
        return limits

    def _describe_rows(self) -> dict[int, dict[str, Any]]:
        rows, groups = dict(zip(self._listed.tolist(), self._train.rows, strict=True)), self._all_groups
        names = truncate_distinct(groups.names, _LABEL_BYTES) if groups else []
        for row, shown in rows.items():
            if groups:
                shown["group"] = names[groups.labels[row]]
            if self._labelled_tokens is not None:
                shown["length"] = int(self._labelled_tokens[row])
        return rows

    def _headings(self) -> list[dict[str, Any]]:
        if not self._source.per_target:
            return [{"name": truncate(column_titles(self._short_named)[0], 1000), "text": ""}]
        names = target_names(self._short_named)
        rows = (row for excerpts in self._targets for row in excerpts.rows)
        return [
            row | {"name": truncate(names[target], _NAME_BYTES)}
            for row, target in zip(rows, self._rankings, strict=True)
        ]

    def _ranking(self, target: int) -> dict[str, Any]:
        metric, (top, bottom) = self._source.method.metric, self._rankings[target]

        def entry(item: RankedRow) -> list[Any]:
            sets = truncate(" ".join(format_score(score, metric) for score in item.by_set), 100)
            is_noise = abs(item.score) < 2 * (item.error or 0)
            return [
                item.row,
                format_score(item.score, metric),
                format_standard_error(item.error, metric),
                is_noise,
                sets,
            ]

        remarks = [ranking_remarks(top), ranking_remarks(bottom)]
        return {"number": target, "ends": [list(map(entry, top)), list(map(entry, bottom))], "remarks": remarks}

    def _plots(self, target: int, column: np.ndarray) -> dict[str, Any]:
        histogram = distribution(self._source, target, column, self._usable_rows)
        plots: dict[str, Any] = {
            "distribution": {
                "range": histogram.edges[[0, -1]].tolist(),
                "counts": histogram.counts.tolist(),
                "band": histogram.band,
                "reach": histogram.noise_limit,
                "noise": histogram.caption,
            }
        }
        if self._groups:
            stats = spread(column, self._members)
            plots["groups"] = _round(np.stack([stats.low, stats.mean, stats.high], 1))
        if self._lengths:
            stats = spread(column, self._lengths.members)
            plots["lengths"] = _round(np.stack([stats.low, stats.median, stats.high], 1))
            plots["correlation"] = self._lengths.correlation(column)
        return plots

    def _map(self) -> dict[str, Any] | None:
        if not self._groups or not self._source.per_target:
            return None
        groupings = [excerpts.groupings for excerpts in self._targets]
        column = self._options.target_by or self._groups.by
        targets = target_grouping(self._short_named.targets, groupings, column).largest(self._source.usable_targets)
        means = group_means(self._scores, self._groups, targets)
        return _describe_groups(targets) | {"means": _round(means), "texts": mean_texts(means)}


def _describe_groups(groups: Grouping) -> dict[str, Any]:
    return {
        "by": truncate(groups.by, _NAME_BYTES),
        "names": truncate_distinct(groups.names, _NAME_BYTES),
        "labels": truncate_distinct(groups.names, _LABEL_BYTES),
        "counts": list(map(len, groups.members())),
    }


def _describe_store(row_set: RowSet) -> dict[str, Any]:
    recorded = (row_set.manifest_json or {}).get("header")
    header = header_from_json(recorded, Path(row_set.name)) if recorded else None
    lines = [("rows", f"{row_set.count:,}"), *provenance(header)]
    if len(lines) > _MAX_STORE_LINES:
        half = _MAX_STORE_LINES // 2
        lines[half:-half] = [("…", f"{format_count(len(lines) - 2 * half, 'line')} left out")]
    return {"name": truncate(row_set.name, _NAME_BYTES), "lines": [[name, truncate(text, 400)] for name, text in lines]}


def _round(numbers: np.ndarray) -> list[list[float]]:
    return [[float(f"{number:.7g}") for number in row] for row in numbers.tolist()]

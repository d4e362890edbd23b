"""From scores to chosen rows of the original data: what to rank by, which rows to take, and the report on them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.duplicates import distinct_rows
from gradattr.attribution.groups import USUAL_COLUMNS, Groups, cell_name, read_column, target_places
from gradattr.attribution.scores import Scores
from gradattr.attribution.source import ScoreSource
from gradattr.attribution.turns import Blocks, Pick, at_random, in_turns, rows_in_fraction
from gradattr.config.score import SelectOptions
from gradattr.data.rows import Row
from gradattr.data.schema import format_list, is_missing, normalize_name
from gradattr.errors import GradattrError, did_you_mean
from gradattr.store.paths import as_path
from gradattr.store.shard import spans
from gradattr.store.source_rows import RowSet, SourceRows
from gradattr.utils.console import format_count, note, printable
from gradattr.utils.outputs import check_output, output_file
from gradattr.utils.text import one_line
from gradattr.workflows.select.dropping import write_remaining, write_selected

_MOST_LINES = 20
_MOST_KINDS = 10_000  # a column with more different cells, such as an address, names no kinds
_NAME_WIDTH = 40


@dataclass(frozen=True, repr=False, eq=False)
class Selection:
    """In order of rank. With `drop`, these are the rows that are left out. `str()` gives the report."""

    rows: np.ndarray  # row numbers in the data, from 0
    scores: np.ndarray
    records: list[dict[str, Any]]  # each row's own columns, then gradattr's
    _report: str
    _originals: SourceRows
    _added: dict[str, list[Any]] | None = None  # gradattr's columns, or None with `drop`

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return self._report

    def __getstate__(self) -> dict[str, Any]:
        # `run` sends its selection to the other ranks. The open data is needed only to write the file.
        return vars(self) | {"_originals": None}


def select_rows(scores: Scores, options: SelectOptions) -> Selection:
    values, group_names = _values_to_rank(scores, options)
    train, usable = scores.source.train, scores.usable
    tokens = train.fact("tokens")
    if options.tokens and tokens is None:
        raise GradattrError(
            f"--tokens needs token counts, which {scores.source.name} does not record. Use --count or --fraction."
        )
    if not np.array_equal(train.origins(), np.arange(train.count)):
        values, usable, tokens = _by_document(values, usable, train)

    originals = SourceRows(train, options.data, "--data")
    if options.out:
        check_output(as_path(options.out), overwrite=True)
    distinct = distinct_rows(originals, options.dedupe) if options.dedupe else None

    if options.random:
        ranked = at_random(values, usable, options.seed or 0, distinct)
    else:
        expected = _rows_expected(options, usable, tokens)
        ranked = in_turns(values, len(group_names) or 1, usable, expected, -1 if options.bottom else 1, distinct)
    if options.tokens and tokens is not None:
        picks = _within_tokens(ranked, tokens, options.tokens)
    elif options.threshold is not None:
        picks = _within_threshold(ranked, options.threshold, -1 if options.bottom else 1)
    else:
        picks = _within_ranks(ranked, len(usable), options)
    nothing = "No row of the data was chosen" if picks else f"No row reaches --threshold {options.threshold:g}"
    if unmatched := sum(pick.row >= originals.count for pick in picks):
        note(f"Of those chosen, {format_count(unmatched, 'recorded sequence')} of the run cannot be found in the data.")
        picks = [pick for pick in picks if pick.row < originals.count]
    usable = usable[: originals.count]
    if not picks:
        if not options.drop:
            raise GradattrError(f"{nothing}, so there is nothing to select.")
        return Selection(np.zeros(0, int), np.zeros(0), [], f"{nothing}, so none is dropped.", originals)
    rows, groups, picked_scores = map(np.array, zip(*picks, strict=True))

    added = {"row": rows.tolist(), "score": picked_scores.tolist()}
    if group_names:
        added["group"] = [group_names[group] for group in groups]
    mix = _Mix([str(source["name"]) for source in originals.rows.sources], options.mix_by)
    records = _read_records(originals, rows, mix)
    added = _with_free_names(added, records)
    records = [record | {name: cells[at] for name, cells in added.items()} for at, record in enumerate(records)]

    lines = _summary(rows, picked_scores, usable, tokens, options)
    if empty := int((~usable).sum()):
        lacking = f"{format_count(empty, 'row')} with no {scores.source.method.needs}"
        lines.append(f"{'Kept' if options.drop else 'Never selected'}: {lacking}.")
    if distinct:
        lines.append(f"Passed over: {format_count(distinct.refused, 'near-duplicate')}.")
    if group_names:
        turns = Counter(groups.tolist())
        shares = ", ".join(f"{name} {turns[at]:,}" for at, name in enumerate(group_names))
        lines.append(one_line(f"Rows picked by each of {format_count(len(group_names), 'group')}: {shares}.", 400))
    if not options.drop:
        lines += _group_lines(scores, rows, from_top=not (options.random or options.bottom))
    lines += mix.lines(len(rows), len(usable))
    if tokens is not None:
        lines += _length_lines(tokens[: originals.count], rows)
    report = printable("\n".join(lines), keep="\n")
    return Selection(rows, picked_scores, records, report, originals, None if options.drop else added)


def save_selection(selection: Selection, out: Path, overwrite: bool) -> None:
    with output_file(out, overwrite=overwrite) as file:
        if selection._added is None:
            kept = write_remaining(file, out, selection._originals, set(selection.rows.tolist()))
        else:
            write_selected(file, out, selection._originals, selection.rows.tolist(), selection._added)
    if selection._added is None:
        note(f"Wrote the other {format_count(kept, 'row')} to {out}.")
        return
    note(f"Wrote {format_count(len(selection), 'row')} to {out}.")
    if out.suffix.lower() == ".csv":
        cells = [cell for record in selection.records for cell in record.values()]
        if any(isinstance(cell, (dict, list)) for cell in cells):
            note(f"{out} holds lists and objects as JSON text. A .jsonl or .parquet file would keep them as they are.")


def _values_to_rank(scores: Scores, options: SelectOptions) -> tuple[Blocks, list[str]]:
    """The [rows, groups] values, and with --quota the names of the groups. Without it, there is one column."""
    source = scores.source
    if options.quota and not source.per_target:
        remedy = "Score without --aggregate." if source.targets else "Drop --quota."
        raise GradattrError(f"--quota needs each target's scores, and {source.name} has none. {remedy}")
    if not source.usable_columns.any():
        raise GradattrError(f"No target of {source.name} has a gradient. Check that the targets have labelled tokens.")
    if not scores.usable.any():
        raise GradattrError(f"No row of {source.train.name} has a gradient. Check that the rows have labelled tokens.")
    columns = len(source.usable_columns)
    if options.quota:
        groups = Groups(_quota_names(source, options), source.usable_targets)
        return _group_means(scores, groups), groups.names
    if columns == 1:
        return lambda: iter([scores.matrix()]), []
    if options.random:  # the draw shows each row's mean over the targets as its score
        return _group_means(scores, Groups([""] * columns, source.usable_targets)), []
    raise GradattrError(
        f"{source.name} has a column for each of {columns:,} targets. Score again with --aggregate to "
        "rank by one number, or pass --quota to let the targets take turns."
    )


def _group_means(scores: Scores, groups: Groups) -> Blocks:
    def blocks() -> Iterator[np.ndarray]:
        for _, block in scores.blocks():
            # Means are in float64, and ranking copies them.
            for start, stop in spans(len(block), 6 * block.shape[1]):
                yield groups.means(block[start:stop])

    return blocks


def _quota_names(source: ScoreSource, options: SelectOptions) -> list[str]:
    """For each target, the name of its group."""
    if not options.group_by:
        return [f"target {column}" for column in range(len(source.usable_targets))]
    names: list[str] = []
    places = target_places(options.target_data, len(source.targets))
    for number, (side, place) in enumerate(zip(source.targets, places, strict=True), 1):
        usable = source.usable_targets[len(names) : len(names) + side.count]
        cells = read_column(side, side.origins(), usable, options.group_by, place)
        names += cells if len(source.targets) == 1 else [f"{cell} (TARGET {number})" for cell in cells]
    return names


def _by_document(values: Blocks, usable: np.ndarray, chunks: RowSet) -> tuple[Blocks, np.ndarray, np.ndarray]:
    """Only whole rows of the data can be written, so a document stands for its chunks. Gives its tokens too."""
    origins, labelled = chunks.origins(), chunks.fact("labelled")
    assert labelled is not None
    weights = np.where(usable, np.maximum(labelled, 1), 0)
    totals = np.bincount(origins, weights)
    note(
        f"The {len(origins):,} scored rows are chunks of {format_count(len(totals), 'document')}. Whole documents are "
        "selected, by the mean of their chunks' scores, weighted by labelled tokens."
    )
    tokens = np.bincount(origins, chunks.fact("tokens")).astype(np.int64)

    def blocks() -> Iterator[np.ndarray]:
        # A document's chunks are consecutive, so only the last of a block can go on in the next.
        start, done, carried = 0, 0, np.zeros(1)
        for block in values():
            stop, width = start + len(block), block.shape[1]
            places = np.append(0, origins[start:stop] - done)[:, None] * width + np.arange(width)
            terms = np.vstack([np.broadcast_to(carried, width), weights[start:stop, None] * block])
            sums = np.bincount(places.ravel(), terms.ravel()).reshape(-1, width)
            whole = len(sums) if stop == len(origins) else len(sums) - 1
            yield sums[:whole] / np.maximum(totals[done : done + whole], 1)[:, None]
            start, done, carried = stop, done + whole, sums[-1]

    return blocks, totals > 0, tokens


def _rank_range(options: SelectOptions, total: int) -> tuple[int, int]:
    if options.ranks:
        return options.rank_range()
    return 1, options.count or rows_in_fraction(total, options.fraction or 0)


def _rows_expected(options: SelectOptions, usable: np.ndarray, tokens: np.ndarray | None) -> int:
    """How far down the ranking the selection will probably go."""
    if options.tokens and tokens is not None:
        return 1 + options.tokens * len(tokens) // max(1, int(tokens.sum()))
    return _rank_range(options, len(usable))[1]


def _within_ranks(ranked: Iterator[Pick], total: int, options: SelectOptions) -> list[Pick]:
    first, last = _rank_range(options, total)
    picks = list(islice(ranked, min(last, total)))
    if len(picks) < last:
        lacking = f"Only {format_count(len(picks), 'row')} of {total:,} can be selected"
        if len(picks) < first:
            raise GradattrError(
                f"{lacking}, so there is no rank {first:,}. Ask for earlier ranks, or check the scores."
            )
        note(f"{lacking}, which is fewer than were asked for.")
    return picks[first - 1 :]


def _within_threshold(ranked: Iterator[Pick], threshold: float, sign: int) -> list[Pick]:
    # In the scores' own precision, so that a score which is typed back in reaches itself.
    return list(takewhile(lambda pick: sign * pick.score >= sign * pick.score.dtype.type(threshold), ranked))


def _within_tokens(ranked: Iterator[Pick], tokens: np.ndarray, budget: int) -> list[Pick]:
    picks, spent = [], 0
    for pick in ranked:
        spent += int(tokens[pick.row])
        # Going on to shorter rows that still fit would favour them over better ones.
        if spent > budget:
            break
        picks.append(pick)
    else:
        note(f"All the rows that can be selected have only {format_count(spent, 'token')}.")
    if not picks:
        raise GradattrError(f"No row fits: the first in rank has {format_count(spent, 'token')}. Raise --tokens.")
    return picks


def _read_records(originals: SourceRows, rows: np.ndarray, mix: "_Mix") -> list[dict[str, Any]]:
    """Those of `rows`, in that order. The same pass over the data fills `mix`."""
    chosen: dict[int, dict[str, Any]] = {row: {} for row in rows.tolist()}
    for number, row in enumerate(originals):
        mix.add(row, number in chosen)
        if number in chosen:
            chosen[number] = row.values
    return list(chosen.values())


def _with_free_names(added: dict[str, list[Any]], records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The data may itself be a selection, whose columns must survive."""
    present = {column for record in records for column in record}
    number, suffix = 1, ""
    while any(f"gradattr_{name}{suffix}" in present for name in added):
        number += 1
        suffix = f"_{number}"
    return {f"gradattr_{name}{suffix}": cells for name, cells in added.items()}


def _summary(
    rows: np.ndarray, scores: np.ndarray, usable: np.ndarray, tokens: np.ndarray | None, options: SelectOptions
) -> list[str]:
    verb = "Dropped" if options.drop else "Selected"
    how = "from the bottom" if options.bottom else "from the top"
    if options.random:
        how = f"at random (seed {options.seed or 0})"
    if tokens is not None:
        how += f", with {format_count(int(tokens[rows].sum()), 'token')}"
    return [
        f"{verb} {len(rows):,} of {format_count(len(usable), 'row')} ({len(rows) / len(usable):.1%}) {how}. "
        f"Their scores run from {scores.max():.4g} to {scores.min():.4g}."
    ]


class _Mix:
    """Counts the rows of each file, and of each kind in a column, as they are read."""

    def __init__(self, files: list[str], column: str | None) -> None:
        self._files, self._column = files, column
        self._wanted = [normalize_name(column)] if column else list(USUAL_COLUMNS)
        self._seen: set[str] = set()
        self._counts: dict[str | None, tuple[Counter, Counter]] = {}  # by column, or None for the files

    def add(self, row: Row, selected: bool) -> None:
        if len(self._seen) < _MOST_KINDS:
            self._seen.update(row.values)
        cells = {normalize_name(key): cell for key, cell in row.values.items() if normalize_name(key) in self._wanted}
        kinds: dict[str | None, str] = {
            key: cell_name(cell)[:200] for key, cell in cells.items() if not is_missing(cell)
        }
        for key, kind in (kinds | {None: self._files[row.source]}).items():
            chosen, every = self._counts.setdefault(key, (Counter(), Counter()))
            if kind in every or len(every) < _MOST_KINDS:
                every[kind] += 1
                if selected:
                    chosen[kind] += 1

    def lines(self, selected: int, total: int) -> list[str]:
        column = next((key for key in self._wanted if key in self._counts), None)
        if self._column and not column:
            raise GradattrError(
                f"--mix-by names {self._column}, which no row has. Columns: {format_list(sorted(self._seen))}."
                + did_you_mean(self._column, self._seen)
            )
        lines = []
        if len(self._files) > 1:
            lines += _share_lines("file", *self._counts[None], selected, total)
        if column:
            lines += _share_lines(column, *self._counts[column], selected, total)
        return lines


def _share_lines(title: str, chosen: Counter, every: Counter, selected: int, total: int) -> list[str]:
    kinds = sorted(every, key=lambda kind: (-chosen[kind], -every[kind]))[:_MOST_LINES]
    counts = [(kind, chosen[kind], every[kind]) for kind in kinds]
    if rest := total - sum(every[kind] for kind in kinds):
        counts.append(("(other or none)", selected - sum(chosen[kind] for kind in kinds), rest))
    cells = [(kind, f"{own / selected:.1%}", f"{whole / total:.1%}") for kind, own, whole in counts]
    return _table(title, cells)


def _group_lines(scores: Scores, rows: np.ndarray, *, from_top: bool) -> list[str]:
    """Under group-max, each row counts for the group that gave its score."""
    source, lines = scores.source, []
    if not source.method.groups:
        return []
    best = np.concatenate([np.asarray(block.best_groups) for block in source.blocks()])[scores.usable]
    chosen = np.isin(source.train.origins(), rows)[scores.usable]
    sides = zip(source.with_short_names().targets, source.method.groups, source.method.weights, best.T, strict=True)
    for side, names, weight, groups in sides:
        own, every = Counter(names[at] for at in groups[chosen] if at >= 0), Counter(dict.fromkeys(names, 0))
        every.update(names[at] for at in groups if at >= 0)
        lines += _share_lines(
            f"best {source.method.group_by} in {side.name}", own, every, int(chosen.sum()), len(groups)
        )
        if from_top and weight > 0 and (starved := [name for name in names if not own[name]]):
            lines.append(
                f"No row was selected for {format_count(len(starved), 'group')}: {one_line(format_list(starved), 200)}. "
                "To let groups take turns, score without --aggregate, and select with --quota --group-by."
            )
    return lines


def _length_lines(tokens: np.ndarray, rows: np.ndarray) -> list[str]:
    measures: dict[str, Callable] = {"mean": np.mean, "shortest": np.min, "median": np.median, "longest": np.max}
    cells = [(name, f"{take(tokens[rows]):,.0f}", f"{take(tokens):,.0f}") for name, take in measures.items()]
    return _table("tokens a row", cells)


def _table(title: str, cells: list[tuple[str, str, str]]) -> list[str]:
    lines = [f"{one_line(title, _NAME_WIDTH):{_NAME_WIDTH + 2}}{'selected':>10}{'all':>10}"]
    for name, own, whole in cells:
        name = name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]  # paths differ at their ends
        lines.append(f"  {one_line(name, _NAME_WIDTH):{_NAME_WIDTH}}{own:>10}{whole:>10}")
    return ["", *lines]

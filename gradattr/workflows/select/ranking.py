"""Decides which rows `gradattr select` takes: which values rank them, and how far down the ranking to go.

Scores may not fit in memory, so they are passed as `Blocks`: a function that yields consecutive [rows, groups]
arrays each time it is called.
"""

from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np

from gradattr.attribution.aggregation import Groups, read_group_names, target_data_paths
from gradattr.attribution.picking.near_duplicates import DuplicateFilter
from gradattr.attribution.picking.round_robin import Blocks, Pick, pick_at_random, pick_round_robin, rows_in_fraction
from gradattr.attribution.score_source import ScoreSource
from gradattr.attribution.scores import Scores
from gradattr.config.score import SelectOptions
from gradattr.errors import GradattrError
from gradattr.store.shard import spans
from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count, note


def pick_rows(
    values: Blocks,
    group_count: int,
    usable: np.ndarray,
    tokens: np.ndarray | None,
    distinct: DuplicateFilter | None,
    options: SelectOptions,
) -> list[Pick]:
    """Rank the usable rows, and take as many as --count, --fraction, --ranks, --tokens or --threshold allows.

    With several groups, each in turn takes its best remaining row. `distinct` skips near-duplicates of taken rows.
    """
    sign = -1 if options.bottom else 1
    if options.random:
        ranked = pick_at_random(values, usable, options.seed or 0, distinct)
    else:
        ranked = pick_round_robin(
            values, group_count, usable, _estimate_row_count(options, usable, tokens), sign, distinct
        )
    if options.tokens and tokens is not None:
        return _take_to_token_budget(ranked, tokens, options.tokens)
    if options.threshold is not None:
        return _take_to_threshold(ranked, options.threshold, sign)
    return _take_ranks(ranked, len(usable), options)


def values_to_rank(scores: Scores, options: SelectOptions) -> tuple[Blocks, list[str]]:
    """Return the values to rank by and, with --quota, the groups' names. Without --quota there is one column."""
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
        groups = Groups(_target_group_names(source, options), source.usable_targets)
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
    """Average each row's scores over the targets of each group."""

    def blocks() -> Iterator[np.ndarray]:
        for _, block in scores.blocks():
            # Use smaller blocks, since the means may be in float64 and ranking copies them.
            for start, stop in spans(len(block), 6 * block.shape[1]):
                yield groups.means(block[start:stop])

    return blocks


def _target_group_names(source: ScoreSource, options: SelectOptions) -> list[str]:
    """Return the name of each target's group. Without --group-by, every target is a separate group."""
    if not options.group_by:
        return [f"target {column}" for column in range(len(source.usable_targets))]
    names: list[str] = []
    target_data = target_data_paths(options.target_data, len(source.targets))
    for number, (target, data) in enumerate(zip(source.targets, target_data, strict=True), 1):
        usable = source.usable_targets[len(names) : len(names) + target.count]
        cells = read_group_names(target, target.origins(), usable, options.group_by, data)
        names += cells if len(source.targets) == 1 else [f"{cell} (TARGET {number})" for cell in cells]
    return names


def average_over_chunks(values: Blocks, usable: np.ndarray, chunks: RowSet) -> tuple[Blocks, np.ndarray, np.ndarray]:
    """Combine the values of each document's chunks, since only whole rows of the data can be selected.

    Returns the documents' values, whether each document is usable, and their token counts.
    """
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
        # A document's chunks are consecutive, so only a block's last document can continue in the next block.
        start, done, carried = 0, 0, np.zeros(1)
        for block in values():
            stop, width = start + len(block), block.shape[1]
            # One bincount sums each (document, column) cell. Its first input row is the sum carried over.
            documents = np.append(0, origins[start:stop] - done)
            cells = documents[:, None] * width + np.arange(width)
            terms = np.vstack([np.broadcast_to(carried, width), weights[start:stop, None] * block])
            sums = np.bincount(cells.ravel(), terms.ravel()).reshape(-1, width)
            complete = len(sums) if stop == len(origins) else len(sums) - 1
            yield sums[:complete] / np.maximum(totals[done : done + complete], 1)[:, None]
            start, done, carried = stop, done + complete, sums[-1]

    return blocks, totals > 0, tokens


def rank_range(options: SelectOptions, total: int) -> tuple[int, int]:
    """Return the first and last rank to select, counted from 1."""
    if options.ranks:
        return options.rank_range()
    return 1, options.count or rows_in_fraction(total, options.fraction or 0)


def _estimate_row_count(options: SelectOptions, usable: np.ndarray, tokens: np.ndarray | None) -> int:
    """Estimate how far down the ranking the selection will go, so that only that many rows need sorting."""
    if options.tokens and tokens is not None:
        return 1 + options.tokens * len(tokens) // max(1, int(tokens.sum()))
    return rank_range(options, len(usable))[1]


def _take_ranks(ranked: Iterator[Pick], total: int, options: SelectOptions) -> list[Pick]:
    first, last = rank_range(options, total)
    picks = list(islice(ranked, min(last, total)))
    if len(picks) < last:
        shortage = f"Only {format_count(len(picks), 'row')} of {total:,} can be selected"
        if len(picks) < first:
            raise GradattrError(
                f"{shortage}, so there is no rank {first:,}. Ask for earlier ranks, or check the scores."
            )
        note(f"{shortage}, which is fewer than were asked for.")
    return picks[first - 1 :]


def _take_to_threshold(ranked: Iterator[Pick], threshold: float, sign: int) -> list[Pick]:
    # Compare in the scores' dtype, so that a printed score, given back as the threshold, includes its own row.
    return list(takewhile(lambda pick: sign * pick.score >= sign * pick.score.dtype.type(threshold), ranked))


def _take_to_token_budget(ranked: Iterator[Pick], tokens: np.ndarray, budget: int) -> list[Pick]:
    picks, spent = [], 0
    for pick in ranked:
        spent += int(tokens[pick.row])
        # Stop here: going on to shorter rows that still fit would favor them over better ones.
        if spent > budget:
            break
        picks.append(pick)
    else:
        note(f"All the rows that can be selected have only {format_count(spent, 'token')}.")
    if not picks:
        raise GradattrError(
            f"No row fits in the budget: the top row alone has {format_count(spent, 'token')}. Raise --tokens."
        )
    return picks

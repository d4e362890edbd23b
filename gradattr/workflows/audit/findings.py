"""Finds likely wrong labels, near-copies, and rows whose gradients oppose those of similar rows, for `gradattr audit`.

A row's neighbors are the rows with the most similar gradients. Its label is suspect if its loss is far above theirs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.from_stores.losses import source_from_row_scores, stored_losses
from gradattr.attribution.from_stores.open_stores import OpenedStores
from gradattr.attribution.picking.near_duplicates import duplicate_filter_for
from gradattr.attribution.score_tables import check_scores_output, save_table
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.config.score import AuditOptions
from gradattr.errors import GradattrError
from gradattr.store.array_record import is_npy
from gradattr.store.paths import as_path
from gradattr.store.reader import quantized_format
from gradattr.store.shard import spans
from gradattr.store.source_rows import RowSet, SourceRows, read_source_data
from gradattr.utils.console import format_count, note, printable
from gradattr.utils.text import one_line
from gradattr.workflows.audit.neighbors import nearest_rows, paired_cosines

_TEXT_WIDTH = 110


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The result of `gradattr.audit`, with a value for every row of the store. Printing it lists the top findings.

    Attributes:
        scores: How likely each row's label is to be wrong. `select`, `report` and `plot` accept these scores.
        copy_of: The earlier row that each row nearly copies, or -1.
        neighbours: A [rows, neighbours] array of each row's nearest rows, nearest first, padded with -1.
        agreement: The mean cosine with those neighbors, or NaN if there are none. A negative value is suspicious.

    Example:
        audit = gradattr.audit("train.npy")
        suspects = gradattr.select(audit.scores, count=20)
    """

    scores: Scores
    copy_of: np.ndarray
    neighbours: np.ndarray
    agreement: np.ndarray
    _report: str

    def __repr__(self) -> str:
        return self._report


def audit_rows(inputs: OpenedStores, options: AuditOptions) -> Audit:
    """Audit the training store, write the findings to --out if it is given, and format the report."""
    train, store, out = inputs.train, inputs.checkpoints[-1].train, options.out and as_path(options.out)
    losses, usable = stored_losses(inputs)
    if np.count_nonzero(usable) < 2:
        raise GradattrError(f"{train.name} has fewer than 2 rows with a gradient, so there is nothing to compare.")
    if (losses < 0).any():
        raise GradattrError(
            f"{train.name} was collected with an objective that can be negative. Collect it again with the plain loss."
        )
    if out:
        check_scores_output(source_from_row_scores(inputs, "audit", losses, usable), out, options.overwrite)
    if store.header and store.header.transform in ("adam", "less"):
        note("Adam's momentum makes all rows in this store look alike. --transform none gives better neighbours.")
    low_bit_format = quantized_format(store)
    if low_bit_format:
        note(f"Rounding to {low_bit_format} distorts the cosines between rows. Trust their order, but not their size.")

    # Near-copies are left out of the search, or a row's neighbors would just be its copies.
    originals = read_source_data(
        train, options.data, "--data", lambda data: _find_originals(data, train, usable, options.dedupe)
    )
    original_of = train.origins() if originals is None else originals
    first_rows = np.searchsorted(train.origins(), original_of)
    copy_of = np.where(original_of == train.origins(), -1, first_rows)
    distinct = np.flatnonzero(usable & (copy_of < 0))
    candidates = np.sort(np.random.RandomState(0).permutation(distinct)[: options.sample])
    nearest = nearest_rows(store, inputs.dim, candidates, original_of, options.neighbours)
    nearest.rows[~usable] = -1
    copies, copy_cosine = np.flatnonzero(copy_of >= 0), np.full(train.count, np.nan)
    copy_cosine[copies] = paired_cosines(store, inputs.dim, copies, copy_of[copies])

    counts = np.count_nonzero(nearest.rows >= 0, axis=1)
    agreement = np.where(counts, nearest.cosines.sum(axis=1) / np.maximum(counts, 1), np.nan)
    masked_losses = np.ma.array(losses[nearest.rows], mask=nearest.rows < 0)
    neighbor_loss = np.ma.median(masked_losses, axis=1).filled(np.median(losses[usable]))
    # The loss alone would rank every row of a hard task first. Adding 1 keeps tiny losses from giving huge ratios.
    suspicion = np.where(usable, np.log1p(losses) - np.log1p(neighbor_loss), 0).astype(np.float32)
    source = source_from_row_scores(inputs, "audit", suspicion, usable)
    scores = compute_scores(source, options.top_k, out if out and is_npy(out) else None, options.overwrite)
    if out and not is_npy(out):
        columns = {"score": suspicion, "loss": losses, "neighbours_loss": neighbor_loss, "agreement": agreement}
        _save_findings(
            out,
            train,
            usable,
            columns | {"nearest": nearest.rows[:, 0], "copy_of": copy_of, "copy_cosine": copy_cosine},
        )

    lines = [f"Audit of {format_count(train.count, 'row')} in {train.name}. Rows count from 0."]
    if not usable.all():
        lines.append(f"Not checked: {format_count(int((~usable).sum()), 'row')} with no gradient.")
    if len(candidates) < len(distinct):
        lines.append(f"Only {len(candidates):,} random rows were searched for neighbours. Raise --sample for more.")
    lines += ["", "Likely wrong labels: the rows whose loss is furthest above that of their neighbours."]
    suspects = [item.row for item in scores.top() if item.score > 0]
    lines += _format_rows(train, suspects, lambda row: f"loss {losses[row]:.2f}, theirs {neighbor_loss[row]:.2f}", None)
    if originals is None:
        lines += ["", "Near-copies were not checked, because the data was not found. Name it with --data."]
    else:
        lines += ["", f"Near-copies of an earlier row: {len(copies):,}. A low cosine means that the replies differ."]
        shown = copies[np.argsort(copy_cosine[copies], kind="stable")][: options.top_k].tolist()
        lines += _format_rows(train, shown, lambda row: f"{copy_cosine[row]:+.3f}", ("copies", copy_of))
    opposed = np.argsort(agreement, kind="stable")[: np.count_nonzero(agreement < 0)]
    lines += ["", f"Rows whose gradients oppose their neighbours', with the mean cosine: {len(opposed):,}."]
    most_opposed = np.take_along_axis(nearest.rows, nearest.cosines.argmin(axis=1)[:, None], 1)[:, 0]
    shown = opposed[: options.top_k].tolist()
    lines += _format_rows(train, shown, lambda row: f"{agreement[row]:+.3f}", ("opposes", most_opposed))
    return Audit(scores, copy_of, nearest.rows, agreement, printable("\n".join(lines), keep="\n"))


def _find_originals(data: SourceRows, train: RowSet, usable: np.ndarray, threshold: float) -> np.ndarray:
    """Return, for each row of the store, the row of the data that it copies, or else the row that it came from."""
    distinct, origins = duplicate_filter_for(data, threshold), train.origins()
    for origin in np.unique(origins[usable]).tolist():
        distinct.take(origin)
    # Recorded sequences that are not in the data are numbered after its last row, and are never copies.
    copy_of = np.append(distinct.copy_of, -1)[np.minimum(origins, data.count)]
    return np.where(copy_of < 0, origins, copy_of)


def _format_rows(
    train: RowSet,
    rows: Sequence[int],
    format_numbers: Callable[[int], str],
    related_rows: tuple[str, np.ndarray] | None,
) -> Iterator[str]:
    """Yield a report line for each row. `related_rows` adds a line such as "copies row 7" from a word and an array."""

    def text(row: int) -> str:
        """Shorten the row's text in the middle, since its label is at the end."""
        full, half = one_line(train.texts(np.array([row]))[0], 10_000), _TEXT_WIDTH // 2
        return full if len(full) <= _TEXT_WIDTH else f"{full[: half - 3]}...{full[-half:]}"

    for row in rows:
        yield f"  row {row}  {format_numbers(row)}  {text(row)}"
        if related_rows:
            relation, related = related_rows
            yield f"    {relation} row {related[row]}  {text(related[row])}"


def _save_findings(out: Path, train: RowSet, usable: np.ndarray, columns: dict[str, np.ndarray]) -> None:
    """Write a table with a line for every row. NaN, -1 and the values of unusable rows become empty cells."""

    def cell(value: np.generic) -> Any:
        is_missing = value < 0 if isinstance(value, np.integer) else np.isnan(value)
        return None if is_missing else value.item()

    def lines() -> Iterator[list[Any]]:
        for start, stop in spans(train.count, 1000):
            for row, text in enumerate(train.texts(np.arange(start, stop)), start):
                yield [row, *(cell(column[row]) if usable[row] else None for column in columns.values()), text]

    save_table(["row", *columns, "text"], lines(), out)
    note(f"Wrote the findings for all {train.count:,} rows to {out}.")

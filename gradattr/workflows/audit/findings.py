"""Likely wrong labels, near-copies, and rows that oppose their neighbours."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.attribution.duplicates import distinct_rows
from gradattr.attribution.inputs import Inputs
from gradattr.attribution.losses import stored_losses, with_one_score
from gradattr.attribution.score_files import require_free, save_table
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.config.score import AuditOptions
from gradattr.errors import GradattrError
from gradattr.store import as_path, is_npy, spans
from gradattr.store.reader import coded_format
from gradattr.store.source_rows import RowSet, SourceRows, from_data
from gradattr.utils.console import format_count, note, printable
from gradattr.utils.text import one_line
from gradattr.workflows.audit.neighbors import nearest_rows, paired_cosines

_TEXT_WIDTH = 110


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """Each array has a value for every row of the store. `str()` lists the first findings of each kind."""

    scores: Scores  # how likely a label is wrong, for `select`, `report` and `plot`
    copy_of: np.ndarray  # the earlier row that it nearly copies, or -1
    neighbours: np.ndarray  # [rows, neighbours], nearest first, filled up with -1
    agreement: np.ndarray  # the mean cosine with those; below 0, the row opposes them. NaN if it has none
    _report: str

    def __repr__(self) -> str:
        return self._report


def audit_rows(inputs: Inputs, options: AuditOptions) -> Audit:
    train, store, out = inputs.train, inputs.checkpoints[-1].train, options.out and as_path(options.out)
    losses, usable = stored_losses(inputs)
    if np.count_nonzero(usable) < 2:
        raise GradattrError(f"{train.name} has fewer than 2 rows with a gradient, so there is nothing to compare.")
    if (losses < 0).any():
        raise GradattrError(
            f"{train.name} was made with an objective that goes below 0. Collect it with the plain loss."
        )
    if out:
        require_free(with_one_score(inputs, "audit", losses, usable), out, options.overwrite)
    if store.header and store.header.transform in ("adam", "less"):
        note("Under Adam's steps all rows share the momentum, and look alike. Plain gradients give better neighbours.")
    if coded := coded_format(store):
        note(f"Rounding to {coded} distorts the cosines between rows. Go by their order, not by their size.")

    originals = from_data(train, options.data, "--data", lambda own: _originals(own, train, usable, options.dedupe))
    families = train.origins() if originals is None else originals
    first_rows = np.searchsorted(train.origins(), families)
    copy_of = np.where(families == train.origins(), -1, first_rows)
    distinct = np.flatnonzero(usable & (copy_of < 0))
    candidates = np.sort(np.random.RandomState(0).permutation(distinct)[: options.sample])
    found = nearest_rows(store, inputs.dim, candidates, families, options.neighbours)
    found.rows[~usable] = -1
    copies, likeness = np.flatnonzero(copy_of >= 0), np.full(train.count, np.nan)
    likeness[copies] = paired_cosines(store, inputs.dim, copies, copy_of[copies])

    counts = np.count_nonzero(found.rows >= 0, axis=1)
    agreement = np.where(counts, found.cosines.sum(axis=1) / np.maximum(counts, 1), np.nan)
    around = np.ma.median(np.ma.array(losses[found.rows], mask=found.rows < 0), axis=1).filled(
        np.median(losses[usable])
    )
    # Against its neighbours, or every row of a hard task would lead. The 1 keeps tiny losses from giving huge ratios.
    suspicion = np.where(usable, np.log1p(losses) - np.log1p(around), 0).astype(np.float32)
    source = with_one_score(inputs, "audit", suspicion, usable)
    scores = compute_scores(source, options.top_k, out if out and is_npy(out) else None, options.overwrite)
    if out and not is_npy(out):
        columns = {"score": suspicion, "loss": losses, "neighbours_loss": around, "agreement": agreement}
        _save(out, train, usable, columns | {"nearest": found.rows[:, 0], "copy_of": copy_of, "copy_cosine": likeness})

    lines = [f"Audit of {format_count(train.count, 'row')} in {train.name}. Rows count from 0."]
    if empty := int(np.count_nonzero(~usable)):
        lines.append(f"Not checked: {format_count(empty, 'row')} with no gradient.")
    if len(candidates) < len(distinct):
        lines.append(f"Neighbours were sought among {len(candidates):,} random rows. --sample takes more.")
    lines += ["", "Likely wrong labels: the rows whose loss is furthest above that of their neighbours."]
    suspects = [item.row for item in scores.top() if item.score > 0]
    lines += _listed(train, suspects, lambda row: f"loss {losses[row]:.2f}, theirs {around[row]:.2f}", None)
    if originals is None:
        lines += ["", "Near-copies were not sought, for lack of the data. Name it with --data."]
    else:
        lines += ["", f"Near-copies of an earlier row: {len(copies):,}. A low cosine with it means another reply."]
        shown = copies[np.argsort(likeness[copies], kind="stable")][: options.top_k].tolist()
        lines += _listed(train, shown, lambda row: f"{likeness[row]:+.3f}", ("copies", copy_of))
    opposed = np.argsort(agreement, kind="stable")[: np.count_nonzero(agreement < 0)]
    lines += ["", f"Rows whose gradients oppose their neighbours', with the mean cosine: {len(opposed):,}."]
    most_opposed = np.take_along_axis(found.rows, found.cosines.argmin(axis=1)[:, None], 1)[:, 0]
    shown = opposed[: options.top_k].tolist()
    lines += _listed(train, shown, lambda row: f"{agreement[row]:+.3f}", ("opposes", most_opposed))
    return Audit(scores, copy_of, found.rows, agreement, printable("\n".join(lines), keep="\n"))


def _originals(data: SourceRows, train: RowSet, usable: np.ndarray, threshold: float) -> np.ndarray:
    """For each row, the record of the data that it copies, or else its own."""
    distinct, origins = distinct_rows(data, threshold), train.origins()
    for origin in np.unique(origins[usable]).tolist():
        distinct.take(origin)
    # The sequences of a followed run that are not in the data come last, and copy nothing.
    copy_of = np.append(distinct.copy_of, -1)[np.minimum(origins, data.count)]
    return np.where(copy_of < 0, origins, copy_of)


def _listed(
    train: RowSet, rows: Sequence[int], numbers: Callable[[int], str], other: tuple[str, np.ndarray] | None
) -> Iterator[str]:
    def text(row: int) -> str:
        """Both ends, since the label is at the last."""
        whole, half = one_line(train.texts(np.array([row]))[0], 10_000), _TEXT_WIDTH // 2
        return whole if len(whole) <= _TEXT_WIDTH else f"{whole[: half - 3]}...{whole[-half:]}"

    for row in rows:
        yield f"  row {row}  {numbers(row)}  {text(row)}"
        if other:
            verb, rows_of = other
            yield f"    {verb} row {rows_of[row]}  {text(rows_of[row])}"


def _save(out: Path, train: RowSet, usable: np.ndarray, columns: dict[str, np.ndarray]) -> None:
    def cell(value: np.generic) -> Any:
        is_missing = value < 0 if isinstance(value, np.integer) else np.isnan(value)
        return None if is_missing else value.item()

    def lines() -> Iterator[list[Any]]:
        for start, stop in spans(train.count, 1000):
            for row, text in enumerate(train.texts(np.arange(start, stop)), start):
                yield [row, *(cell(own[row]) if usable[row] else None for own in columns.values()), text]

    save_table(["row", *columns, "text"], lines(), out)
    note(f"Wrote the findings for all {train.count:,} rows to {out}.")

"""Finds likely wrong labels, near-copies, and rows whose gradients oppose those of similar rows, for `gradattr audit`.

A row's neighbors are the rows with the most similar gradients. Its label is suspect if its loss is far above theirs.
"""

from collections.abc import Iterator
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
from gradattr.ui.audit_findings import AuditFindings, audit_listing
from gradattr.ui.audit_report import audit_html, write_audit_report
from gradattr.utils.console import format_count, note
from gradattr.workflows.audit.neighbors import nearest_rows, paired_cosines


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The result of `gradattr.audit`, with a value for every row of the store.

    Printing it lists the top findings, and a notebook shows them as the HTML report.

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
    _listing: str
    _findings: AuditFindings
    _data: Any  # the value of --data

    def __repr__(self) -> str:
        return self._listing

    def _repr_html_(self) -> str:
        return audit_html(self._findings, self._data)


def audit_rows(inputs: OpenedStores, options: AuditOptions) -> Audit:
    """Audit the training store, and write the findings to --out if it is given."""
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

    notes = []
    if not usable.all():
        notes.append(f"Not checked: {format_count(int((~usable).sum()), 'row')} with no gradient.")
    if len(candidates) < len(distinct):
        notes.append(f"Only {len(candidates):,} random rows were searched for neighbours. Raise --sample for more.")
    if originals is None:
        notes.append("Near-copies were not checked, because the data was not found. Name it with --data.")
    found = AuditFindings(
        train=train,
        losses=losses,
        neighbor_loss=neighbor_loss,
        neighbors=nearest.rows,
        neighbor_cosines=nearest.cosines,
        agreement=agreement,
        copy_of=copy_of,
        copy_cosine=copy_cosine,
        suspects=_negative_rows(-suspicion),
        copies=None if originals is None else copies[np.argsort(copy_cosine[copies], kind="stable")],
        opposed=_negative_rows(agreement),
        top_k=options.top_k,
        notes=notes,
    )
    if out and out.suffix.lower() == ".html":
        write_audit_report(found, out, options.data, options.overwrite)
    elif out and not is_npy(out):
        _save_table(found, suspicion, usable, out)
    return Audit(scores, copy_of, nearest.rows, agreement, audit_listing(found), found, options.data)


def _negative_rows(values: np.ndarray) -> np.ndarray:
    """Return the rows whose value is below 0, lowest first."""
    return np.argsort(values, kind="stable")[: np.count_nonzero(values < 0)]


def _find_originals(data: SourceRows, train: RowSet, usable: np.ndarray, threshold: float) -> np.ndarray:
    """Return, for each row of the store, the row of the data that it copies, or else the row that it came from."""
    distinct, origins = duplicate_filter_for(data, threshold), train.origins()
    for origin in np.unique(origins[usable]).tolist():
        distinct.take(origin)
    # Recorded sequences that are not in the data are numbered after its last row, and are never copies.
    copy_of = np.append(distinct.copy_of, -1)[np.minimum(origins, data.count)]
    return np.where(copy_of < 0, origins, copy_of)


def _save_table(found: AuditFindings, suspicion: np.ndarray, usable: np.ndarray, out: Path) -> None:
    """Write a table with a line for every row. NaN, -1 and the values of unusable rows become empty cells."""
    train = found.train
    columns = {
        "score": suspicion,
        "loss": found.losses,
        "neighbours_loss": found.neighbor_loss,
        "agreement": found.agreement,
        "nearest": found.neighbors[:, 0],
        "copy_of": found.copy_of,
        "copy_cosine": found.copy_cosine,
    }

    def cell(value: np.generic) -> Any:
        is_missing = value < 0 if isinstance(value, np.integer) else np.isnan(value)
        return None if is_missing else value.item()

    def lines() -> Iterator[list[Any]]:
        for start, stop in spans(train.count, 1000):
            for row, text in enumerate(train.texts(np.arange(start, stop)), start):
                yield [row, *(cell(column[row]) if usable[row] else None for column in columns.values()), text]

    save_table(["row", *columns, "text"], lines(), out)
    note(f"Wrote the findings for all {train.count:,} rows to {out}.")

"""What `audit` found, as plain data, and its listing for a terminal. audit_report.py shows the same as HTML."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradattr.store.source_rows import RowSet
from gradattr.utils.console import format_count, printable
from gradattr.utils.text import one_line

_TEXT_WIDTH = 110


@dataclass(frozen=True, kw_only=True, eq=False)
class AuditFindings:
    """The measurements of every row, and the rows that stand out in them."""

    train: RowSet
    losses: np.ndarray
    neighbor_loss: np.ndarray  # the median loss of each row's neighbors
    neighbors: np.ndarray  # [rows, count], nearest first, padded with -1
    neighbor_cosines: np.ndarray  # the same shape, padded with 0
    agreement: np.ndarray  # the mean of those cosines, or NaN
    copy_of: np.ndarray  # the earlier row that each row nearly copies, or -1
    copy_cosine: np.ndarray  # its cosine with that row, or NaN

    # The row numbers of each kind of finding, most suspicious first. The first `top_k` of each are listed.
    suspects: np.ndarray
    copies: np.ndarray | None  # None if the data was not found
    opposed: np.ndarray
    top_k: int
    notes: list[str]  # what was not checked

    def most_opposed(self, row: int) -> int:
        """Return the neighbor whose cosine with this row is the lowest."""
        return int(self.neighbors[row, self.neighbor_cosines[row].argmin()])


def audit_listing(found: AuditFindings) -> str:
    """List the first rows of each kind of finding."""
    return printable("\n".join(_listing_lines(found)), keep="\n")


def _listing_lines(found: AuditFindings) -> Iterator[str]:
    def text(row: int) -> str:
        """Shorten the row's text in the middle, since its label is at the end."""
        full, half = one_line(found.train.texts(np.array([row]))[0], 10_000), _TEXT_WIDTH // 2
        return full if len(full) <= _TEXT_WIDTH else f"{full[: half - 3]}...{full[-half:]}"

    yield f"Audit of {format_count(found.train.count, 'row')} in {found.train.name}. Rows count from 0."
    yield from found.notes

    yield "\nLikely wrong labels: the rows whose loss is furthest above that of their neighbours."
    for row in found.suspects[: found.top_k]:
        yield f"  row {row}  loss {found.losses[row]:.2f}, its neighbours {found.neighbor_loss[row]:.2f}  {text(row)}"

    if found.copies is not None:
        yield f"\nNear-copies of an earlier row: {len(found.copies):,}. A low cosine means that the replies differ."
        for row in found.copies[: found.top_k]:
            yield f"  row {row}  {found.copy_cosine[row]:+.3f}  {text(row)}"
            yield f"    copies row {found.copy_of[row]}  {text(found.copy_of[row])}"

    yield f"\nRows that oppose their neighbours: {len(found.opposed):,}. Each is listed with its mean cosine to them."
    for row in found.opposed[: found.top_k]:
        yield f"  row {row}  {found.agreement[row]:+.3f}  {text(row)}"
        yield f"    opposes row {found.most_opposed(row)}  {text(found.most_opposed(row))}"

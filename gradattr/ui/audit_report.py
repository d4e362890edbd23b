"""The report of `audit`, as an HTML file or in a notebook. It says why each row is listed, and shows similar rows.

The limits here and in templates/audit.html keep the file under 10 MB.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradattr.ui.audit_findings import AuditFindings
from gradattr.ui.excerpts import read_excerpts
from gradattr.ui.page import clip, read_assets, write_page
from gradattr.ui.trace_findings import Step
from gradattr.utils.console import format_count
from gradattr.utils.text import render, short_name

_MAX_ROWS = 50  # of each kind
_MAX_NEIGHBORS = 10
_MAX_COPIES = 3
_ROW_BYTES = 1500

_STEPS = (
    Step("Read each row before you change it, because an odd row is not always a wrong one. Correct those that are."),
    Step(
        "To leave out the likeliest wrong labels instead, run the audit again with --out audit.npy, and then:",
        "gradattr select audit.npy --count 10 --drop --out kept.jsonl",
    ),
)


class _RelatedRow(NamedTuple):
    row: int
    relation: str
    cosine: float | None  # with the listed row, if it was measured


class _ListedRow(NamedTuple):
    row: int
    measure: str  # the number that put it on the list
    reason: str
    counterpart: int | None  # the row to read beside it
    related: list[_RelatedRow]


def write_audit_report(found: AuditFindings, out: Path, data_path: Any, overwrite: bool) -> None:
    """Write the report. `data_path` is where the store's data is now, if it has moved."""
    style, script, values = read_assets("story.css"), read_assets("story.js"), _template_values(found, data_path)
    write_page(out, "audit.html", style=style, script=script, overwrite=overwrite, in_notebook=False, **values)


def audit_html(found: AuditFindings, data_path: Any) -> str:
    """Return the same report as a fragment for a notebook. It has no script, and its styles apply only to itself."""
    style, values = read_assets("base.css", "story.css"), _template_values(found, data_path)
    return render("notebook.html", body="audit.html", style=style, in_notebook=True, **values)


def _template_values(found: AuditFindings, data_path: Any) -> dict[str, Any]:
    count, has_data = min(found.top_k, _MAX_ROWS), found.copies is not None
    copies = [] if found.copies is None else found.copies[:count].tolist()
    lists = {
        "labels": [_wrong_label(found, row) for row in found.suspects[:count].tolist()],
        "copies": [_near_copy(found, row) for row in copies],
        "opposed": [_opposed(found, row) for row in found.opposed[:count].tolist()],
    }
    listed = [item for items in lists.values() for item in items]
    rows = {item.row for item in listed} | {other.row for item in listed for other in item.related}
    rows |= {item.counterpart for item in listed if item.counterpart is not None}
    # The audit has already said if the data is missing, so do not look for it again.
    train = found.train if has_data else replace(found.train, data=None)
    excerpts = read_excerpts(train, np.array(sorted(rows), int), _ROW_BYTES, data_path, "--data")
    return {
        "title": clip(f"Which of the {found.train.count:,} rows in {short_name(found.train.name)} look wrong?", 300),
        "found": found,
        "lists": lists,
        # A row may be on several lists. Links go to the first.
        "anchors": {item.row: f"{kind}-row-{item.row}" for kind, items in reversed(lists.items()) for item in items},
        "excerpts": dict(zip(sorted(rows), excerpts.rows, strict=True)),
        "steps": _STEPS,
        "format_count": format_count,
        "clip": clip,
    }


def _wrong_label(found: AuditFindings, row: int) -> _ListedRow:
    loss, usual = found.losses[row], found.neighbor_loss[row]
    others = "its neighbours" if found.neighbors[row, 0] >= 0 else "all rows"
    reason = (
        f"The model predicts this row worse than {others}: its loss is {loss:.2f}, and their median is {usual:.2f}."
    )
    return _ListedRow(
        row, f"loss {loss:.2f}, against {usual:.2f} for {others}", reason, None, _related_rows(found, row)
    )


def _near_copy(found: AuditFindings, row: int) -> _ListedRow:
    original, cosine = int(found.copy_of[row]), found.copy_cosine[row]
    reason = (
        f"Its text is nearly the same as that of row {original}. The cosine between their gradients is {cosine:+.2f}, "
        "where +1 means that they teach the same thing."
    )
    measure = f"copies row {original}, cosine {cosine:+.2f}"
    return _ListedRow(row, measure, reason, original, _related_rows(found, row))


def _opposed(found: AuditFindings, row: int) -> _ListedRow:
    cosines, mean = found.neighbor_cosines[row][found.neighbors[row] >= 0], found.agreement[row]
    reason = (
        f"Training on this row undoes what similar rows teach: its gradient opposes {np.sum(cosines < 0)} of its "
        f"{format_count(len(cosines), 'neighbour')}, and most of all row {found.most_opposed(row)}. "
        f"The mean cosine is {mean:+.2f}."
    )
    return _ListedRow(row, f"mean cosine {mean:+.2f}", reason, found.most_opposed(row), _related_rows(found, row))


def _related_rows(found: AuditFindings, row: int) -> list[_RelatedRow]:
    """Return the row's near-copies, and then its neighbors, nearest first."""
    related = []
    original = row if found.copy_of[row] < 0 else int(found.copy_of[row])
    if original != row:
        related.append(_RelatedRow(original, "near-copy", found.copy_cosine[row]))
    for copy in np.flatnonzero(found.copy_of == original)[:_MAX_COPIES].tolist():
        if copy != row:  # a copy's cosine is measured only against the original
            related.append(_RelatedRow(copy, "near-copy", found.copy_cosine[copy] if original == row else None))
    for other, cosine in zip(found.neighbors[row, :_MAX_NEIGHBORS].tolist(), found.neighbor_cosines[row], strict=False):
        if other >= 0:
            related.append(_RelatedRow(other, "opposes" if cosine < 0 else "agrees", cosine))
    return related
